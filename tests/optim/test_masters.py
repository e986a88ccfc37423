"""Parameters of 16 bits train as plain Optax trains their float32 values."""

import functools
import shutil
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import zeropp_jax as zpp
from helpers import assert_close, mesh_of, normal, own_mesh

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
ADAM = optax.adamw(2e-5, weight_decay=0.1)
DTYPES = {"brain": jnp.bfloat16, "half": jnp.float16, "single": jnp.float32}
STEPS = 30


def mixed(seed, scale=0.06):
    values = normal(dict.fromkeys(DTYPES, (128, 64)), seed, scale)
    return {name: jnp.asarray(x, DTYPES[name]) for name, x in values.items()}


def wide(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float32), tree)


def optimize(tx, params, state=None, *, blind=False, cast=lambda x: x):
    """`blind` gives `update` no parameters. A float16 gradient of 1e-4 has no square in float16."""

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, grads):
        updates, state = tx.update(grads, state, None if blind else params)
        return optax.apply_updates(params, updates), state

    params, grads = jax.tree.map(jnp.copy, params), cast(mixed(1, 1e-4))
    state = tx.init(params) if state is None else state
    for _ in range(STEPS):
        params, state = jax.block_until_ready(step(params, state, grads))
    return params, state


def assert_follows(got, start, tx, **options):
    """Each leaf is where `tx` takes it in float32, to its own precision."""
    want = optimize(tx, wide(start), cast=wide, **options)[0]
    for name, dtype in DTYPES.items():
        assert got[name].dtype == dtype
        half_a_unit = float(jnp.finfo(dtype).eps) / 2
        np.testing.assert_allclose(wide(got[name]), want[name], rtol=half_a_unit, atol=5e-7)


CLIP = optax.clip(2e-4)
USES = {
    "alone": lambda shard: shard(ADAM),
    "offloaded": lambda shard: shard(ADAM, offload=True),
    "last link": lambda shard: optax.chain(optax.identity(), shard(optax.chain(CLIP, ADAM))),
    "replicated": lambda shard: shard(ADAM, replicate_updates=True),
    "scale inside": lambda shard: shard(zpp.dynamic_loss_scale(ADAM)),
    "scale outside": lambda shard: zpp.dynamic_loss_scale(shard(ADAM)),
    "scale round offload": lambda shard: zpp.dynamic_loss_scale(shard(ADAM, offload=True)),
    "MultiSteps inside": lambda shard: shard(optax.MultiSteps(ADAM, 2)),
    "MultiSteps outside": lambda shard: optax.MultiSteps(shard(ADAM), 2),
    "apply_if_finite": lambda shard: optax.apply_if_finite(shard(ADAM), 3),
    "twice": lambda shard: shard(optax.chain(shard(optax.scale_by_adam()), optax.scale(-2e-5))),
}


