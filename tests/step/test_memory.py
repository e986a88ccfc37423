"""Memory, read from arrays and from the compiled program."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import zeropp_jax as zpp
from gpt import GPT
from helpers import assert_close, compile_step, deep, mesh_of, normal
from lib import hlo

TOKENS = np.zeros((8, 3), np.int32)


def share(x):
    """The largest part of an array that one device holds."""
    return max(shard.data.size for shard in x.addressable_shards) / x.size


@pytest.mark.parametrize(
    ("mesh", "stage"),
    [
        ("2x4", 1),
        ("3x2", 3),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in [("8x1", 2), ("1x8", 3)]),
    ],
)
def test_parameters_and_optimizer_state_are_born_sharded(mesh, stage):
    zero, model = zpp.Zero(mesh_of(mesh), stage=stage), GPT(width=48, layers=1)
    params = zero.init(model.init, jax.random.key(0), TOKENS)
    assert_close(params, jax.jit(model.init)(jax.random.key(0), TOKENS), tolerance=1e-6)
    state = zero.shard_optimizer(optax.adamw(1e-3)).init(params)
    assert {share(x) for x in jax.tree.leaves((params, state)) if x.ndim} == {1 / zero.mesh.size}


@pytest.mark.parametrize("scan", [True, False])
def test_init_never_holds_the_whole_model_on_a_device(scan):
    zero, model = zpp.Zero(mesh_of()), GPT(width=512, layers=4, scan=scan)
    init = jax.jit(lambda key: zero.init(model.init, key, TOKENS))
    whole = sum(x.size * 4 for x in jax.tree.leaves(jax.eval_shape(init, jax.random.key(0))))
    memory = init.lower(jax.random.key(0)).compile().memory_analysis()
    assert memory.output_size_in_bytes == pytest.approx(whole / 8, rel=0.01)
    assert memory.output_size_in_bytes + memory.temp_size_in_bytes < 0.6 * whole


@pytest.mark.quick
@pytest.mark.parametrize(
    ("mesh", "shape", "spec"),
    [
        ("2x4", (), jax.P()),
        ("2x4", (7, 13), jax.P()),
        ("2x4", (512, 2048), jax.P(("local", "node"))),
        ("2x4", (50257, 768), jax.P(None, ("local", "node"))),
        ("2x4", (16, 256, 1024), jax.P(None, ("local", "node"))),  # Not the layers,
        ("2x4", (16, 7, 13), jax.P(("local", "node"))),  # unless nothing else divides.
        ("2x4", (301, 4, 6), jax.P(None, "local", "node")),
        ("3x2", (4096, 4096), jax.P("local")),
        ("3x2", (24, 4096, 4096), jax.P("node", "local")),
        ("3x2", (9, 7), jax.P("node")),
    ],
)
def test_placement(mesh, shape, spec):
    leaf = zpp.Zero(mesh_of(mesh)).abstract(jax.ShapeDtypeStruct(shape, jnp.float32))
    assert leaf.sharding.spec == spec


@pytest.mark.quick
@pytest.mark.parametrize("mesh", ["2x4", "3x2", "8x1"])
def test_any_shape_with_a_divisible_dimension_is_fully_sharded(mesh):
    zero, rng = zpp.Zero(mesh_of(mesh)), np.random.default_rng(0)
    for _ in range(300):
        shape = rng.choice([1, 2, 3, 4, 7, 12, 256, 300], size=rng.integers(1, 5))
        shape[rng.integers(len(shape))] *= zero.mesh.size
        leaf = zero.abstract(jax.ShapeDtypeStruct(shape.tolist(), jnp.float32))
        assert np.prod(leaf.sharding.shard_shape(leaf.shape)) * zero.mesh.size == leaf.size, shape


def test_a_rule_moves_the_split_for_parameters_state_and_restore_targets():
    zero = zpp.Zero(mesh_of(), rules=[zpp.Rule("block_*/kernel", dim=-1)])
    params = zero.shard_params(normal({"block_0": {"kernel": (256, 128)}, "head": (256, 128)}))
    assert params["block_0"]["kernel"].sharding.spec == jax.P(None, ("local", "node"))
    assert params["head"].sharding.spec == jax.P(("local", "node"))
    tx = zero.shard_optimizer(optax.chain(optax.scale_by_factored_rms(), optax.adam(1e-3)))
    tree = {"params": params, "opt_state": tx.init(params)}
    assert tree["opt_state"][1][0].mu["block_0"]["kernel"].sharding.spec[0] is None
    for x, target in zip(*map(jax.tree.leaves, (tree, zero.abstract(tree))), strict=True):
        assert (x.shape, x.dtype, x.sharding) == (target.shape, target.dtype, target.sharding)


def growth_per_layer(zero, loss, make_params, batch, layers=(2, 6)):
    """Added temporary bytes for each added layer, over the bytes of that layer's masters."""
    few, many = map(make_params, layers)
    temporary = [hlo.temporary_bytes(compile_step(zero, loss, p, batch)) for p in (few, many)]
    size = [sum(4 * x.size for x in jax.tree.leaves(p)) for p in (few, many)]
    return (temporary[1] - temporary[0]) / (size[1] - size[0])


