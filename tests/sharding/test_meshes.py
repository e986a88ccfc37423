"""A user's own mesh: Explicit axes, a tensor-parallel axis, and replicas."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P

import zeropp_jax as zpp
from gpt import GPT
from helpers import (
    assert_close,
    compile_step,
    jitted,
    mesh_of,
    mlp,
    mlp_loss,
    normal,
    one_device_step,
    own_mesh,
    relative_error,
    sharded_step,
)
from lib import hlo

ROWS = "node", "local"
SHAPES = {"first": (256, 256), "gain": (256,), "up": (2, 256, 512), "down": (2, 512, 256)}
SPECS = {"first": P(), "gain": P(), "up": P(None, None, "model"), "down": P(None, "model")}
X = normal((16, 256), seed=1, scale=1)


def megatron(params, x, out_sharding=None):
    def block(x, p):
        hidden = jnp.tanh(x @ p[0])
        return x + jnp.einsum("bh,hd->bd", hidden, p[1], out_sharding=out_sharding), None

    x = (x * params["gain"]).astype(params["first"].dtype) @ params["first"]
    return jnp.mean(jax.lax.scan(block, x, (params["up"], params["down"]))[0] ** 2)


def split(mesh):
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), SPECS)
    return jax.device_put(normal(SHAPES, scale=0.06), shardings)


def tensor_parallel(explicit=False):
    return own_mesh(explicit, node=2, local=2, model=2)


@pytest.mark.parametrize(
    ("explicit", "annotated", "stage"),
    [
        (False, False, 3),
        (False, False, 1),
        (True, False, 3),
        (True, True, 3),
        (["model"], False, 2),
    ],
)
def test_a_tensor_parallel_axis_is_exact_and_keeps_the_users_sharding(explicit, annotated, stage):
    def loss(params, x):
        return megatron(params, x, P(ROWS) if annotated else None)

    zero = zpp.Zero(tensor_parallel(explicit), stage=stage, strict=True)
    params, tx = zero.shard_params(split(zero.mesh)), zero.shard_optimizer(optax.adam(0.1))
    got = jitted(zero, loss)(params, zero.shard_batch(X))
    assert_close(got, one_device_step(megatron, jax.device_get(params), X))
    updates, state = jax.jit(tx.update)(got[1], tx.init(params))
    for tree in (params, got[1], updates, state[0].mu):
        for name, dim in ("up", 2), ("down", 1):
            assert "model" in np.ravel(tree[name].sharding.spec[dim])[:1]
            assert tree[name].addressable_shards[0].data.size == tree[name].size // 8
        assert "model" not in str(tree["first"].sharding.spec)


@pytest.mark.parametrize("explicit", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("make", [zpp.Zero, zpp.Zero.plus_plus])
def test_a_tensor_parallel_axis_adds_no_cross_node_bytes(make, explicit):
    def cross_node(zero, params):
        params = zero.shard_params(params)
        compiled = compile_step(zero, megatron, params, zero.shard_batch(X))
        sent = sum(c.cross_node for c in hlo.collectives(compiled, 4))
        assert zero.report(megatron, params, X).cross_node_bytes == pytest.approx(sent, rel=1e-3)
        return sent, compiled.as_text()

    mesh, options = tensor_parallel(explicit), dict(compute_dtype=jnp.bfloat16, strict=True)
    sent, text = cross_node(make(mesh, **options), split(mesh))
    assert sent <= cross_node(make(mesh_of(), **options), normal(SHAPES))[0]
    assert "[256,512]" not in text  # No device ever has a whole layer.


@pytest.mark.parametrize("way", ["metadata", "logical", "constraint", "mixed", "explicit"])
def test_init_finds_the_users_sharding(way):
    def annotate(*names):
        usual = nn.initializers.lecun_normal()
        if way == "metadata" or (way == "mixed" and names[0]):
            return nn.with_partitioning(usual, names)
        if way == "logical":
            return nn.with_logical_partitioning(usual, [name and "mlp" for name in names])
        pin = jax.sharding.reshard if way == "explicit" else jax.lax.with_sharding_constraint
        return lambda *args: pin(usual(*args), P(*names))

    zero = zpp.Zero(tensor_parallel(way == "explicit"), min_shard_size=0)
    dot = functools.partial(jax.lax.dot_general, out_sharding=P() if way == "explicit" else None)
    up = nn.Dense(64, kernel_init=annotate(None, "model"))
    model = nn.Sequential([up, nn.Dense(256, kernel_init=annotate("model", None), dot_general=dot)])
    with jax.set_mesh(zero.mesh), nn.logical_axis_rules([("mlp", "model")]):
        params = zero.init(model.init, jax.random.key(0), X)["params"]
    state = jax.jit(zero.shard_optimizer(optax.adam(0.1)).init)(params)
    for tree in nn.unbox((params, state[0].nu)):
        assert tree["layers_0"]["kernel"].sharding.spec == P(("local", "node"), "model")
        assert tree["layers_1"]["kernel"].sharding.spec == P("model", ("local", "node"))


@pytest.mark.parametrize("explicit", [False, True])
def test_an_annotated_nnx_module_and_its_optimizer(explicit):
    def make(*names):
        init = nnx.initializers.lecun_normal()
        init = nnx.with_partitioning(init, names) if names else init
        return nnx.Linear(256, 64, kernel_init=init, rngs=nnx.Rngs(0))

    def loss(model, x):
        return jnp.mean(model(x) ** 2)

    @nnx.jit(static_argnums=0)
    def step(gradient, model, optimizer):
        optimizer.update(model, gradient(model, X)[1])

    zero, tx = zpp.Zero(tensor_parallel(explicit), strict=True), optax.sgd(0.1, momentum=0.9)
    model, plain = zero.init(make, None, "model"), make()
    optimizer = nnx.Optimizer(model, zero.shard_optimizer(tx), wrt=nnx.Param)
    for _ in range(2):
        for x in model.kernel, optimizer.opt_state[0].trace["kernel"]:
            assert x.get_value().sharding.spec == P(("local", "node"), "model")
        step(zero.value_and_grad(loss), model, optimizer)
    plain_optimizer = nnx.Optimizer(plain, tx, wrt=nnx.Param)
    for _ in range(2):
        step(nnx.value_and_grad(loss), plain, plain_optimizer)
    assert_close(model.kernel.get_value(), plain.kernel[...])


def test_a_split_that_the_plan_cannot_know_or_make_is_refused():
    zero = zpp.Zero(tensor_parallel())
    with pytest.raises(ValueError, match=r"cannot tell how down is split along \('model',\)"):
        jitted(zero, megatron)(split(zero.mesh), X)
    with pytest.raises(ValueError, match=r"w is to be split as .* shape \(3, 8\)"):
        zero.shard_params({"w": nn.Partitioned(np.ones((3, 8)), ("model", None))})


@pytest.mark.parametrize("in_context", [pytest.param(False, marks=pytest.mark.slow), True])
def test_single_device_code_runs_on_jaxs_default_mesh(in_context):
    mesh = jax.make_mesh((2, 4), ROWS, (jax.sharding.AxisType.Explicit,) * 2)
    zero = zpp.Zero(mesh, secondary_partition=True, min_shard_size=512, strict=True)
    model, key = GPT(vocabulary=50, context=16, width=32, remat=True), jax.random.key(0)
    tokens = np.random.default_rng(0).integers(50, size=(24, 9))
    with jax.set_mesh(mesh if in_context else None):
        params, batch = zero.init(model.init, key, tokens), zero.shard_batch(tokens)
        got = jitted(zero, model.loss)(params, batch)
        logits = jax.eval_shape(zero.wrap(model.apply), params, batch)
    assert_close(got, one_device_step(model.loss, jax.device_get(params), tokens))
    assert jax.tree.map(jax.typeof, got[1]) == jax.tree.map(jax.typeof, params)
    assert logits.sharding.spec[0] == ROWS


def test_on_explicit_axes_new_state_keeps_its_type_and_a_bug_its_message():
    def f(p, tokens, mean):
        return 0.9 * p["table"], mean + p["table"][tokens].mean(0)

    zero, tokens = zpp.Zero(own_mesh(True, node=2, local=4)), np.arange(24)
    params, mean = zero.shard_params(normal({"table": (32, 16)})), zero.shard_params(X[0, :16])
    table, new = jax.jit(zero.wrap(f))(params, zero.shard_batch(tokens), mean)
    assert (table.sharding, new.sharding.spec[0]) == (params["table"].sharding, ("local", "node"))
    with pytest.raises(TypeError, match="incompatible shapes"):
        zero.wrap(f)(params, zero.shard_batch(tokens), np.ones(3))


@pytest.mark.parametrize("devices", [8, 1])
def test_code_that_names_explicit_axes_keeps_its_types_with_or_without_jit(devices):
    def f(params, tokens, typed=True):
        x = params["table"].at[tokens].get(out_sharding=P(ROWS) if typed else None)
        w = jax.sharding.reshard(params["w"], P()) if typed else params["w"]
        y = jax.checkpoint(lambda x: jax.nn.relu(x @ w))(x)
        if typed:
            y = jax.shard_map(jnp.sin, out_specs=P(ROWS))(y)
        return jnp.mean(y if typed else jnp.sin(y)), y

    mesh = own_mesh(True, node=min(devices, 2), local=max(devices // 2, 1))
    zero, tokens = zpp.Zero(mesh, min_shard_size=0, strict=True), np.arange(24) % 20
    params = normal({"table": (20, 16), "w": (16, 32)})
    (want, _), want_grads = jax.value_and_grad(f, has_aux=True)(params, tokens, False)
    gradient = zero.value_and_grad(f, has_aux=True)
    with jax.set_mesh(mesh):
        for step in gradient, jax.jit(gradient):
            (got, y), grads = step(zero.shard_params(params), zero.shard_batch(tokens))
            assert_close(*jax.device_get(((got, grads), (want, want_grads))))
            assert jax.typeof(y).sharding.spec[0] == ROWS or devices == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "axes", "shards", "local_size"),
    [
        (dict(node=2, local=4), dict(replica_axis="node"), 4, 4),
        (dict(pod=2, node=2, local=2), dict(replica_axis="pod"), 4, 2),
        (dict(pod=2, fsdp=4), dict(replica_axis="pod", node_axis=None, local_axis="fsdp"), 4, 4),
        (dict(data=4), dict(node_axis="data", local_axis=None), 4, 1),
    ],
    ids=str,
)
def test_replicas_hold_the_same_state_for_the_same_traffic(sizes, axes, shards, local_size):
    mesh, (params, x) = own_mesh(**sizes), mlp()
    want = one_device_step(mlp_loss, params, x)
    assert_close(sharded_step(zpp.Zero(mesh, **axes), mlp_loss, params, x), want)

    zero = zpp.Zero.plus_plus(mesh, **axes)
    arguments = zero.shard_params(params), zero.shard_batch(x)
    compiled = compile_step(zero, mlp_loss, *arguments)
    gradient = compiled(*arguments)[1]["layers"][0]
    assert relative_error(gradient, want[1]["layers"][0]) < 0.2
    assert len({str(shard.index) for shard in gradient.addressable_shards}) == shards
    assert len({np.asarray(s.data).tobytes() for s in gradient.addressable_shards}) == shards
    found, report = hlo.collectives(compiled, local_size), zero.report(mlp_loss, params, x)
    bits = hlo.bits_per_parameter(found, report.parameters, mesh.size // local_size)
    flag_bytes = 16 * math.ceil((256 // shards + 256) / 128)  # A shard's, with each piece of it.
    assert bits == pytest.approx(12.375 + 8 * flag_bytes * mesh.size / 256**2, abs=0.02)
    assert report.cross_node_bits_per_parameter == pytest.approx(bits, abs=0.02)
