"""An optimizer learns how its gradients were made: which leaves were frozen, and if scaled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import zeropp_jax as zpp
from helpers import assert_close, mesh_of, normal

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
ADAM = optax.adamw(0.01, weight_decay=0.5)
PARAMS, X = normal(dict.fromkeys(["a", "b", "unused"], (8, 8))), normal((4, 8), 1)
ONLY_A, ONLY_B = ({"a": x, "b": not x, "unused": True} for x in (True, False))


def loss_fn(params, x):
    """`unused` has a gradient of zero, and decays all the same."""
    return jnp.square(x.astype(params["a"].dtype) @ params["a"] @ params["b"]).mean(dtype="float32")


def make_step(tx, gradient, how):
    """With `gradient(params, state)` and the update in one program, in two, or in none."""

    def update(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    if how == "together":
        return lambda i: jax.jit(lambda p, s: update(p, s, gradient(i, p, s)))
    update = jax.jit(update) if how == "apart" else update

    def step(i):
        first = jax.jit(functools.partial(gradient, i))
        return lambda p, s: update(p, s, first(p, s))

    return step


def train(zero, tx, gradient, how, schedule=(0, 0)):
    step, params = functools.cache(make_step(tx, gradient, how)), zero.shard_params(PARAMS)
    state = tx.init(params)
    state = jax.device_put(state, jax.tree.map(lambda x: x.sharding, zero.abstract(state)))
    for i in schedule:
        params, state = jax.block_until_ready(step(i)(params, state))
    return params


def plainly(masks, tx=ADAM):
    """Optax on one device, with the gradients and the updates of frozen leaves set to zero."""
    params, state = PARAMS, tx.init(PARAMS)
    for mask in masks:
        masked = functools.partial(jax.tree.map, jnp.multiply, mask or dict.fromkeys(PARAMS, True))
        updates, state = tx.update(masked(jax.grad(loss_fn)(params, X)), state, params)
        params = optax.apply_updates(params, masked(updates))
    return params


@pytest.mark.parametrize(
    ("masks", "how", "wrapped"),
    [
        ([ONLY_A] * 3, "together", False),
        ([ONLY_A] * 3 + [ONLY_B, ONLY_A], "apart", False),
        slow([ONLY_A] * 3, "together", True),
        slow([ONLY_A] * 3, "eager", False),
        slow([ONLY_A, ONLY_B] * 2, "together", False),
        slow([ONLY_A, None, None], "together", False),
        slow([ONLY_A, None, None], "apart", True),
        slow([None] * 3 + [ONLY_A], "apart", True),
    ],
)
def test_frozen_leaves_stay_though_the_optimizer_has_no_mask(masks, how, wrapped):
    zero = zpp.Zero(mesh_of("2x2"))

    def gradient(i, params, _):
        if wrapped:
            return jax.grad(zero.wrap(loss_fn, masks[i]))(params, X)
        return zero.value_and_grad(loss_fn, trainable=masks[i])(params, X)[1]

    got = train(zero, zero.shard_optimizer(ADAM), gradient, how, map(masks.index, masks))
    assert_close(got, plainly(masks))
    if masks == [ONLY_A] * 3:
        np.testing.assert_array_equal(got["b"], PARAMS["b"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["config", "own mask", "part of the tree"])
def test_other_optimizers_without_the_mask(kind):
    content = {"zero_optimization": {"stage": 2, "cpu_offload": True}, "gradient_clipping": 0}
    config = zpp.load_deepspeed_config(content, mesh_of("2x2"), optimizer=ADAM)
    zero, tx = config.zero, config.optimizer
    if kind == "own mask":
        tx = zero.shard_optimizer(optax.masked(ADAM, ONLY_A))
    f = zero.value_and_grad(loss_fn, trainable=ONLY_A)
    if kind == "part of the tree":
        whole = zero.value_and_grad(lambda p, x: loss_fn(p[0], x), trainable=[ONLY_A])
        f = lambda params, x: (None, whole([params], x)[1][0])  # noqa: E731
    got = train(zero, tx, lambda _, params, __: f(params, X)[1], "together")
    assert_close(got, plainly([ONLY_A] * 2))


def test_a_leaf_that_is_trained_again_decays_without_a_gradient():
    zero, masks = zpp.Zero(mesh_of("1x1")), [ONLY_A | {"unused": False}, None]
    gradient = lambda i, p, _: zero.value_and_grad(loss_fn, trainable=masks[i])(p, X)[1]  # noqa: E731
    got = train(zero, zero.shard_optimizer(ADAM), gradient, "together", [0, 1])
    assert_close(got, plainly(masks))


@pytest.mark.slow
def test_an_nnx_optimizer_of_all_parameters():
    zero = zpp.Zero(mesh_of("2x2"))
    model = zero.init(lambda rngs: nnx.LoRALinear(8, 8, lora_rank=2, rngs=rngs), nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, zero.shard_optimizer(ADAM), wrt=nnx.Param)
    f = zero.wrap(lambda model, x: jnp.square(model(x)).mean(), nnx.LoRAParam)
    kernel, a = np.array(model.kernel[...]), np.array(model.lora.lora_a[...])
    nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(f)(model, X)))(
        model, optimizer
    )
    np.testing.assert_array_equal(model.kernel[...], kernel)
    np.testing.assert_allclose(model.lora.lora_a[...], a * (1 - 0.01 * 0.5), rtol=1e-6)


def with_teacher(zero, jit=lambda f: f):
    """A loss that calls a wrapped function of other, frozen parameters with the same names."""
    teacher = jit(zero.wrap(loss_fn, trainable=False))
    return lambda params, x: loss_fn(params, x) + teacher(PARAMS, x)


def test_a_query_does_not_make_a_leaf_count_as_frozen():
    zero, frozen = zpp.Zero(mesh_of("1x1")), ONLY_A | {"unused": False}
    zero.report(loss_fn, zero.abstract(PARAMS), X, trainable=frozen)
    zero.report(with_teacher(zero), PARAMS, X)
    assert zero == zpp.Zero(zero.mesh)
    gradient = lambda _, params, __: jax.grad(loss_fn)(params, X)  # noqa: E731
    assert_close(train(zero, zero.shard_optimizer(ADAM), gradient, "together"), plainly([None] * 2))


@pytest.mark.quick
def test_a_function_that_a_query_has_traced_still_leaves_its_note_in_a_step():
    queried, fresh = zpp.Zero(mesh_of("1x1")), zpp.Zero(mesh_of("1x1"))
    f = with_teacher(queried, jax.jit)
    queried.report(f, PARAMS, X)
    assert queried == fresh
    jax.eval_shape(f, PARAMS, X)
    assert queried != fresh
    jax.eval_shape(with_teacher(fresh), PARAMS, X)
    assert queried == fresh


SCALERS = {
    "inside": lambda zero: zero.shard_optimizer(zpp.dynamic_loss_scale(ADAM)),
    "offloaded": lambda zero: zero.shard_optimizer(zpp.dynamic_loss_scale(ADAM), offload=True),
    "outside": lambda zero: zpp.dynamic_loss_scale(zero.shard_optimizer(ADAM)),
    "alone": lambda _: zpp.dynamic_loss_scale(ADAM),
}


def in_float16():
    return zpp.Zero(mesh_of("1x1"), compute_dtype=jnp.float16)


@pytest.mark.quick
@pytest.mark.parametrize("how", ["together", "apart"])
@pytest.mark.parametrize("where", [*SCALERS, "config", None])
def test_half_of_loss_scaling_is_refused(where, how):
    zero = in_float16()
    if where == "config":
        tx = zpp.load_deepspeed_config({"fp16": {"enabled": True}}, zero.mesh, optimizer=ADAM)
        tx = tx.optimizer
    else:
        tx = SCALERS[where](zero) if where else zero.shard_optimizer(ADAM)
    state = jax.eval_shape(tx.init, PARAMS)
    f = functools.partial(zero.value_and_grad(loss_fn), loss_scale=None if where else 1024)
    if how == "apart":
        grads = jax.eval_shape(f, PARAMS, X)[1]
    remedy = r"with loss_scale=loss_scale\(opt_state\)" if where else "Put dynamic_loss_scale round"
    for _ in range(2):
        with pytest.raises(ValueError, match=remedy):
            jax.eval_shape(
                lambda p, s, g: tx.update(g or f(p, X)[1], s, p),
                *(PARAMS, state, grads if how == "apart" else None),
            )


@pytest.mark.parametrize(
    ("where", "how", "by_hand"),
    [
        ("inside", "apart", False),
        ("outside", "together", True),
        slow("offloaded", "together", False),
        slow("outside", "eager", False),
        slow("alone", "apart", True),
    ],
)
def test_both_halves_are_accepted_beside_unscaled_diagnostics(where, how, by_hand):
    zero = in_float16()
    f = zero.value_and_grad(loss_fn)

    def gradient(i, params, state):
        scale = zpp.loss_scale(state)
        if i:
            jax.eval_shape(lambda: f(params, X))
        if by_hand:
            grads = jax.grad(lambda p: scale * zero.wrap(loss_fn)(p, X))(params)
            return optax.tree.scale(1 / scale, grads)
        return jax.tree.map(lambda x: x.clip(-9, 9), f(params, X, loss_scale=scale)[1])

    got = train(zero, SCALERS[where](zero), gradient, how, [0, 1, 0])
    assert_close(got, plainly([None] * 3), 1e-3)


@pytest.mark.quick
def test_a_query_neither_hides_nor_fakes_a_missing_loss_scale():
    zero = in_float16()
    f = zero.value_and_grad(loss_fn)

    def update_after_queries(scale):
        tx = zpp.dynamic_loss_scale(ADAM)
        state = jax.eval_shape(tx.init, PARAMS)
        grads = jax.eval_shape(functools.partial(f, loss_scale=scale), PARAMS, X)[1]
        zero.report(loss_fn, zero.abstract(PARAMS), X, loss_scale=None if scale else 1024)
        zero.report(with_teacher(zero), PARAMS, X)
        jax.eval_shape(tx.update, grads, state, PARAMS)

    update_after_queries(1024)
    with pytest.raises(ValueError, match="computed without it"):
        update_after_queries(None)


@pytest.mark.quick
def test_a_scale_inside_multisteps_is_refused():
    state = jax.eval_shape(optax.MultiSteps(zpp.dynamic_loss_scale(ADAM), 2).init, PARAMS)
    with pytest.raises(ValueError, match="put dynamic_loss_scale round MultiSteps"):
        zpp.loss_scale(state)