@pytest.mark.parametrize("scan", [True, False])
@pytest.mark.parametrize("make", [zpp.Zero, zpp.Zero.plus_plus])
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_stage_3_grows_by_under_0_3_of_a_layer(make, scan, dtype):
    assert growth_per_layer(make(mesh_of(), compute_dtype=dtype), *deep(scan)) < 0.3


@pytest.mark.parametrize("policy", [None, "dots_saveable", "everything_saveable"])
@pytest.mark.parametrize("where", ["scanned layer", "looped layer", "whole scan"])
def test_no_remat_policy_keeps_gathered_weights(policy, where):
    policy = policy and getattr(jax.checkpoint_policies, policy)
    remat = functools.partial(jax.checkpoint, policy=policy)
    if where == "whole scan":
        loss, *rest = deep(True)
        model = remat(loss), *rest
    else:
        model = deep(where == "scanned layer", remat)
    assert growth_per_layer(zpp.Zero(mesh_of()), *model) < 0.3


@pytest.mark.parametrize("wrapper", [lambda f: f, jax.checkpoint], ids=["plain", "remat"])
def test_a_scan_with_overlap_grows_by_under_0_3_of_a_layer(wrapper):
    zero = zpp.Zero(mesh_of(), overlap=True)
    assert growth_per_layer(zero, *deep(True, wrapper), layers=(6, 18)) < 0.3


def test_overlap_copies_no_frozen_stack_and_holds_no_loop_inside_one_remat():
    def with_adapters(p, x):
        return jax.lax.scan(lambda x, p: (jnp.tanh(x @ p[0] + x @ p[1] @ p[1].T), None), x, p)[
            0
        ].sum()

    looped, make_params, x = deep(False, jax.checkpoint, width=128)
    adapted = [jax.ShapeDtypeStruct((16, 128, n), jnp.float32) for n in (128, 8)]
    for stage, loss, params, options in [
        (2, with_adapters, adapted, dict(trainable=[False, True], microbatches=2)),
        (3, jax.checkpoint(looped), make_params(17), {}),
    ]:
        plans = (
            zpp.Zero(mesh_of("2x2"), stage=stage, min_shard_size=0, overlap=x)
            for x in (True, False)
        )
        on, off = (hlo.temporary_bytes(compile_step(z, loss, params, x, **options)) for z in plans)
        assert on < 1.2 * off


def test_stage_2_holds_the_weights_and_stage_1_their_gradients_too():
    plans = (zpp.Zero(mesh_of(), stage=n, compute_dtype=jnp.bfloat16) for n in (1, 2))
    stage_1, stage_2 = (growth_per_layer(zero, *deep(True)) for zero in plans)
    assert stage_1 > stage_2 + 0.3 > 0.8
