"""Runs every kernel on this machine's first GPU, against NumPy. It is a stage of `make gpu-check`.

With `--interpret`, Pallas's interpreter runs one case of each kernel instead.
"""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

import broken
import codec_cases
import pallas_kernels as pk
from pallas_kernels import _self_test
from pallas_kernels._format import BITS, BLOCK_SIZES, Encoding

HUGE = 2**31 + 2**20  # Elements, so that indices need 64 bits.


def verify(name, case):
    case.verify(case.function("mosaic_gpu")(*case.operands))
    print(f"{name} matches NumPy.", flush=True)


def verify_the_end_of_a_huge_array():
    end = codec_cases.random_values(2**20, jnp.bfloat16)
    q = pk.quantize(jnp.pad(end, (HUGE - len(end), 0)), implementation="mosaic_gpu")
    blocks, encoding = len(end) // q.block_size, Encoding(q.bits, q.block_size, False)
    encoded = q.codes[-blocks:], q.scales[-blocks:]
    codec_cases.assert_encodes(encoded, end.astype(float), encoding)
    back = pk.dequantize(q, dtype=jnp.bfloat16, implementation="mosaic_gpu")
    last = jax.lax.slice(back, [HUGE - len(end)], [HUGE])
    codec_cases.assert_rounds(np.asarray(last), codec_cases.decoded(encoded, encoding, len(end)))
    print(f"The end of {HUGE:,} elements matches NumPy.")


def main():
    if "--interpret" in sys.argv:
        plgpu.set_gpu_interpret_mode()
        for name in "quantize-odd", "sum-odd", "requantize-wider", "difference", "add-difference":
            verify(name, codec_cases.named(name))
    else:
        for name in codec_cases.CASES:
            verify(name, codec_cases.named(name))
        for block_size, bits in itertools.product(BLOCK_SIZES, BITS):
            verify(f"int{bits}/{block_size}", codec_cases.of_format(block_size, bits))
        verify_the_end_of_a_huge_array()
    with broken.transform():
        caught = _self_test.mismatches(jax.devices()[0])
    assert caught == ["quantize", "quantize, 3 bits"], caught
    print("The first-use check catches a kernel that was broken on purpose.")


if __name__ == "__main__":
    main()
