"""The five operations of `_interface.Backend`, each as one kernel."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels._difference import add_to_base, subtract_base
from pallas_kernels._format import Encoded, Encoding
from pallas_kernels._mid_rise import planes
from pallas_kernels._mosaic_gpu import threads
from pallas_kernels._mosaic_gpu.memory import Codes, Place, Values, alignment, is_lone
from pallas_kernels._mosaic_gpu.tile import WORD_BYTES, Tile, widen
from pallas_kernels._rows import Rows

_ACCESS_BYTES = 16  # The widest load or store of one thread.
_ELEMENTS = 32  # Of one thread. Their loads are all in flight at once.
_TERMS = 8  # The same for the terms of a sum. More are summed in a loop.


def quantize(x: jax.Array, *, rows: Rows, encoding: Encoding) -> Encoded:
    def kernel(place: Place, x_ref: Any, *out: Any) -> None:
        _encode(place, Values(x_ref, rows).load(place).astype(jnp.float32), Codes(out, encoding))

    tile, blocks = _tile(rows, encoding, x.dtype), encoding.blocks_shape(rows)
    return _launch(kernel, "quantize", tile, blocks, [x], encoding.types(blocks))


def dequantize_sum(
    stack: Encoded, *, rows: Rows, encoding: Encoding, dtype: DTypeLike
) -> jax.Array:
    def kernel(place: Place, *refs: Any) -> None:
        Values(refs[-1], rows).store(place, _decode(place, Codes(refs[:-1], encoding), terms))

    terms, out = len(stack[0]), jax.ShapeDtypeStruct(rows.shape, dtype)
    tile = _tile(rows, encoding, dtype, terms=terms)
    return _launch(kernel, "dequantize", tile, encoding.blocks_shape(rows), stack, [out])[0]


def requantize_sum(stack: Encoded, *, rows: Rows, encoding: Encoding, bits: int) -> Encoded:
    source = dataclasses.replace(encoding, hadamard=False)
    target = dataclasses.replace(source, bits=bits)

    def kernel(place: Place, *refs: Any) -> None:
        total = _decode(place, Codes(refs[: len(stack)], source), terms)
        _encode(place, total, Codes(refs[len(stack) :], target))

    terms, blocks = len(stack[0]), encoding.blocks_shape(rows)
    fewest = min(source.bits, bits)
    tile = Tile.of(source.block_size, fewest, _ACCESS_BYTES * fewest // 8, _elements(terms))
    return _launch(kernel, "requantize_sum", tile, blocks, stack, target.types(blocks))


def quantize_difference(
    target: jax.Array, base: jax.Array, row: jax.Array, *, rows: Rows, encoding: Encoding
) -> Encoded:
    def kernel(place: Place, target_ref: Any, base_ref: Any, row_ref: Any, *out: Any) -> None:
        own = threads.load(row_ref, threads.constant(0, jnp.uint32), 1, jnp.uint32)
        own = widen(own.astype(place.row.dtype), tile.blocks)
        old = Values(base_ref, rows).load(dataclasses.replace(place, row=own))
        new = Values(target_ref, lone).load(place).astype(base.dtype)
        _encode(place, subtract_base(new, old), Codes(out, encoding))

    lone = Rows.last_axis((rows.size,))
    tile = _tile(rows, encoding, target.dtype, base.dtype)
    inputs, blocks = [target, base, row.astype(jnp.int32)], encoding.blocks_shape(lone)
    return _launch(kernel, "quantize_difference", tile, blocks, inputs, encoding.types(blocks))


def add_difference(
    base: jax.Array, encoded: Encoded, *, rows: Rows, encoding: Encoding
) -> jax.Array:
    def kernel(place: Place, base_ref: Any, *refs: Any) -> None:
        old = Values(base_ref, rows).load(place)
        difference = _decode(place, Codes(refs[:-1], encoding), 1)
        Values(refs[-1], rows).store(place, add_to_base(old, difference))

    tile, blocks = _tile(rows, encoding, base.dtype), encoding.blocks_shape(rows)
    return _launch(kernel, "add_difference", tile, blocks, [base, *encoded], [base])[0]


def _encode(place: Place, x: jax.Array, codes: Codes) -> None:
    tile, encoding = place.tile, codes.encoding
    x = tile.transform(x) if encoding.hadamard else x
    if encoding.mid_rise:
        codes.store(place, *tile.encode_mid_rise(x, encoding.bits))
    else:
        words, scales = tile.encode(x, encoding.bits)
        codes.store(place, [words], scales)


def _decode(place: Place, codes: Codes, terms: int) -> jax.Array:
    """Decodes a stack's terms and sums them, loading several at a time."""
    tile, encoding = place.tile, codes.encoding

    def add(total: Any, first: Any, count: int) -> Any:
        for words, scales in [codes.load(place, first + i) for i in range(count)]:
            if encoding.mid_rise:
                term = tile.decode_mid_rise(words, scales, encoding.bits)
            else:
                term = tile.decode(words[0], scales, encoding.bits)
            total = term if total is None else total + term
        return total

    def add_batch(i: jax.Array, total: jax.Array) -> jax.Array:
        return add(total, head + i.astype(place.row.dtype) * batch, batch)

    batch = max(1, _TERMS * _ELEMENTS // max(tile.elements, _ELEMENTS))
    iterations = (terms - 1) // batch
    head = terms - iterations * batch
    total = add(None, 0, head)
    if iterations:
        total = lax.fori_loop(jnp.int32(0), jnp.int32(iterations), add_batch, total)
    return tile.inverse(total) if encoding.hadamard else total


def _tile(rows: Rows, encoding: Encoding, *dtypes: DTypeLike, terms: int = 1) -> Tile:
    """Picks a tile whose vectors are one access wide, but fill at least a word of codes."""
    widest = _ACCESS_BYTES // max(jnp.dtype(dtype).itemsize for dtype in dtypes)
    width = widest if is_lone(rows) else math.gcd(widest, alignment(rows))
    fewest = min(bits for bits, _ in planes(encoding.bits))
    vector = (
        WORD_BYTES if fewest == 1 else max(width, WORD_BYTES)
    )  # A word of signs has 32 elements.
    elements = _elements(terms * vector // min(width, vector))
    return Tile.of(encoding.block_size, fewest, vector, elements)


def _elements(accesses: int) -> int:
    """Returns a thread's elements: fewer if a vector takes many accesses, which need registers."""
    return _ELEMENTS if accesses < 4 else _ELEMENTS // 2


def _launch(
    kernel: Callable[..., None],
    name: str,
    tile: Tile,
    blocks: Sequence[int],
    inputs: Sequence[jax.Array],
    outputs: Sequence[Any],
) -> tuple[jax.Array, ...]:
    """Runs `kernel` on each tile of `(*leading, blocks)`, with flat inputs and outputs."""
    programs = pl.cdiv(math.prod(blocks), tile.height)
    largest = max(programs * tile.height * tile.block_size, *(x.size for x in (*inputs, *outputs)))
    is_huge = largest >= 2**31

    def body(*refs: Any) -> None:
        with jax.enable_x64() if is_huge else contextlib.nullcontext():
            program = lax.axis_index("program").astype(jnp.uint64 if is_huge else jnp.uint32)
            kernel(Place.of(tile, (math.prod(blocks[:-1]), blocks[-1]), program), *refs)

    results = plgpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct((x.size,), x.dtype) for x in outputs],
        grid=(programs,),
        grid_names=("program",),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
        ),
    )(*(x.ravel() for x in inputs))
    # Inside a `shard_map`, a kernel's outputs forget along which mesh axes they vary.
    varying = set().union(*(jax.typeof(x).manual_axis_type.varying for x in inputs))
    return tuple(
        lax.pcast(x, tuple(sorted(varying)), to="varying").reshape(like.shape)
        for x, like in zip(results, outputs, strict=True)
    )
