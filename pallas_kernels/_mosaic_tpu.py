"""Mosaic TPU kernels. Arrays are as in the XLA back end.

A step of the grid handles a tile of consecutive blocks, one to a row, of one term. A sum waits in
VMEM for its next term, so neither memory nor code grows with their number. The last tile may reach
past the arrays: rows do not mix, and Pallas drops those that are outside.
"""

import dataclasses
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

_Output = tuple[jax.ShapeDtypeStruct, pl.BlockSpec]


@dataclasses.dataclass(frozen=True)
class _Tiling:
    """The tiles of `(terms, blocks, ...)` inputs and of `(blocks, ...)` outputs.

    Scales lie along the lanes, as `(1, blocks)`. As a column, each would take a whole row of them.
    """

    terms: int
    blocks: int
    block_size: int
    varying: frozenset[Any]  # The mesh axes along which the inputs vary, inside a `shard_map`.

    @classmethod
    def of(cls, block_size: int, *inputs: jax.Array) -> "_Tiling":
        varying = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in inputs))
        return cls(inputs[0].shape[0], inputs[0].shape[1], block_size, varying)

    @property
    def height(self) -> int:
        rows = min(self.blocks, _TILE_ELEMENTS // max(self.block_size, _LANES))
        return pl.cdiv(rows, _LANES) * _LANES

    def rows_in(self, width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, self.height, width), lambda tile, term: (term, tile, _ALL))

    def scales_in(self) -> pl.BlockSpec:
        return pl.BlockSpec((None, 1, self.height), lambda tile, term: (term, _ALL, tile))

    def rows_out(self, width: int, dtype: DTypeLike) -> _Output:
        spec = pl.BlockSpec((self.height, width), lambda tile, _: (tile, _ALL))
        return self._array((self.blocks, width), dtype), spec

    def encoded_out(self, bits: int) -> list[_Output]:
        spec = pl.BlockSpec((1, self.height), lambda tile, _: (_ALL, tile))
        scales = self._array((1, self.blocks), jnp.float32), spec
        return [self.rows_out(self.block_size * bits // 8, jnp.int8), scales]

    def _array(self, shape: tuple[int, int], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        varying = jax.sharding.ManualAxisType(varying=self.varying)
        return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=varying)


def _launch(
    name: str,
    tiling: _Tiling,
    read: Callable[..., jax.Array],
    inputs: Sequence[tuple[jax.Array, pl.BlockSpec]],
    write: Callable[[jax.Array], Sequence[jax.Array]],
    outputs: Sequence[_Output],
) -> Sequence[jax.Array]:
    """For each tile, sums the float32 terms that `read` makes, and stores `write` of the sum."""

    def kernel(in_refs: Any, out_refs: Any, total_ref: Any = None) -> None:
        def finish(total: jax.Array) -> None:
            for ref, result in zip(out_refs, write(total), strict=True):
                ref[...] = result.astype(ref.dtype)

        def term() -> jax.Array:
            return read(*(ref[...] for ref in in_refs))

        if total_ref is None:
            return finish(term())

        @pl.when(pl.program_id(1) == 0)
        def _() -> None:
            total_ref[...] = jnp.zeros(total_ref.shape, jnp.float32)

        total_ref[...] += term()
        pl.when(pl.program_id(1) == tiling.terms - 1)(lambda: finish(total_ref[...]))

    arrays, in_specs = zip(*inputs, strict=True)
    shapes, out_specs = zip(*outputs, strict=True)
    total = pltpu.VMEM((tiling.height, tiling.block_size), jnp.float32)
    return pl.pallas_call(
        kernel,
        out_shape=[shapes],
        grid=(pl.cdiv(tiling.blocks, tiling.height), tiling.terms),
        in_specs=[in_specs],
        out_specs=[out_specs],
        scratch_shapes=[total] if tiling.terms > 1 else [],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        name=name,
    )(arrays)[0]


def _encode(x: jax.Array, bits: int) -> Encoded:
    scales, inverse = scale_and_inverse(x, bits)
    return pack(jnp.split(x * inverse[:, None], 8 // bits, axis=1)), scales[None]


def _launch_on_stack(
    name: str,
    tiling: _Tiling,
    stack: Encoded,
    write: Callable[[jax.Array], Sequence[jax.Array]],
    outputs: Sequence[_Output],
) -> Sequence[jax.Array]:
    def decode(codes: jax.Array, scales: jax.Array) -> jax.Array:
        bits = 8 * codes.shape[1] // tiling.block_size
        return jnp.concatenate(unpack(codes, bits), axis=1) * scales.T

    codes, scales = stack
    inputs = (codes, tiling.rows_in(codes.shape[2])), (scales[:, None], tiling.scales_in())
    return _launch(name, tiling, decode, inputs, write, outputs)


def _native(dtype: DTypeLike) -> DTypeLike:
    """TPUs have no float16 vectors, so XLA converts those outside the kernel."""
    return jnp.float32 if jnp.dtype(dtype) == jnp.float16 else dtype


def quantize(x: jax.Array, *, bits: int) -> Encoded:
    x = x.astype(_native(x.dtype))[None]
    tiling = _Tiling.of(x.shape[2], x)
    codes, scales = _launch(
        "quantize",
        tiling,
        lambda x: x.astype(jnp.float32),
        [(x, tiling.rows_in(tiling.block_size))],
        lambda x: _encode(x, bits),
        tiling.encoded_out(bits),
    )
    return codes, scales[0]


def dequantize_sum(stack: Encoded, *, bits: int, dtype: DTypeLike) -> jax.Array:
    tiling = _Tiling.of(stack[0].shape[2] * 8 // bits, *stack)
    outputs = [tiling.rows_out(tiling.block_size, _native(dtype))]
    (total,) = _launch_on_stack("dequantize", tiling, stack, lambda x: [x], outputs)
    return total.astype(dtype)


def requantize_sum(stack: Encoded, *, bits: int, out_bits: int) -> Encoded:
    tiling = _Tiling.of(stack[0].shape[2] * 8 // bits, *stack)
    outputs = tiling.encoded_out(out_bits)
    codes, scales = _launch_on_stack(
        "requantize_sum", tiling, stack, lambda x: _encode(x, out_bits), outputs
    )
    return codes, scales[0]


def is_interpreted() -> bool:
    """Whether Pallas would interpret a kernel here, as under `force_tpu_interpret_mode`."""

    def interprets(jaxpr: Any) -> bool:
        here = any(eqn.params.get("interpret") for eqn in jaxpr.eqns)
        return here or any(map(interprets, subjaxprs(jaxpr)))

    return interprets(jax.make_jaxpr(pl.pallas_call(lambda: None, out_shape=()))())
