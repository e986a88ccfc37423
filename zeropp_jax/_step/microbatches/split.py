"""The options for micro-batches, and how batched arrays are split into them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from zeropp_jax import _checks
from zeropp_jax._pytree.tree import PyTree, batch_dim_of, is_key, named_arrays
from zeropp_jax._sharding.explicit_axes import automatic, is_explicit, untyped
from zeropp_jax._sharding.mesh_info import MeshInfo, only


@dataclasses.dataclass
class MicrobatchOptions:
    """The arguments `microbatches`, `microbatch_weight` and `microbatch_carry`, checked."""

    count: int = 1
    weight: Callable[..., Any] | None = None
    carry: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        self.count = _checks.integer("microbatches", self.count, 1)
        for name, f in ("microbatch_weight", self.weight), ("microbatch_carry", self.carry):
            if not (f is None or callable(f)):
                raise _checks.invalid(name, f, "a function, or None")


@dataclasses.dataclass(frozen=True)
class BatchSplit:
    """Splits each device's rows into `count` consecutive parts, so that no row changes device."""

    mesh_info: MeshInfo
    count: int
    batch_size: int

    @property
    def microbatch_size(self) -> int:
        return self.batch_size // self.count

    @property
    def per_device(self) -> int:
        """The number of one device's rows in a micro-batch."""
        return self.microbatch_size // self.mesh_info.size

    def cut(self, x: Any, dim: int | None) -> jax.Array | None:
        """Stacks the micro-batches of `x` along a new first dimension, on Auto axes.

        Returns `None` if `dim`, the batch dimension, is `None`.
        """
        if dim is None:
            return None
        mesh_info, before, after = self.mesh_info, x.shape[:dim], x.shape[dim + 1 :]
        size = x.shape[dim] // self.count
        with automatic(mesh_info):
            x = untyped(mesh_info, jnp.asarray(x))
            x = x.reshape(*before, mesh_info.size, self.count, size // mesh_info.size, *after)
            x = jnp.moveaxis(x, dim + 1, 0).reshape(self.count, *before, size, *after)
            return mesh_info.constrain(x, mesh_info.batch_spec(dim + 1))

    def abstract_part(self, x: Any, dim: int | None) -> Any:
        """Returns the type of one micro-batch of `x`, on the user's axes. Without `dim`, `x`."""
        if dim is None:
            return x
        shape = *x.shape[:dim], x.shape[dim] // self.count, *x.shape[dim + 1 :]
        spec = only(self.mesh_info.batch_spec(dim), self.mesh_info.mesh.explicit_axes)
        sharding = self.mesh_info.sharding(spec) if is_explicit(self.mesh_info) else None
        return jax.ShapeDtypeStruct(shape, jax.typeof(x).dtype, sharding=sharding)

    def positions(self, local: jax.Array, index: jax.Array) -> jax.Array:
        """Converts indices of rows in micro-batch number `index` to indices in the whole batch."""
        device, row = jnp.divmod(local.astype(index.dtype), self.per_device)
        return ((device * self.count + index) * self.per_device + row).astype(local.dtype)


def batch_dims(
    batch: PyTree, batch_dim: int, devices: int, count: int
) -> tuple[int, list[int | None]]:
    """Checks that a batch can be split into `count` micro-batches.

    Returns:
      The batch's size, and each array's batch dimension. Scalars have none, and typed PRNG keys
      have one only if there is a key for each row.
    """
    arrays = named_arrays(batch)
    dims = [(path, x, batch_dim_of(x, batch_dim, keys=is_key(x))) for path, x in arrays]
    found = {x.shape[dim]: path for path, x, dim in dims if dim is not None and not is_key(x)}
    if not found:
        raise ValueError(f"microbatches={count} needs a batch to split: pass one after params.")
    if len(found) > 1:
        raise ValueError(
            f"microbatches={count} splits every array of the batch, but they have different "
            f"numbers of rows, { {path: size for size, path in found.items()} }: pass those that "
            "all rows share as arguments after the batch."
        )
    (size,) = found
    if size == 0 or size % (devices * count):
        raise ValueError(
            f"The batch has {size} rows, which {devices} devices cannot share equally in "
            f"microbatches={count} parts: use a multiple of {devices * count} rows."
        )
    return size, [None if dim is None or x.shape[dim] != size else dim for _, x, dim in dims]
