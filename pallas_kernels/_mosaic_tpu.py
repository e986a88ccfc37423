"""Mosaic TPU kernels. They are `_interface.BlockKernels`.

A step of the grid handles a tile of consecutive blocks, one to a row, of one term. A sum waits in
VMEM for its next term, so neither memory nor code grows with their number. The last tile may reach
past the arrays: rows do not mix, and Pallas drops those that are outside.

Scales lie along the lanes, as `(1, blocks)`. As a column, each would take a whole row of them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import subjaxprs
from jax.typing import DTypeLike

from pallas_kernels._format import Encoded, pack, scale_and_inverse, unpack

_LANES = 128
_TILE_ELEMENTS = 2**18  # 1 MiB of float32.
_ALL = np.int32(0)  # The one tile of an axis. A plain 0 would take 64 bits under `jax_enable_x64`.
_Write = Callable[[jax.Array], Sequence[jax.Array]]


def quantize(x: jax.Array, *, bits: int) -> Encoded:
    return _launch_encoder("quantize", (x.astype(_native(x.dtype))[None],), x.shape[1], bits)


def dequantize_sum(stack: Encoded, *, bits: int, dtype: DTypeLike) -> jax.Array:
    _, blocks, code_bytes = stack[0].shape
    out = jax.ShapeDtypeStruct((blocks, code_bytes * 8 // bits), _native(dtype))
    return _launch("dequantize", stack, out.shape[1], lambda x: [x], [out])[0].astype(dtype)


def requantize_sum(stack: Encoded, *, bits: int, out_bits: int) -> Encoded:
    return _launch_encoder("requantize_sum", stack, stack[0].shape[2] * 8 // bits, out_bits)


def _launch_encoder(name: str, stack: Encoded, block_size: int, bits: int) -> Encoded:
    """Runs a kernel that encodes the sum of a stack's terms to `bits`."""

    def encode(x: jax.Array) -> Encoded:
        scales, inverse = scale_and_inverse(x, bits)
        return pack(x * inverse[:, None], bits), scales[None]

    blocks = stack[0].shape[1]
    codes_type = jax.ShapeDtypeStruct((blocks, block_size * bits // 8), jnp.int8)
    scales_type = jax.ShapeDtypeStruct((1, blocks), jnp.float32)
    codes, scales = _launch(name, stack, block_size, encode, [codes_type, scales_type])
    return codes, scales[0]


def _launch(
    name: str, stack: Encoded, block_size: int, write: _Write, outputs: list[jax.ShapeDtypeStruct]
) -> Sequence[jax.Array]:
    """Sums the terms of each tile in float32, and stores what `write` makes of that in `outputs`.

    The stack and the outputs are each either values alone, or codes and then scales.
    """
    terms, blocks, width = stack[0].shape
    height = pl.cdiv(min(blocks, _TILE_ELEMENTS // max(block_size, _LANES)), _LANES) * _LANES

    def read(rows_ref: Any, scales_ref: Any = None) -> jax.Array:
        if scales_ref is None:
            return rows_ref[...].astype(jnp.float32)
        parts = unpack(rows_ref[...], 8 * width // block_size)
        return jnp.concatenate(parts, axis=1) * scales_ref[...].T

    def kernel(in_refs: Any, out_refs: Any, total_ref: Any = None) -> None:
        def finish(total: jax.Array) -> None:
            for ref, result in zip(out_refs, write(total), strict=True):
                ref[...] = result.astype(ref.dtype)

        if total_ref is None:
            return finish(read(*in_refs))

        @pl.when(pl.program_id(1) == 0)
        def _() -> None:
            total_ref[...] = jnp.zeros(total_ref.shape, jnp.float32)

        total_ref[...] += read(*in_refs)
        pl.when(pl.program_id(1) == terms - 1)(lambda: finish(total_ref[...]))

    rows_in = pl.BlockSpec((None, height, width), lambda tile, term: (term, tile, _ALL))
    scales_in = pl.BlockSpec((None, 1, height), lambda tile, term: (term, _ALL, tile))
    rows_out = pl.BlockSpec((height, outputs[0].shape[1]), lambda tile, _: (tile, _ALL))
    scales_out = pl.BlockSpec((1, height), lambda tile, _: (_ALL, tile))
    # Inside a `shard_map`, the outputs vary along the same mesh axes as the inputs.
    varying = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in stack))
    manual = jax.sharding.ManualAxisType(varying=varying)
    return pl.pallas_call(
        kernel,
        out_shape=[[x.update(manual_axis_type=manual) for x in outputs]],
        grid=(pl.cdiv(blocks, height), terms),
        in_specs=[[rows_in, scales_in][: len(stack)]],
        out_specs=[[rows_out, scales_out][: len(outputs)]],
        scratch_shapes=[pltpu.VMEM((height, block_size), jnp.float32)] if terms > 1 else [],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        name=name,
    )([stack[0], *(scales[:, None] for scales in stack[1:])])[0]


def _native(dtype: DTypeLike) -> DTypeLike:
    """TPUs have no float16 vectors, so XLA converts those outside the kernel."""
    return jnp.float32 if jnp.dtype(dtype) == jnp.float16 else dtype


def is_interpreted() -> bool:
    """Returns whether Pallas would interpret a kernel here, as in `force_tpu_interpret_mode`."""

    def interprets(jaxpr: Any) -> bool:
        here = any(eqn.params.get("interpret") for eqn in jaxpr.eqns)
        return here or any(map(interprets, subjaxprs(jaxpr)))

    return interprets(jax.make_jaxpr(pl.pallas_call(lambda: None, out_shape=()))())
