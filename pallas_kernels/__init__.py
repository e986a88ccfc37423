"""Blockwise int8, int4 and int2 quantization, on GPU or TPU kernels or on XLA."""

from pallas_kernels._api import dequantize, dequantize_sum, quantize, requantize_sum
from pallas_kernels._backend import check_implementation
from pallas_kernels._cards import default_implementation
from pallas_kernels._format import Implementation as Implementation
from pallas_kernels._format import Quantized, check_format

__all__ = [
    "Quantized",
    "check_format",
    "check_implementation",
    "default_implementation",
    "dequantize",
    "dequantize_sum",
    "quantize",
    "requantize_sum",
]
