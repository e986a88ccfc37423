import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh

import zeropp_jax as zpp
from lib import hlo

MESHES = ["2x4", "3x2", "1x8", "8x1", "1x1"]
EXACT_PLANS = {
    "stage0": dict(stage=0),
    "stage1": dict(stage=1),
    "stage2": dict(stage=2),
    "stage3": dict(stage=3),
    "hpZ": dict(stage=3, secondary_partition=True),
}


def mesh_of(name="2x4"):
    nodes, local_size = map(int, name.split("x"))
    return zpp.make_mesh(local_size, jax.devices()[: nodes * local_size])


def own_mesh(explicit=False, **sizes):
    """`explicit` says whether all axes are Explicit, or lists those that are."""
    chosen = sizes if explicit is True else explicit or ()
    kinds = tuple(AxisType.Explicit if name in chosen else AxisType.Auto for name in sizes)
    devices = jax.devices()[: math.prod(sizes.values())]
    return Mesh(np.reshape(devices, list(sizes.values())), tuple(sizes), axis_types=kinds)


def normal(shapes, seed=0, scale=0.3):
    """A tree of float32 arrays for a tree of shapes."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: np.asarray(scale * rng.standard_normal(shape, np.float32), np.float32),
        shapes,
        is_leaf=lambda x: isinstance(x, tuple),
    )


def jitted(zero, loss_fn, **options):
    return jax.jit(zero.value_and_grad(loss_fn, **options), compiler_options=zero.compiler_options)


def compile_step(zero, loss_fn, params, batch, *rest, **options):
    step = jitted(zero, loss_fn, **options)
    return step.lower(zero.abstract(params), batch, *rest).compile()


def compile_refreshing_step(zero, loss_fn, params, batch, bits, **options):
    """A step of plain SGD that reads a weight copy, and refreshes it."""

    def step(params, copy, batch):
        loss, grads = zero.value_and_grad(loss_fn, **options)(params, batch, weight_copy=copy)
        params = jax.tree.map(jnp.subtract, params, grads)
        return params, zero.refresh_weight_copy(copy, params, bits=bits), loss

    params = zero.abstract(params)
    copy = jax.eval_shape(zero.init_weight_copy, params)
    return (
        jax.jit(step, compiler_options=zero.compiler_options).lower(params, copy, batch).compile()
    )


def sharded_step(zero, loss_fn, params, batch, *rest, **options):
    step = jitted(zero, loss_fn, **options)
    return jax.device_get(step(zero.shard_params(params), zero.shard_batch(batch), *rest))


def one_device_step(loss_fn, *args, **options):
    return jax.device_get(jax.jit(jax.value_and_grad(loss_fn, **options))(*args))


def relative_error(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-30)


def assert_close(got, want, tolerance=1e-5):
    """The same tree, shapes and dtypes, and each leaf within a relative L2 error."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        assert (np.shape(a), jnp.result_type(a)) == (np.shape(b), jnp.result_type(b)), path
        assert relative_error(a, b) <= tolerance, path


def traffic(zero, loss_fn, params, batch, *rest, **options):
    """The compiled step's collectives."""
    compiled = compile_step(zero, loss_fn, params, batch, *rest, **options)
    return hlo.collectives(compiled, zero.mesh.shape["local"])


def cross_node_bits(compiled, params, local_size=4):
    """What enters one of two nodes, with XLA's own collectives counted as rings."""
    size = sum(x.size for x in jax.tree.leaves(params))
    return hlo.bits_per_parameter(hlo.collectives(compiled, local_size, rings=True), size, 2)


def mlp_loss(params, x):
    """Every weight is needed in both passes, since the first scales a differentiable input."""
    x = x * params["gain"]
    for w in params["layers"]:
        x = jnp.tanh(x.astype(w.dtype) @ w)
    return jnp.mean(jnp.square(x.astype(jnp.float32) - 0.5))


# What the scalar of `mlp()` adds to the cross-node bits a parameter on 2 x 4 devices. Each of a
# node's devices receives the smallest payload, 16 bytes, in an all-to-all and in an all-gather.
GAIN_BITS = 4 * 2 * 16 * 8 / 256**2
# What qgZ's flags add for one of its matrices: 32 rows and 256 columns a shard, in 48 bytes.
FLAG_BITS = 48 * 8 / (32 * 256)


def mlp(layers=2, width=256, rows=24):
    params = normal({"layers": [(width, width)] * layers}, scale=width**-0.5)
    return params | {"gain": np.ones((), np.float32)}, normal((rows, width), seed=1, scale=1)


def deep(scan, wrapper=lambda f: f, width=512):
    """A loss, the parameters for a number of layers, and a batch."""
    layer = wrapper(lambda x, w: jnp.tanh(x @ w))

    def loss(ws, x):
        x = x.astype(jax.tree.leaves(ws)[0].dtype)
        if scan:
            return jax.lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0].sum()
        for w in ws:
            x = layer(x, w)
        return x.sum()

    def make_params(layers):
        if scan:
            return jax.ShapeDtypeStruct((layers, width, width), jnp.float32)
        return [jax.ShapeDtypeStruct((width, width), jnp.float32)] * layers

    return loss, make_params, normal((8, width))


def numpy_round_trip(x, bits, block_size):
    flat = np.asarray(x, np.float64).ravel()
    blocks = np.pad(flat, (0, -flat.size % block_size)).reshape(-1, block_size)
    scales = np.abs(blocks).max(1, keepdims=True) / (2 ** (bits - 1) - 1)
    decoded = np.round(blocks / np.where(scales, scales, 1)) * scales
    return [np.broadcast_to(y, blocks.shape).ravel()[: flat.size] for y in (decoded, scales)]
