"""One mesh axis that spans the nodes and their devices gets both hops."""

import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import zeropp_jax as zpp
from helpers import (
    assert_close,
    compile_step,
    cross_node_bits,
    jitted,
    mesh_of,
    normal,
    one_device_step,
    own_mesh,
    relative_error,
)
from lib import techniques
from zeropp_jax._sharding import axes

SHAPES = {"table": (40, 128), "stack": (3, 128, 128), "bias": (128,), "odd": (3, 4)}


def loss(params, tokens):
    def layer(x, w):
        return jnp.tanh(x @ w + params["bias"]), None

    x, _ = lax.scan(jax.checkpoint(layer), params["table"][tokens], params["stack"])
    return jnp.mean(jnp.cos(x @ params["table"].T)) * jnp.sum(params["odd"])


def inputs():
    return normal(SHAPES, scale=0.1), np.random.default_rng(0).integers(40, size=(16, 4))


def plan(explicit, make=zpp.Zero, local_size=4, **options):
    mesh = own_mesh(explicit, **options.pop("sizes", {"fsdp": 8}))
    return make(mesh, data_axis="fsdp", local_size=local_size, strict=True, **options)


@pytest.mark.parametrize(
    ("explicit", "options", "microbatches"),
    [
        (True, dict(secondary_partition=True, overlap=True), 2),
        (False, dict(local_size=2), 1),
        pytest.param(True, dict(stage=1), 1, marks=pytest.mark.slow),
        pytest.param(False, dict(local_size=1), 1, marks=pytest.mark.slow),
        pytest.param(True, dict(local_size=None), 1, marks=pytest.mark.slow),
        pytest.param(
            True, dict(local_size=2, sizes=dict(fsdp=4, model=2)), 1, marks=pytest.mark.slow
        ),
        pytest.param(
            False,
            dict(local_size=2, sizes=dict(copy=2, fsdp=4), replica_axis="copy"),
            1,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_training_is_one_devices_and_stays_on_the_users_mesh(explicit, options, microbatches):
    zero, (params, tokens) = plan(explicit, min_shard_size=1024, **options), inputs()

    def train(tx, gradient, params, tokens):
        @jax.jit
        def step(params, state):
            updates, state = tx.update(gradient(params, tokens)[1], state, params)
            return optax.apply_updates(params, updates), state

        return step(*step(params, tx.init(params)))

    tx, gradient = optax.sgd(1.0, 0.9), zero.value_and_grad(loss, microbatches=microbatches)
    with jax.set_mesh(zero.mesh):
        got = train(
            zero.shard_optimizer(tx), gradient, zero.shard_params(params), zero.shard_batch(tokens)
        )
    assert_close(got, train(tx, jax.value_and_grad(loss), params, tokens))
    for x in got[0]["stack"], got[1][0].trace["stack"]:
        assert x.sharding.is_equivalent_to(jax.NamedSharding(zero.mesh, jax.P(None, "fsdp")), 3)
        assert x.sharding.mesh == zero.mesh


def test_quantized_shards_land_where_they_belong():
    zero, (params, tokens) = plan(False, zpp.Zero.plus_plus), inputs()
    _, got = jitted(zero, loss)(zero.shard_params(params), zero.shard_batch(tokens))
    assert (
        1e-3 < relative_error(got["stack"], one_device_step(loss, params, tokens)[1]["stack"]) < 0.2
    )


def test_a_model_that_names_the_explicit_axis_sends_under_13_bits():
    zero = plan(True, zpp.Zero.plus_plus, compute_dtype=jnp.bfloat16)
    with jax.set_mesh(zero.mesh):
        params = zero.init(techniques.PLAIN.init, jax.random.key(0), 256)
        x = zero.shard_batch(normal((8, 8, 256)))
        compiled = compile_step(zero, techniques.annotated, params, x)
        report = zero.report(techniques.annotated, params, x)
    assert cross_node_bits(compiled, params) <= 12.8
    assert (report.nodes, report.local_size, report.leaves[0].spec) == (2, 4, jax.P("fsdp"))


@pytest.mark.filterwarnings("ignore::zeropp_jax.FallbackWarning")
def test_a_shard_map_over_the_axis_is_compressed():
    zero = zpp.Zero.plus_plus(own_mesh(fsdp=8), data_axis="fsdp", local_size=4)
    rows = jax.P("fsdp")
    layer = jax.shard_map(
        jnp.matmul, mesh=zero.mesh, in_specs=(rows, jax.P()), out_specs=rows, check_vma=False
    )
    w, x = normal((256, 256), scale=0.1), normal((16, 256), 1)
    compiled = compile_step(zero, lambda w, x: jnp.sin(layer(x, w)).sum(), w, zero.shard_batch(x))
    _, got = compiled(zero.shard_params(w), zero.shard_batch(x))
    assert relative_error(got, jax.grad(lambda w: jnp.sin(x @ w).sum())(w)) < 0.2
    assert cross_node_bits(compiled, w) < 13.5


@pytest.mark.parametrize("explicit", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_weight_copy_follows_its_masters(explicit):
    zero, (params, tokens) = plan(explicit, secondary_partition=True), inputs()
    moved = jax.tree.map(lambda x, y: x + y, params, normal(SHAPES, 1, 1e-3))
    copy = zero.init_weight_copy(zero.shard_params(params))
    copy = jax.jit(zero.refresh_weight_copy)(copy, zero.shard_params(moved))
    assert (
        relative_error(copy.values["stack"] - params["stack"], moved["stack"] - params["stack"])
        < 0.2
    )
    got = jitted(zero, loss)(zero.shard_params(moved), zero.shard_batch(tokens), weight_copy=copy)
    assert_close(got, one_device_step(loss, jax.device_get(copy.values), tokens))


@pytest.mark.quick
def test_nodes_are_found_from_the_devices():
    def size(*processes):
        devices = [types.SimpleNamespace(platform="cpu", process_index=x) for x in processes]
        mesh = types.SimpleNamespace(
            devices=np.array(devices), axis_sizes=[len(devices)], axis_names=["fsdp"]
        )
        return axes._local_size(mesh, 0)

    assert (size(0, 0, 0, 1, 1, 1), size(2, 0, 1), size(0, 0)) == (3, 1, 2)
    for processes in (0, 1, 0, 1), (0, 0, 0, 1), (0, 1, 1, 1):
        with pytest.raises(ValueError, match="same number, side by side"):
            size(*processes)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(data_axis="data"), "must name an axis of the mesh"),
        (dict(data_axis="fsdp", local_size=3), r"use one of \[1, 2, 4, 8\]"),
        (dict(data_axis="fsdp", node_axis="fsdp"), "takes the place of node_axis"),
        (dict(data_axis="fsdp", replica_axis="fsdp"), "must name another axis"),
        (dict(node_axis="fsdp", local_axis=None, local_size=4), "needs data_axis"),
        ({}, "or data_axis if one axis"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        zpp.Zero(own_mesh(fsdp=8), **options)


@pytest.mark.parametrize(("mesh", "warns"), [("1x5", True), ("1x2", False), ("3x2", False)])
def test_a_mesh_that_leaves_most_of_the_state_unsharded_gets_a_warning(mesh, warns):
    zero = zpp.Zero(mesh_of(mesh), strict=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        zero.init(lambda: {"w": jnp.ones((256, 256)), "scale": jnp.ones(5)})
    said = [str(x.message) for x in caught if x.filename == __file__]
    assert len(said) == warns
    assert all("holds 100%" in x and "such as w, of shape (256, 256)" in x for x in said)
