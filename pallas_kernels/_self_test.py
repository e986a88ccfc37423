"""Compares each Mosaic GPU kernel with XLA on one device."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import _mid_rise
from pallas_kernels._composed import XLA, to_blocks
from pallas_kernels._format import Encoding, unpack
from pallas_kernels._interface import Backend
from pallas_kernels._rows import Rows

PEERS = 4
_HALFWAY = 0.01  # The share of codes that may round the other way: a GPU divides approximately.


class BuildError(Exception):
    """The kernels could not be imported, traced, compiled or loaded."""


@dataclasses.dataclass(frozen=True)
class Trial:
    """One call of an operation.

    Attributes:
      operation: Its name in `Backend`.
      run: Calls it, given a back end and the operands.
      prepare: Makes its operands from a float32 array.
      result: The rows and the encoding of what it returns, if that is encoded.
      variant: Tells it from another trial of the same operation.
    """

    operation: str
    run: Callable[[Backend, Any], Any]
    prepare: Callable[[jax.Array], tuple[Any, ...]]
    result: tuple[Rows, Encoding] | None = None
    variant: str = ""

    @property
    def name(self) -> str:
        return f"{self.operation}, {self.variant}" if self.variant else self.operation

    def on_xla(self, *operands: Any) -> Any:
        return self.run(XLA, operands)

    def on_kernel(self, *operands: Any) -> Any:
        from pallas_kernels._mosaic_gpu import kernels  # Slow to import, and may fail.

        return self.run(kernels, operands)

    def moved_bytes(self, *operands: Any) -> int:
        """Returns the bytes read and written. Of a difference's base, only one row is read."""
        arrays = jax.tree.leaves((operands, jax.eval_shape(self.on_xla, *operands)))
        unread = 0
        if self.operation == "quantize_difference":
            unread = operands[1].nbytes // PEERS * (PEERS - 1)
        return sum(x.size * x.dtype.itemsize for x in arrays) - unread

    def comparable(self, out: Any) -> Any:
        """Unpacks an encoded result into its signed codes and its scales. Others stay as is."""
        if self.result is None:
            return out
        codes, scales = to_blocks((out[0][None],), *self.result)
        unpacker: Any = _mid_rise.unpack if self.result[1].mid_rise else unpack
        return jnp.asarray(unpacker(codes, self.result[1].bits)), scales


def trials(height: int, width: int) -> list[Trial]:
    """Lists the operations of a step, for a `(height, PEERS * width)` weight split by columns."""
    rows = Rows((height, PEERS, width), (1,), height * width)
    shard = Rows.last_axis((rows.length,))
    in_node = Encoding(8, 128, hadamard=True, joined=True)
    cross_node = dataclasses.replace(in_node, bits=4)
    differences = Encoding(4, 256, hadamard=False, joined=True)

    def encoded(x: jax.Array, encoding: Encoding) -> Any:
        return XLA.quantize(x, rows=rows, encoding=encoding)

    def encode(encoding: Encoding, dtype: Any, variant: str = "") -> Trial:
        return Trial(
            "quantize",
            lambda on, x: on.quantize(x[0], rows=rows, encoding=encoding),
            lambda x: (x.astype(dtype),),
            (rows, encoding),
            variant,
        )

    def add_up(encoding: Encoding, variant: str = "") -> Trial:
        return Trial(
            "dequantize_sum",
            lambda on, x: on.dequantize_sum(x, rows=shard, encoding=encoding, dtype=jnp.float32),
            lambda x: encoded(x, encoding),
            variant=variant,
        )

    def refresh(encoding: Encoding, variant: str = "") -> list[Trial]:
        take = Trial(
            "quantize_difference",
            lambda on, x: on.quantize_difference(*x, rows=rows, encoding=encoding),
            lambda x: (x[: rows.length], x.astype(jnp.bfloat16), jnp.int32(PEERS - 1)),
            (shard, encoding),
            variant,
        )
        add = Trial(
            "add_difference",
            lambda on, x: on.add_difference(*x, rows=rows, encoding=encoding),
            lambda x: (x.astype(jnp.bfloat16), encoded(x[::-1], encoding)),
            variant=variant,
        )
        return [take, add]

    recode = Trial(
        "requantize_sum",
        lambda on, x: on.requantize_sum(x, rows=shard, encoding=in_node, bits=4),
        lambda x: encoded(x, in_node),
        (shard, cross_node),
    )
    three_bits = Encoding(3, 64, hadamard=True, joined=True, mid_rise=True)  # It has both planes.
    return [
        encode(in_node, jnp.bfloat16),
        recode,
        add_up(cross_node),
        *refresh(differences),
        encode(three_bits, jnp.float32, "3 bits"),
        add_up(three_bits, "3 bits"),
        *refresh(Encoding(1, 128, hadamard=False, joined=True, mid_rise=True), "signs"),
    ]


def mismatches(device: Any) -> list[str]:
    """Returns the operations whose kernels are wrong. For an absent GPU, they are only compiled.

    Raises:
      BuildError: If the kernels do not get as far as a result.
    """
    height, width = 53, 88  # Runs, blocks and programs all end at different places.
    chosen, mesh = trials(height, width), jax.sharding.Mesh([device], "device")
    x = np.random.default_rng(0).standard_normal(height * PEERS * width, np.float32)

    def on_device(f: Callable[..., Any]) -> Any:
        """Jits `f` in a `shard_map`, since Mosaic picks its instructions by the mesh's device."""
        mapped = jax.shard_map(f, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
        return jax.jit(mapped, in_shardings=jax.NamedSharding(mesh, jax.P()))

    def results(method: Callable[..., Any], operands: list[Any]) -> list[Any]:
        return [t.comparable(method(t, *x)) for t, x in zip(chosen, operands, strict=True)]

    prepare = on_device(lambda x: [trial.prepare(x) for trial in chosen])
    on_xla, on_kernels = (
        on_device(functools.partial(results, method)) for method in (Trial.on_xla, Trial.on_kernel)
    )
    is_absent = device.client.runtime_type == "compile_only_runtime"
    operands = prepare.eval_shape(x) if is_absent else prepare(x)
    wanted = None if is_absent else jax.device_get(on_xla(operands))
    try:
        compiled = on_kernels.lower(operands).compile()
        if wanted is None:
            return []
        found = jax.device_get(compiled(operands))
    except Exception as error:  # A change in JAX can raise any kind.
        summary = str(error).strip().partition("\n")[0][:300]
        raise BuildError(f"{type(error).__name__}: {summary}") from error
    pairs = zip(chosen, found, wanted, strict=True)
    return [trial.name for trial, got, want in pairs if not _agree(got, want)]


def _agree(got: Any, want: Any) -> bool:
    """Returns whether results differ only by halfway cases and by the order of summing."""
    if isinstance(want, tuple):
        levels = np.abs(got[0] - want[0])
        return bool(levels.max() <= 1 and levels.mean() < _HALFWAY) and _agree(got[1], want[1])
    eps, got, want = float(jnp.finfo(want.dtype).eps), got.astype(float), want.astype(float)
    return np.allclose(got, want, rtol=2 * eps, atol=1e-5 * np.abs(want).max())
