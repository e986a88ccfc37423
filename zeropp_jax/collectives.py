"""ZeRO++'s collectives, for use inside a `shard_map` of your own.

Each runs over one or two mesh axes: `node_axis`, and one inside the node. Data enters a node once,
and sums are in float32.

Example:
  >>> import jax, jax.numpy as jnp, zeropp_jax as zpp
  >>> mesh, axes = zpp.make_mesh(), ("node", "local")
  >>> @jax.jit
  ... @jax.shard_map(mesh=mesh, in_specs=jax.P(axes), out_specs=jax.P(axes))
  ... def layer(x, shard):
  ...     return x @ zpp.collectives.all_gather(shard, axes)
  >>> rows = 16 * mesh.size
  >>> layer(jnp.ones((rows, rows)), jnp.ones((rows, 64))).shape == (rows, 64)
  True
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import DTypeLike

from zeropp_jax._comm import zero_flags
from zeropp_jax._comm.codec import Codec, CodecLike, CodecPair, GradientCodecsLike, weight_codec
from zeropp_jax._comm.codec import gradient_codecs as codec_pair
from zeropp_jax._comm.hops import encode_shard, gather, reduce
from zeropp_jax._comm.route import Level, Route, make_route
from zeropp_jax._sharding.layout import Layout
from zeropp_jax._sharding.mesh_info import Axes, MeshInfo

__all__ = ["all_gather", "reduce_gradients", "reduce_scatter"]

_AXES = "node", "local"


def all_gather(
    x: jax.Array,
    axis_name: str | Axes = _AXES,
    *,
    axis: int = 0,
    node_axis: str = "node",
    codec: CodecLike = True,
    gradient_codecs: GradientCodecsLike = "hadamard",
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """As `lax.all_gather(x, axis_name, axis=axis, tiled=True)`, with qwZ, and qgZ backward.

    Args:
      x: This device's shard.
      axis_name: The mesh axes, in the order in which they split the array.
      axis: The dimension that they split.
      node_axis: The one of them that runs across nodes.
      codec: What the shards travel in. `None` sends them in `dtype`.
      gradient_codecs: The `codecs` of `reduce_scatter`, which is this function's transpose.
      dtype: The result's, by default that of `x`.
    """
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype={dtype!r} is not valid: use a floating-point dtype or None.")
    axes, x, axis = _axes(axis_name), _floats(x), _dimension(x, axis)
    pair = codec_pair("gradient_codecs", gradient_codecs)
    route = _route(axes, node_axis, x, axis, dtype or x.dtype, weight_codec("codec", codec), pair)
    shard_dtype = x.dtype

    @jax.custom_vjp
    def whole(x: jax.Array) -> jax.Array:
        parts = gather(encode_shard(x[None, None], route), route, Level.SHARD, Level.DEVICE)
        return lax.collapse(jnp.moveaxis(parts, (0, 1), (axis, axis + 1)), axis, axis + 3)

    whole.defvjp(
        lambda x: (whole(x), None),
        lambda _, gradient: (_scatter(gradient, route, axis).astype(shard_dtype),),
    )
    return whole(_varying(x, axes))


def reduce_scatter(
    x: jax.Array,
    axis_name: str | Axes = _AXES,
    *,
    axis: int = 0,
    node_axis: str = "node",
    codecs: GradientCodecsLike = "hadamard",
) -> jax.Array:
    """As `lax.psum_scatter(x, axis_name, scatter_dimension=axis, tiled=True)`, with qgZ.

    It is for gradients, and has no derivative itself.

    Args:
      x: This device's term of the sum.
      axis_name: The mesh axes, in the order in which they split the result.
      axis: The dimension that they split.
      node_axis: The one of them that runs across nodes.
      codecs: What the terms travel in, inside a node and across nodes, where `None` keeps their
        dtype; or the name of a recipe, as for `Zero`.
    """
    axes, x, axis = _axes(axis_name), _floats(x), _dimension(x, axis)
    devices = _mesh_info(axes, node_axis).size
    if x.shape[axis] % devices:
        raise ValueError(
            f"x has the shape {x.shape}, so {devices} devices cannot share axis={axis} equally: "
            "pad it, or choose another."
        )
    shape = (*x.shape[:axis], x.shape[axis] // devices, *x.shape[axis + 1 :])
    pair = codec_pair("codecs", codecs)
    route = _route(axes, node_axis, jax.ShapeDtypeStruct(shape, x.dtype), axis, x.dtype, None, pair)

    @jax.custom_jvp
    def shard(x: jax.Array) -> jax.Array:
        return _scatter(x, route, axis).astype(x.dtype)

    @shard.defjvp
    def refuse(*_: Any) -> Any:
        raise ValueError("reduce_scatter has no derivative: use lax.psum_scatter for activations.")

    return shard(_varying(x, axes))


def reduce_gradients(
    axis_name: str | Axes = _AXES,
    *,
    node_axis: str = "node",
    codecs: GradientCodecsLike = "hadamard",
    min_size: int = 2**14,
) -> optax.GradientTransformation:
    """A first link for `optax.chain`, in place of `lax.pmean` of each device's gradients.

    Each device sums one piece with qgZ, and shares it as int8, so that all get the same mean.

    Args:
      axis_name: The mesh axes of the `shard_map` that the update runs in.
      node_axis: The one of them that runs across nodes.
      codecs: As for `reduce_scatter`.
      min_size: A leaf with fewer elements is not quantized.
    """
    axes, pair = _axes(axis_name), codec_pair("codecs", codecs)

    def mean(x: jax.Array) -> jax.Array:
        mesh_info = _mesh_info(axes, node_axis)
        if _lacking(_floats(x), axes):
            raise ValueError(
                f"reduce_gradients got gradients that are the same along {_lacking(x, axes)}, so "
                "autodiff has summed them already, uncompressed. Differentiate with respect to "
                f"jax.lax.pcast(params, {axes}, to='varying')."
            )
        layout = Layout(mesh_info, x.shape, ((),) * x.ndim)
        route = make_route(
            layout, x.dtype, x.dtype, None, pair if x.size >= min_size else (None, None)
        ).with_flags(zero_flags.rows_and_columns(x.shape))
        total = _sum(x, route) if x.size else jnp.zeros(x.shape)
        # A hop with no peers has not told the type checker that all agree.
        total = lax.psum(
            total, [a for a in jax.typeof(total).manual_axis_type.varying if a in axes]
        )
        return (total / mesh_info.size).astype(x.dtype)

    return optax.stateless(lambda updates, _: jax.tree.map(mean, updates))


def _axes(axis_name: str | Axes) -> Axes:
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def _mesh_info(axes: Axes, node_axis: str) -> MeshInfo:
    enclosing = jax.sharding.get_abstract_mesh()
    manual = enclosing.manual_axes
    inside = [axis for axis in axes if axis != node_axis]
    if not axes or not set(axes) <= set(manual):
        raise ValueError(
            f"axis_name={axes} must name axes of an enclosing shard_map, which has {manual}: call "
            "this inside one."
        )
    if len(inside) > 1 or len(set(axes)) < len(axes):
        raise ValueError(
            f"axis_name={axes} must be node_axis={node_axis!r}, one axis inside the node, or both."
        )
    sizes, device = tuple(map(lax.axis_size, axes)), enclosing.abstract_device
    mesh = jax.sharding.AbstractMesh(sizes, axes, abstract_device=device)
    return MeshInfo(mesh, node_axis if node_axis in axes else None, next(iter(inside), None))


def _route(
    axes: Axes,
    node_axis: str,
    shard: Any,
    axis: int,
    dtype: DTypeLike,
    codec: Codec | None,
    codecs: CodecPair,
) -> Route:
    """For all shards on two leading dimensions, in the order of `axes`."""
    mesh_info = _mesh_info(axes, node_axis)
    sizes = [*(mesh_info.count([axis]) for axis in axes), 1][:2]
    dims = {axis: dim for dim, axis in enumerate(axes) if sizes[dim] > 1}
    layout = Layout(mesh_info, (*sizes, *shard.shape), ((),) * (2 + shard.ndim))
    layout = dataclasses.replace(
        layout, local_dim=dims.get(mesh_info.local or ""), node_dim=dims.get(mesh_info.node or "")
    )
    whole = [n * mesh_info.size if dim == axis else n for dim, n in enumerate(shard.shape)]
    spans = tuple(2 + dim for dim in zero_flags.rows_and_columns(whole))
    return make_route(layout, shard.dtype, jnp.dtype(dtype), codec, codecs).with_flags(spans)


def _scatter(x: jax.Array, route: Route, axis: int) -> jax.Array:
    shape = route.layout.shape
    parts = x.reshape(*shape[2 : 2 + axis], *shape[:2], *shape[2 + axis :])
    parts = jnp.moveaxis(parts, (axis, axis + 1), (0, 1))
    return _sum(parts, route)[0, 0]


def _sum(x: jax.Array, route: Route) -> jax.Array:
    return reduce(x[None], route, Level.DEVICE, Level.SHARD)[0]


def _floats(x: Any) -> jax.Array:
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"An array of {x.dtype} cannot be quantized: use jax.lax's collectives.")
    return x


def _dimension(x: Any, axis: int) -> int:
    if type(axis) is not int or not -jnp.ndim(x) <= axis < jnp.ndim(x):
        raise ValueError(f"axis={axis!r} is not a dimension of an array of shape {jnp.shape(x)}.")
    return axis % jnp.ndim(x)


def _lacking(x: jax.Array, axes: Axes) -> Axes:
    """The axes along which `shard_map`'s `check_vma` knows `x` to be the same."""
    checked = jax.typeof(lax.axis_index(axes)).manual_axis_type.varying
    return tuple(a for a in axes if a in checked - jax.typeof(x).manual_axis_type.varying)


def _varying(x: jax.Array, axes: Axes) -> jax.Array:
    return lax.pcast(x, _lacking(x, axes), to="varying")
