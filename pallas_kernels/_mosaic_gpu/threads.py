"""What a kernel needs beyond elementwise arithmetic, and Pallas lacks.

Every array in a kernel is `(THREADS, n)`, and its row `t` is in the registers of thread `t`. Each
function here is written twice: in JAX, which defines it and which Pallas's interpreter runs, and as
the GPU's instructions.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jax.typing import ArrayLike, DTypeLike
from jaxlib.mlir.dialects import llvm

from pallas_kernels._compat import reference_type

THREADS, WARP = 128, 32


def is_interpreted() -> bool:
    """Returns whether Pallas would interpret a kernel here, as in `force_gpu_interpret_mode`."""
    return bool(_empty_kernel.trace().jaxpr.effects)  # The interpreter calls back into Python.


@jax.jit
def _empty_kernel() -> jax.Array:
    return plgpu.kernel(lambda _: None, out_type=jax.ShapeDtypeStruct((1,), jnp.int32))()


def thread_index() -> jax.Array:
    """Gives each thread its number in the program."""
    if is_interpreted():
        return jnp.arange(THREADS, dtype=jnp.uint32)[:, None]
    return _inline(lambda: _vector([mgpu.thread_idx()]), result=(1, jnp.uint32))


def constant(row: ArrayLike, dtype: DTypeLike) -> jax.Array:
    """Gives every thread the same numbers."""
    numbers = np.ravel(np.asarray(row)).astype(dtype)
    if is_interpreted():  # A kernel may close over scalars only.
        return jnp.tile(jnp.stack(list(numbers)), (THREADS, 1))

    def emit() -> ir.Value:
        return _vector([mgpu.c(x, utils.dtype_to_ir_type(dtype)) for x in numbers.tolist()])

    return _inline(emit, result=(len(numbers), dtype))


def take(x: jax.Array, columns: ArrayLike) -> jax.Array:
    """Returns `x[:, columns]`. It only renames registers."""
    chosen = np.ravel(np.asarray(columns)).tolist()
    if chosen == list(range(x.shape[1])):
        return x
    if is_interpreted():
        return x[:, jnp.stack(chosen)]
    return _inline(lambda x: vector.shuffle(x, x, chosen), x, result=(len(chosen), x.dtype))


def exchange(x: jax.Array, distance: int) -> jax.Array:
    """Gives thread `t` the float32 row of thread `t ^ distance`, which must be in its warp."""
    assert distance < WARP
    if is_interpreted():
        return x[jnp.arange(THREADS) ^ distance]

    def emit(x: ir.Value) -> ir.Value:
        return _vector([utils.shfl_bfly(element, distance) for element in _elements(x)])

    return _inline(emit, x, result=(x.shape[1], x.dtype))


def and_xor(x: jax.Array, kept: ArrayLike, flipped: ArrayLike) -> jax.Array:
    """Computes `x & kept ^ flipped` in one instruction, where the compiler would take two."""
    masks = constant(kept, x.dtype), constant(flipped, x.dtype)
    if is_interpreted():
        return x & masks[0] ^ masks[1]

    def emit(*rows: ir.Value) -> ir.Value:
        code = f"lop3.b32 $0, $1, $2, $3, {0xF0 & 0xCC ^ 0xAA};"  # The last is its truth table.
        operands = zip(*map(_elements, rows), strict=True)
        return _vector([llvm.inline_asm(x[0].type, x, code, "=r,r,r,r") for x in operands])

    return _inline(emit, x, *masks, result=(x.shape[1], x.dtype))


def load(ref: Any, starts: jax.Array, width: int, dtype: DTypeLike) -> jax.Array:
    """Loads `width` elements of a flat array from each of `starts`, and views them as `dtype`.

    Each start is one access, and must be a multiple of `width`.
    """
    if is_interpreted():
        return ref[...].at[_positions(ref, starts, width)].get(mode="fill").view(dtype)
    size = width * ref.dtype.itemsize
    count = starts.shape[1] * size // jnp.dtype(dtype).itemsize

    def emit(memory: ir.Value, starts: ir.Value) -> ir.Value:
        loaded = [llvm.load(_words(size), at, alignment=size) for at in _pointers(memory, starts)]
        result = ir.VectorType.get((count,), utils.dtype_to_ir_type(dtype))
        return vector.bitcast(result, utils.vector_concat(loaded))

    return _inline(emit, ref, starts, result=(count, dtype))


def store(ref: Any, starts: jax.Array, x: jax.Array, mask: jax.Array | None) -> None:
    """Stores `x` in equal parts at `starts`, but only where `mask` is true."""
    accesses = starts.shape[1]
    size = x.shape[1] * x.dtype.itemsize // accesses
    if is_interpreted():
        starts = starts if mask is None else jnp.where(mask, starts, ref.shape[0])
        positions = _positions(ref, starts, size // ref.dtype.itemsize)
        ref[...] = ref[...].at[positions].set(x.view(ref.dtype), mode="drop")
        return

    def emit(memory: ir.Value, starts: ir.Value, x: ir.Value, *mask: ir.Value) -> None:
        words = _words(size)
        [count] = words.shape
        x = vector.bitcast(ir.VectorType.get((accesses * count,), words.element_type), x)
        wanted = _elements(*mask) if mask else None
        for i, at in enumerate(_pointers(memory, starts)):
            part = vector.shuffle(x, x, list(range(i * count, (i + 1) * count)))
            with mgpu.when(wanted[i]) if wanted else contextlib.nullcontext():
                llvm.store(part, at, alignment=size)

    _inline(emit, ref, starts, x, *([] if mask is None else [mask]))


def _positions(ref: Any, starts: jax.Array, width: int) -> jax.Array:
    """Lists the elements of each access. One that a GPU finds misaligned is out of bounds."""
    starts = jnp.where(starts % width == 0, starts, ref.shape[0])
    return (starts[..., None] + jnp.arange(width, dtype=starts.dtype)).reshape(THREADS, -1)


def _inline(
    emit: Callable[..., Any], *operands: Any, result: tuple[int, DTypeLike] | None = None
) -> Any:
    """Calls `emit` on each reference's memory, and on each array's row as an MLIR vector."""

    def layout(columns: int) -> Any:
        return plgpu.Layout.WG_STRIDED((THREADS, columns), vec_size=columns)

    def lower(_: Any, *values: Any) -> Any:
        row = emit(*(x if isinstance(x, ir.Value) else x.registers.item() for x in values))
        if result is None:
            return None
        registers = np.empty(1, object)
        registers[0] = row
        return mgpu.FragmentedArray(
            _registers=registers,
            _layout=layout(result[0]).to_mgpu(),
            _is_signed=utils.is_signed(result[1]),
        )

    reference = reference_type(write=result is None)
    types = [reference if len(x.shape) == 1 else layout(x.shape[1]) for x in operands]
    out = None
    if result is not None:
        out = plgpu.ShapeDtypeStruct((THREADS, result[0]), jnp.dtype(result[1]), layout(result[0]))
    return plgpu.inline_mgpu(arg_types=types, return_type=out)(lower)(*operands)


def _vector(elements: Sequence[ir.Value]) -> ir.Value:
    return vector.from_elements(ir.VectorType.get((len(elements),), elements[0].type), elements)


def _elements(row: ir.Value) -> list[ir.Value]:
    return [vector.extract(row, [], [i]) for i in range(ir.VectorType(row.type).shape[0])]


def _words(size: int) -> ir.VectorType:
    """Returns the type of an access of `size` bytes."""
    word = min(size, 4)
    return ir.VectorType.get((size // word,), ir.IntegerType.get_signless(8 * word))


def _pointers(memory: ir.Value, starts: ir.Value) -> list[ir.Value]:
    base, element = utils.memref_ptr(memory), ir.MemRefType(memory.type).element_type
    wide = ir.IntegerType.get_signless(64)
    offsets = [x if x.type == wide else arith.extui(wide, x) for x in _elements(starts)]
    return [utils.getelementptr(base, [offset], element) for offset in offsets]
