"""The options for micro-batches, and how arrays with rows are cut into them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from zeropp_jax._pytree.tree import PyTree, batch_dim_of, is_key, named_arrays
from zeropp_jax._sharding.explicit_axes import automatic, is_explicit, untyped
from zeropp_jax._sharding.mesh_info import MeshInfo, only


@dataclasses.dataclass(frozen=True)
class Microbatches:
    """The arguments `microbatches`, `microbatch_weight` and `microbatch_carry`, checked."""

    count: int = 1
    weight: Callable[..., Any] | None = None
    carry: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if type(self.count) is not int or self.count < 1:
            raise ValueError(f"microbatches={self.count!r} is not valid: use an int of 1 or more.")
        for name in ("weight", "carry"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise ValueError(
                    f"microbatch_{name}={getattr(self, name)!r} is no function: use one, or None."
                )


@dataclasses.dataclass(frozen=True)
class Split:
    """Cuts each device's share of `rows` into `count` consecutive parts, so that no row moves."""

    mesh_info: MeshInfo
    count: int
    rows: int

    @property
    def part_rows(self) -> int:
        return self.rows // self.count

    @property
    def device_rows(self) -> int:
        """One device's consecutive rows in a micro-batch."""
        return self.part_rows // self.mesh_info.size

    def cut(self, x: Any, dim: int | None) -> jax.Array | None:
        """An array's parts along a new first axis, on Auto axes. `None` if it has no rows."""
        if dim is None:
            return None
        mesh_info, before, after = self.mesh_info, x.shape[:dim], x.shape[dim + 1 :]
        size = x.shape[dim] // self.count
        with automatic(mesh_info):
            x = untyped(mesh_info, jnp.asarray(x))
            x = x.reshape(*before, mesh_info.size, self.count, size // mesh_info.size, *after)
            x = jnp.moveaxis(x, dim + 1, 0).reshape(self.count, *before, size, *after)
            return mesh_info.constrain(x, mesh_info.batch_spec(dim + 1))

    def example(self, x: Any, dim: int | None) -> Any:
        """The type of one of those parts, on the user's axes."""
        if dim is None:
            return x
        shape = *x.shape[:dim], x.shape[dim] // self.count, *x.shape[dim + 1 :]
        spec = only(self.mesh_info.batch_spec(dim), self.mesh_info.mesh.explicit_axes)
        sharding = self.mesh_info.sharding(spec) if is_explicit(self.mesh_info) else None
        return jax.ShapeDtypeStruct(shape, jax.typeof(x).dtype, sharding=sharding)

    def positions(self, own: jax.Array, index: jax.Array) -> jax.Array:
        """Where the rows with these numbers in a micro-batch are in the whole batch."""
        size = self.device_rows
        device, row = jnp.divmod(own.astype(index.dtype), size)
        return ((device * self.count + index) * size + row).astype(own.dtype)


def batch_dims(
    batch: PyTree, batch_dim: int, devices: int, count: int
) -> tuple[int, list[int | None]]:
    """The number of a batch's rows, and where each of its arrays has them, if it does."""
    rows = _rows(batch, batch_dim, devices, count)

    def dim_of(x: Any) -> int | None:
        last = min(batch_dim, x.ndim - 1)
        one_a_row = is_key(x) and x.shape[last:][:1] == (rows,)
        return last if one_a_row else batch_dim_of(x, batch_dim)

    return rows, [dim_of(x) for _, x in named_arrays(batch)]


def _rows(batch: PyTree, batch_dim: int, devices: int, count: int) -> int:
    dims = ((path, x, batch_dim_of(x, batch_dim)) for path, x in named_arrays(batch))
    found = {x.shape[dim]: path for path, x, dim in dims if dim is not None}
    if not found:
        raise ValueError(f"microbatches={count} needs a batch to split: pass one after params.")
    if len(found) > 1:
        raise ValueError(
            f"microbatches={count} splits every array of the batch, but they have different "
            f"numbers of rows, { {path: rows for rows, path in found.items()} }: pass those that "
            "all rows share as arguments after the batch."
        )
    (rows,) = found
    if rows == 0 or rows % (devices * count):
        raise ValueError(
            f"The batch has {rows} rows, which {devices} devices cannot share equally in "
            f"microbatches={count} parts: use a multiple of {devices * count} rows."
        )
    return rows