@pytest.mark.parametrize("name", [x if i < 3 else slow(x) for i, x in enumerate(USES)])
def test_a_mixed_tree_follows_float32(name):
    zero = zpp.Zero(mesh_of("2x2"), strict=True)
    params, state = optimize(USES[name](zero.shard_optimizer), zero.shard_params(mixed(0)))
    assert_follows(params, mixed(0), USES[name](lambda tx, **_: tx))
    for x in jax.tree.leaves(optax.tree.get(state, "masters")):
        assert (x.dtype, x.addressable_shards[0].data.size) == (jnp.float32, x.size // 4)
        assert x.sharding.memory_kind == ("pinned_host" if "offload" in name else "device")


@pytest.mark.parametrize("explicit", [False, slow(True)])
def test_an_update_without_parameters(explicit):
    zero, tx = zpp.Zero(own_mesh(explicit, node=2, local=2)), optax.adam(2e-5)
    params, _ = optimize(zero.shard_optimizer(tx), zero.shard_params(mixed(0)), blind=True)
    assert_follows(params, mixed(0), tx)


@pytest.mark.parametrize("abstract", [False, slow(True)])
def test_masters_follow_weights_that_are_loaded_after_init(abstract):
    zero = zpp.Zero(mesh_of("1x1"))
    tx, other = zero.shard_optimizer(ADAM), mixed(2, 10.0)
    state = tx.init(zero.abstract(other) if abstract else other)
    assert_follows(optimize(tx, mixed(0), state)[0], mixed(0), ADAM)


def test_a_pruned_weight_keeps_nothing_of_its_master_and_the_others_keep_all():
    tx = zpp.Zero(mesh_of("1x1")).shard_optimizer(optax.sgd(1.0))
    params, update = jnp.ones(2, jnp.bfloat16), jax.jit(tx.update)
    updates, state = update(params / 1024, tx.init(params), params)
    params = optax.apply_updates(params, updates).at[0].set(0)
    updates, state = update(0 * params, state, params)
    assert updates.tolist() == [0, 0]
    assert state.masters["bfloat16"].tolist() == [0, 1 - 2**-10]


def test_frozen_leaves_get_no_master_and_the_state_keeps_its_fields():
    zero, params = zpp.Zero(mesh_of("1x1")), mixed(0)
    trainable = {"brain": False, "half": False, "single": True}
    state = jax.eval_shape(zero.shard_optimizer(ADAM, trainable=trainable).init, params)
    want = ADAM.init({"brain": None, "half": None, "single": params["single"]})
    assert jax.tree.structure(state) == jax.tree.structure(want)
    state = zero.shard_optimizer(zpp.dynamic_loss_scale(ADAM)).init(params)
    assert (state.loss_scale, state.skipped_steps, zpp.loss_scale(state)) == (2**16, 0, 2**16)


@pytest.mark.parametrize(
    "outer",
    [
        lambda link: optax.chain(link, optax.scale(-1e-3)),
        lambda link: optax.chain(optax.chain(CLIP, zpp.dynamic_loss_scale(link)), CLIP),
        lambda link: optax.named_chain(("link", link), ("clip", CLIP)),
        lambda link: optax.contrib.schedule_free(link, 0.1),
    ],
)
def test_a_link_whose_update_is_not_final_is_refused(outer):
    tx = outer(zpp.Zero(mesh_of("1x1")).shard_optimizer(optax.scale_by_adam()))
    params = jnp.ones(2, jnp.bfloat16)
    with pytest.raises(ValueError, match="Put shard_optimizer round the whole chain"):
        jax.eval_shape(lambda: tx.update(params, tx.init(params), params))


def test_state_that_was_made_before_a_cast_is_refused():
    tx, params = zpp.Zero(mesh_of("1x1")).shard_optimizer(ADAM), mixed(0)
    with pytest.raises(ValueError, match="not made for brain in its present dtype"):
        jax.eval_shape(tx.update, params, jax.eval_shape(tx.init, wide(params)), params)


W, X = normal((64, 64), scale=0.1), normal((8, 64), 1, scale=1)


def loss_fn(w, x):
    """Most elements of its gradient are too small for float16."""
    y = (x.astype(w.dtype) @ w).astype(jnp.float32)
    return 1e-6 * jnp.mean(jnp.square(y - jnp.sin(x)))


TINY_EPS = optax.adam(2e-5, eps=1e-14)


def assert_falls_as_in_float32(w, dtype):
    first = want = wide(W.astype(dtype))
    state = TINY_EPS.init(want)
    for _ in range(STEPS):
        want, state = plain_step(want, state)
    assert w.dtype == dtype
    got, want = (loss_fn(first, X) - loss_fn(wide(x), X) for x in (w, want))
    assert got / want == pytest.approx(1, rel=0.05)


@jax.jit
def plain_step(w, state):
    updates, state = TINY_EPS.update(jax.grad(loss_fn)(w, X), state)
    return w + updates, state


@pytest.mark.parametrize(
    ("dtype", "precision", "microbatches"),
    [
        (jnp.float16, "fp16", 1),
        slow(jnp.float16, "fp16", 2),
        slow(jnp.float16, "bf16", 1),
        slow(jnp.bfloat16, "bf16", 2),
    ],
)
def test_the_loss_falls_under_a_config_with_a_train_state(dtype, precision, microbatches):
    content = {"zero_optimization": {"stage": 3, "param_persistence_threshold": 0}}
    content["bf16"] = {"enabled": precision == "bf16"}
    content["fp16"] = {"enabled": precision == "fp16", "initial_scale_power": 30}
    config = zpp.load_deepspeed_config(content, mesh_of("2x2"), optimizer=TINY_EPS)
    f = config.zero.value_and_grad(lambda p, x: loss_fn(p["w"], x), microbatches=microbatches)

    @jax.jit
    def step(state, x):
        grads = f(state.params, x, loss_scale=config.loss_scale(state.opt_state))[1]
        return state.apply_gradients(grads=grads)

    params, x = config.zero.shard_params({"w": W.astype(dtype)}), config.zero.shard_batch(X)
    state = TrainState.create(apply_fn=None, params=params, tx=config.optimizer)
    for _ in range(STEPS):
        state = jax.block_until_ready(step(state, x))
    assert_falls_as_in_float32(state.params["w"], dtype)


class Layer(nnx.Module):
    def __init__(self):
        self.w, self.unused = nnx.Param(jnp.asarray(W, jnp.bfloat16)), nnx.Param(jnp.ones(4))


def test_an_nnx_optimizer():
    zero = zpp.Zero(mesh_of("2x2"))
    model = zero.shard_params(Layer())
    optimizer = nnx.Optimizer(model, zero.shard_optimizer(TINY_EPS), wrt=nnx.Param)
    f = zero.value_and_grad(lambda model, x: loss_fn(model.w[...], x))
    step = nnx.jit(lambda model, optimizer, x: optimizer.update(model, f(model, x)[1]))
    for _ in range(STEPS):
        step(model, optimizer, X)
        jax.block_until_ready(model.w[...])
    assert_falls_as_in_float32(model.w[...], jnp.bfloat16)

    def restore(older):
        assert "masters" not in str(jax.tree.structure(older))
        return jax.tree.map(jnp.zeros_like, older)

    nnx.update(optimizer, zpp.upgrade_opt_state(nnx.state(optimizer), restore))
    assert not optimizer.opt_state.tx_state[0].mu["w"][...].any()
    assert optimizer.opt_state.masters["bfloat16"]["w"][...].all()


@pytest.mark.slow
def test_equinox_which_adds_updates_without_a_cast():
    class Model(eqx.Module):
        w: jax.Array
        loss: object

    zero = zpp.Zero(mesh_of("2x2"))
    model = zero.shard_params(Model(jnp.asarray(W, jnp.bfloat16), loss_fn))
    tx = zero.shard_optimizer(TINY_EPS)

    @eqx.filter_jit
    def step(model, state, x):
        grads = zero.value_and_grad(lambda model, x: model.loss(model.w, x))(model, x)[1]
        updates, state = tx.update(grads, state, model)
        return eqx.apply_updates(model, updates), state

    state = tx.init(model)
    for _ in range(STEPS):
        model, state = jax.block_until_ready(step(model, state, X))
    assert_falls_as_in_float32(model.w, jnp.bfloat16)


def test_a_checkpoint_without_masters_opens_and_trains_on(tmp_path):
    """Commit 2bc2548 saved it after one step of this optimizer, with `first` for gradients."""
    first = {"w": jnp.linspace(1, 2, 8).astype(jnp.bfloat16), "b": jnp.linspace(-1, 1, 4)}
    zero, adam = zpp.Zero(mesh_of("1x2")), optax.adam(0.125)
    tx = zero.shard_optimizer(adam)
    folder = shutil.copytree(
        Path(__file__).parents[1] / "stored/v1/half_precision", tmp_path / "run"
    )
    with ocp.CheckpointManager(folder) as manager:

        def restore(name, like):
            item = {name: ocp.args.StandardRestore(zero.abstract(like))}
            return manager.restore(1, args=ocp.args.Composite(**item))[name]

        params = restore("params", first)
        state = zpp.upgrade_opt_state(tx.init(params), lambda old: restore("opt_state", old))
        want = adam.update(wide(first), adam.init(wide(first)))[1]
        assert_close(state.tx_state, want, 2**-7)  # The stored moments of `w` are bfloat16.
        assert_close(state.masters["bfloat16"]["w"], wide(params["w"]), 0)

        updates, state = jax.jit(tx.update)(first, state, params)
        assert_close(wide(updates), adam.update(wide(first), want)[0], 2**-7)
        manager.save(2, args=ocp.args.Composite(opt_state=ocp.args.StandardSave(state)))
        manager.wait_until_finished()
        item = ocp.args.StandardRestore(zero.abstract(state))
        assert_close(
            manager.restore(2, args=ocp.args.Composite(opt_state=item)).opt_state, state, 0
        )
