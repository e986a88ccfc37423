"""ZeRO++'s collectives, for use inside a `shard_map` of your own.

Each runs in two hops over one or two mesh axes: `node_axis`, and one inside the node. Data enters a
node once, and sums are in float32.

Codecs are named as for `Zero`: a `Codec`, its bits (8, 4 or 2), `True` for the usual one, and
`False` or `None` for no quantization. Gradients also take a pair of those, for the hop inside a
node and the one across nodes, or the name of a recipe: `"hadamard"` or `"paper"`.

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

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import DTypeLike

from zeropp_jax import _checks
from zeropp_jax._comm import zero_flags
from zeropp_jax._comm.codec import CodecLike, GradientCodecsLike, gradient_codecs, weight_codec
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
    """All-gathers quantized shards (qwZ), and reduce-scatters their gradient quantized too (qgZ).

    Without codecs, this is `lax.all_gather(x, axis_name, axis=axis, tiled=True)`.

    Args:
      x: This device's shard.
      axis_name: The mesh axes, in the order in which they split the array.
      axis: The dimension that they split.
      node_axis: The one of them that runs across nodes.
      codec: How the shards are quantized. Without one, they are sent in `dtype`.
      gradient_codecs: The `codecs` of `reduce_scatter`, which is this function's transpose.
      dtype: The result's dtype, by default that of `x`.
    """
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise _checks.invalid("dtype", dtype, "a floating-point dtype or None")
    mesh_info, x, axis = _mesh_info(axis_name, node_axis), _floats(x), _dimension(x, axis)
    route = _route(mesh_info, x, axis, dtype or x.dtype, codec, "gradient_codecs", gradient_codecs)
    shard_dtype = x.dtype

    @jax.custom_vjp
    def whole(x: jax.Array) -> jax.Array:
        parts = gather(encode_shard(x[None, None], route), route, Level.SHARD, Level.DEVICE)
        return lax.collapse(jnp.moveaxis(parts, (0, 1), (axis, axis + 1)), axis, axis + 3)

    whole.defvjp(
        lambda x: (whole(x), None),
        lambda _, gradient: (_scatter(gradient, route, axis).astype(shard_dtype),),
    )
    return whole(_varying(x, mesh_info))


def reduce_scatter(
    x: jax.Array,
    axis_name: str | Axes = _AXES,
    *,
    axis: int = 0,
    node_axis: str = "node",
    codecs: GradientCodecsLike = "hadamard",
) -> jax.Array:
    """Reduce-scatters gradients, quantized (qgZ). It has no derivative itself.

    Without codecs, this is `lax.psum_scatter(x, axis_name, scatter_dimension=axis, tiled=True)`.

    Args:
      x: This device's term of the sum.
      axis_name: The mesh axes, in the order in which they split the result.
      axis: The dimension that they split.
      node_axis: The one of them that runs across nodes.
      codecs: How the terms are quantized. A hop without a codec sends them in their own dtype.
    """
    mesh_info, x, axis = _mesh_info(axis_name, node_axis), _floats(x), _dimension(x, axis)
    if x.shape[axis] % mesh_info.size:
        raise ValueError(
            f"x has the shape {x.shape}, so {mesh_info.size} devices cannot share axis={axis} "
            "equally: pad it, or choose another."
        )
    shape = (*x.shape[:axis], x.shape[axis] // mesh_info.size, *x.shape[axis + 1 :])
    like = jax.ShapeDtypeStruct(shape, x.dtype)
    route = _route(mesh_info, like, axis, x.dtype, None, "codecs", codecs)

    @jax.custom_jvp
    def shard(x: jax.Array) -> jax.Array:
        return _scatter(x, route, axis).astype(x.dtype)

    @shard.defjvp
    def refuse(*_: Any) -> Any:
        raise ValueError("reduce_scatter has no derivative: use lax.psum_scatter for activations.")

    return shard(_varying(x, mesh_info))


def reduce_gradients(
    axis_name: str | Axes = _AXES,
    *,
    node_axis: str = "node",
    codecs: GradientCodecsLike = "hadamard",
    min_size: int = 2**14,
) -> optax.GradientTransformation:
    """Averages the devices' gradients, as the first link of an `optax.chain`.

    It replaces `lax.pmean` in data-parallel training.

    Each device sums one piece with qgZ, and shares it as int8, so that all get the same mean.

    Args:
      axis_name: The mesh axes of the `shard_map` that the update runs in.
      node_axis: The one of them that runs across nodes.
      codecs: As for `reduce_scatter`.
      min_size: A leaf with fewer elements is not quantized.
    """
    pair = gradient_codecs("codecs", codecs)
    _checks.number("min_size", min_size, 0, jnp.inf)

    def mean(x: jax.Array) -> jax.Array:
        mesh_info = _mesh_info(axis_name, node_axis)
        axes, layout = mesh_info.mesh.axis_names, Layout(mesh_info, x.shape, ((),) * x.ndim)
        if summed := _invariant_axes(_floats(x), axes):
            raise ValueError(
                f"reduce_gradients got gradients that are the same along {summed}, so autodiff "
                "has summed them already, uncompressed. Differentiate with respect to "
                f"jax.lax.pcast(params, {axes}, to='varying')."
            )
        used = pair if x.size >= min_size else (None, None)
        route = make_route(layout, x.dtype, x.dtype, None, used)
        route = route.with_flags(zero_flags.rows_and_columns(x.shape))
        total = _sum(x, route) if x.size else jnp.zeros(x.shape)
        # After a hop with no peers, `check_vma` does not know yet that all devices agree.
        varying = jax.typeof(total).manual_axis_type.varying
        return (lax.psum(total, [a for a in axes if a in varying]) / mesh_info.size).astype(x.dtype)

    return optax.stateless(lambda updates, _: jax.tree.map(mean, updates))


def _mesh_info(axis_name: str | Axes, node_axis: str) -> MeshInfo:
    """Describes these axes of the enclosing `shard_map` as a mesh of their own."""
    axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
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
    mesh_info: MeshInfo, shard: Any, axis: int, dtype: DTypeLike, codec: Any, name: str, codecs: Any
) -> Route:
    """Makes the route of a leaf that stacks all devices' shards on two leading dimensions.

    `codec` and `codecs` are as the user gave them, and `name` is the argument that had `codecs`.
    """
    sizes = (*mesh_info.mesh.axis_sizes, 1)[:2]
    dims = {a: dim for dim, a in enumerate(mesh_info.mesh.axis_names) if sizes[dim] > 1}
    shape, split = (*sizes, *shard.shape), (dims.get(mesh_info.local), dims.get(mesh_info.node))
    layout = Layout(mesh_info, shape, ((),) * len(shape), *split)
    whole = [n * mesh_info.size if dim == axis else n for dim, n in enumerate(shard.shape)]
    spans = tuple(2 + dim for dim in zero_flags.rows_and_columns(whole))
    codec, pair = weight_codec("codec", codec), gradient_codecs(name, codecs)
    return make_route(layout, shard.dtype, jnp.dtype(dtype), codec, pair).with_flags(spans)


def _scatter(x: jax.Array, route: Route, axis: int) -> jax.Array:
    """Sums `x` over the devices, and returns this one's shard of `axis`."""
    shape = route.layout.shape
    parts = x.reshape(*shape[2 : 2 + axis], *shape[:2], *shape[2 + axis :])
    return _sum(jnp.moveaxis(parts, (axis, axis + 1), (0, 1)), route)[0, 0]


def _sum(x: jax.Array, route: Route) -> jax.Array:
    return reduce(x[None], route, Level.DEVICE, Level.SHARD)[0]


def _floats(x: Any) -> jax.Array:
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"An array of {x.dtype} cannot be quantized: use jax.lax's collectives.")
    return x


def _dimension(x: Any, axis: int) -> int:
    if not _checks.is_integer(axis) or not -jnp.ndim(x) <= axis < jnp.ndim(x):
        raise ValueError(f"axis={axis!r} is not a dimension of an array of shape {jnp.shape(x)}.")
    return int(axis) % jnp.ndim(x)


def _invariant_axes(x: jax.Array, axes: Axes) -> Axes:
    """Returns the axes along which `shard_map`'s `check_vma` knows `x` to be the same."""
    checked = jax.typeof(lax.axis_index(axes)).manual_axis_type.varying
    return tuple(a for a in axes if a in checked - jax.typeof(x).manual_axis_type.varying)


def _varying(x: jax.Array, mesh_info: MeshInfo) -> jax.Array:
    return lax.pcast(x, _invariant_axes(x, mesh_info.mesh.axis_names), to="varying")
