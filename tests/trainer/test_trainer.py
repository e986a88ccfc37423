"""A trainer's step, against the loop by hand and against plain Optax on one device."""

import contextlib
import dataclasses
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import zeropp_jax as zpp
from helpers import assert_close, mesh_of, normal, own_mesh, relative_error
from lib import techniques
from training import (
    ADAMW,
    MASK,
    PARAMS,
    batch,
    by_hand,
    compilations,
    loss_fn,
    losses_of,
    trained,
)

BATCHES = [batch(i) for i in range(4)]
EXACT = zpp.Zero(mesh_of("2x2"))
slow = pytest.mark.slow
OPTIONS = {
    "plain": (jnp.bfloat16, {}),
    "micro-batches": (jnp.bfloat16, dict(microbatches=3)),
    "frozen": (jnp.bfloat16, dict(trainable=MASK)),
    "frozen, copied": (jnp.bfloat16, dict(trainable=MASK, copy_frozen=True)),
    "float16": (jnp.float16, {}),
    "offload": (jnp.bfloat16, dict(offload=True)),
    "all": (jnp.float16, dict(microbatches=2, trainable=MASK, offload=True)),
}
FAST = {("default", "plain"), ("g3w1", "all")}
CASES = [(recipe, name) for recipe in zpp.RECIPES for name in ("plain", "all")]
CASES += [("default", name) for name in list(OPTIONS)[1:-1]]


@pytest.mark.parametrize(
    ("recipe", "name"), [pytest.param(*x, marks=() if x in FAST else slow) for x in CASES]
)
def test_it_is_the_loop_by_hand_and_compiles_once(recipe, name):
    dtype, options = OPTIONS[name]
    zero = zpp.Zero.from_recipe(mesh_of("2x2"), recipe, compute_dtype=dtype, strict=True)
    trainer = zero.trainer(loss_fn, ADAMW, **options)
    losses, (params, opt_state) = by_hand(zero, PARAMS, BATCHES, **options)
    state = trainer.init(PARAMS)
    with compilations() as compiled:
        state, first = trainer.step(state, BATCHES[0])
        # XLA may fuse the two otherwise, and a last bit then flips a code. qgZ's own error is 0.1.
        assert_close(state.opt_state, opt_state, 1e-2)
        assert_close(state.params, params, 2e-3)
        state, history = trained(trainer, state, BATCHES[1:])
    assert len(compiled) == 1
    tolerance = 1e-5 if recipe == "unquantized" else 5e-4
    np.testing.assert_allclose(losses_of([first, *history]), losses, rtol=tolerance)
    kinds = lambda tree: [x.sharding.memory_kind for x in jax.tree.leaves(tree)]  # noqa: E731
    assert kinds(state.opt_state) == kinds(opt_state)
    assert ("copy_error" in history[0]) == bool(zero.weight_differences)
    assert 0 < history[-1].get("copy_error", 0.01) < 0.05
    assert ("loss_scale" in history[0]) == (dtype == jnp.float16)


@pytest.mark.parametrize(
    "zero",
    [
        zpp.Zero(mesh_of("1x1")),
        zpp.Zero(mesh_of("3x2"), stage=0),
        pytest.param(zpp.Zero(own_mesh(True, node=2, local=2), stage=2), marks=slow),
        pytest.param(zpp.Zero(own_mesh(True, x=4), data_axis="x", local_size=2), marks=slow),
        pytest.param(
            zpp.Zero(
                own_mesh(node=2, local=2, model=2), rules=[zpp.Rule("last", spec=jax.P("model"))]
            ),
            marks=slow,
        ),
    ],
)
def test_losses_and_norms_are_one_devices(zero):
    tx = optax.chain(ADAMW, optax.contrib.reduce_on_plateau(patience=1, rtol=0.5))
    trainer, params, opt_state = zero.trainer(loss_fn, tx), PARAMS, tx.init(PARAMS)
    state = trainer.init(PARAMS)
    with compilations() as compiled:
        state, history = trained(trainer, state, BATCHES)
    assert (len(compiled), state.step) == (1, 4)
    for x, metrics in zip(BATCHES, history, strict=True):
        loss, grads = jax.jit(jax.value_and_grad(loss_fn))(params, x)
        updates, opt_state = jax.jit(tx.update)(grads, opt_state, params, value=loss)
        params = optax.apply_updates(params, updates)
        want = dict(loss=loss, grad_norm=optax.tree.norm(grads), skipped_steps=np.int32(0))
        assert_close(metrics, want)
    assert_close(state.params, params)
    assert opt_state[1].scale < 1
    assert_close(trainer.evaluate(state, batch(9, 7)), loss_fn(params, batch(9, 7)))


def test_the_state_is_donated_and_the_users_arrays_are_not():
    params = EXACT.shard_params(PARAMS | {"last": PARAMS["first"]})
    params["last"] = params["first"]
    trainer = EXACT.trainer(loss_fn, ADAMW, trainable=MASK)
    first = trainer.init(params)
    second, _ = trainer.step(first, EXACT.shard_batch(BATCHES[0]))
    assert all(x.is_deleted() for x in jax.tree.leaves((first.opt_state, first.params["last"])))
    assert_close(params, PARAMS | {"last": PARAMS["first"]}, 0)
    where = lambda x: x["first"].addressable_data(0).unsafe_buffer_pointer()  # noqa: E731
    assert where(second.params) == where(params)  # A frozen weight is never copied.
    with pytest.raises(ValueError, match="has been donated"):
        trainer.step(first, BATCHES[0])

    with compilations() as compiled:
        pruned = second.params | {"last": EXACT.shard_params(np.zeros((128, 128), np.float32))}
        _, metrics = trainer.step(second.replace(params=pruned), BATCHES[0])
    assert not compiled
    assert_close(metrics["loss"], loss_fn(PARAMS | {"last": 0 * PARAMS["last"]}, BATCHES[0]))


def test_a_step_returns_before_it_has_run(monkeypatch):
    trainer, reads = EXACT.trainer(loss_fn, ADAMW), []
    state, _ = trainer.step(trainer.init(PARAMS), BATCHES[0])
    value = type(state.params["gain"])._value
    spy = property(lambda x: reads.append(threading.get_ident()) or value.fget(x))
    monkeypatch.setattr(type(state.params["gain"]), "_value", spy)
    state, history = trained(trainer, state, BATCHES)
    assert reads == []
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(history))
    float(history[0]["loss"])
    assert len(reads) == 1


def test_other_arguments_are_traced_but_for_flags():
    def scaled(params, batch, factor, key, *, noisy):
        loss = factor * loss_fn(params, batch)
        return loss, {"noise": jax.random.normal(key) if noisy else 0.0}

    trainer = EXACT.trainer(scaled, optax.sgd(0.0), has_aux=True)
    state, keys = trainer.init(PARAMS), list(jax.random.split(jax.random.key(0), 3))
    want = [(i * loss_fn(PARAMS, BATCHES[0]), jax.random.normal(x)) for i, x in enumerate(keys)]
    with compilations() as compiled:
        for i, key in enumerate(keys):
            state, metrics = trainer.step(state, BATCHES[0], i, key, noisy=True)
            assert_close((metrics["loss"], metrics["aux"]["noise"]), want[i])
    assert len(compiled) == 1


def test_an_argument_may_be_part_of_the_state_and_the_loss_an_object():
    @dataclasses.dataclass
    class Loss:
        def __call__(self, params, x, gain):
            return loss_fn(params, x) + gain.sum()

    trainer, want = (
        EXACT.trainer(Loss(), optax.sgd(0.0)),
        Loss()(PARAMS, BATCHES[0], PARAMS["gain"]),
    )
    state = trainer.init(PARAMS)
    state, metrics = trainer.step(state, BATCHES[0], state.params["gain"])
    assert_close([metrics["loss"], trainer.evaluate(state, BATCHES[0], PARAMS["gain"])], [want] * 2)


def poisoned(x):
    return x | {"x": np.where(np.arange(24)[:, None] == 23, np.float32("nan"), x["x"])}


def test_a_step_that_is_not_finite_is_skipped_and_a_long_run_of_them_raises():
    trainer = EXACT.trainer(lambda p, x, c: loss_fn(p, x) + c, ADAMW, max_skipped_steps=3)
    clean, _ = trained(trainer, trainer.init(PARAMS), BATCHES[:2], 0.0)
    state, _ = trainer.step(trainer.init(PARAMS), BATCHES[0], 0.0)
    state, _ = trainer.step(state, poisoned(BATCHES[1]), 0.0)
    state, _ = trainer.step(state, BATCHES[1], np.inf)  # Its gradients are finite.
    state, metrics = trainer.step(state, BATCHES[1], 0.0)
    assert (metrics["skipped_steps"], state.step) == (2, 4)
    assert_close((state.params, state.opt_state), (clean.params, clean.opt_state), 0)

    with contextlib.suppress(FloatingPointError):
        for _ in range(20):
            state, _ = trainer.step(state, poisoned(BATCHES[1]), 0.0)
    assert 4 + 3 <= state.step < 4 + 20
    assert_close(state.params, clean.params, 0)
    with pytest.raises(FloatingPointError, match=r"not been finite for \d+ steps in a row"):
        trained(trainer, state, [poisoned(BATCHES[1])] * 20, 0.0)


def test_steps_that_lower_the_loss_scale_are_no_long_run():
    zero = zpp.Zero(mesh_of("2x2"), compute_dtype=jnp.float16)
    tx = zpp.dynamic_loss_scale(ADAMW, initial_scale=2.0**50)
    trainer = zero.trainer(loss_fn, tx, max_skipped_steps=2)
    _, history = trained(trainer, trainer.init(PARAMS), BATCHES * 10)
    skipped = int(history[-1]["skipped_steps"])
    assert 20 < skipped < 38
    assert history[-1]["loss_scale"] == 2.0 ** (50 - skipped)
    assert history[-1]["loss"] < history[3]["loss"]


@pytest.mark.parametrize("strict", [False, True])
def test_large_unplanned_traffic_is_named_before_the_first_step(strict):
    def chunked(w, x):
        chunks = techniques.by_tokens(x)
        return jax.lax.map(lambda x: jnp.tanh(x @ w).sum(), chunks).sum()

    trainer = zpp.Zero.plus_plus(mesh_of("2x2"), strict=strict).trainer(chunked, optax.sgd(0.1))
    state, x = trainer.init(PARAMS["first"]), normal((16, 64, 128))
    expected = pytest.raises(zpp.FallbackError) if strict else pytest.warns(zpp.FallbackWarning)
    with expected as caught:
        state, _ = trainer.step(state, x)
    message = str(caught.value if strict else caught[0].message)
    assert "not compressed" in message
    assert "test_trainer.py:" in message or "techniques.py:" in message
    if strict:
        assert_close(state.params, PARAMS["first"], 0)
    else:
        trainer.step(state, x)  # A second warning would be an error.


@pytest.mark.slow
def test_its_report_and_audit_count_the_copy_and_the_micro_batches():
    zero = zpp.Zero.from_recipe(mesh_of("2x2"), "g3w1", compute_dtype=jnp.bfloat16)
    trainer = zero.trainer(loss_fn, ADAMW, microbatches=3)
    state = trainer.init(PARAMS)
    report, audit = trainer.report(state, BATCHES[0]), trainer.audit(state, BATCHES[0])
    assert (report.microbatches, report.cross_node_bits_per_parameter < 6) == (3, True)
    assert audit.cross_node_bytes == pytest.approx(report.cross_node_bytes, rel=0.02)
    with compilations() as compiled:
        state, _ = trainer.step(state, BATCHES[0])
    assert not compiled

    errors = trainer.quantization_errors(state, BATCHES[0])
    copy, masters = jax.device_get((state.weight_copy.values, state.params))
    off = relative_error(copy["last"], masters["last"].astype(jnp.bfloat16))
    assert off < errors.weights["last"] < off + 0.01  # qwZ adds to it inside the node.


def test_quantization_errors_are_those_of_the_step():
    zero = zpp.Zero.plus_plus(mesh_of("2x2"), rules=[zpp.Rule("first", quantize=False)])
    trainer = zero.trainer(loss_fn, optax.sgd(1.0))
    state = trainer.init(PARAMS)
    errors = trainer.quantization_errors(state, BATCHES[0])
    seen = jax.jit(zero.wrap(lambda p, x: x @ p["last"]))(PARAMS, np.eye(128, dtype=np.float32))
    weights = dict(first=0, gain=0, last=relative_error(seen, PARAMS["last"]))
    assert errors.weights == pytest.approx(weights, rel=1e-3)
    assert weights["last"] > 1e-3
    used = jax.tree.map(np.subtract, PARAMS, trainer.step(state, BATCHES[0])[0].params)
    want = jax.tree.map(relative_error, used, jax.grad(loss_fn)(PARAMS, BATCHES[0]))
    assert errors.gradients == pytest.approx(want, rel=1e-2)
    assert str(errors).splitlines()[1].split()[0] == "last"


@pytest.mark.parametrize("rows", [1, 7, 24])
def test_evaluation_quantizes_nothing(rows):
    zero = zpp.Zero.from_recipe(mesh_of("2x2"), "g2w1", strict=True)
    trainer = zero.trainer(loss_fn, ADAMW)
    state, x = trainer.init(PARAMS), batch(5, rows)
    state = state.replace(params=jax.tree.map(lambda x: 1.01 * x, state.params))
    params = jax.device_get(state.params)
    assert_close(trainer.evaluate(state, x), loss_fn(params, x), 1e-6)
    product = trainer.evaluate(state, x["x"], 2.0, fn=lambda p, x, c: c * x @ p["last"])
    assert_close(product, 2 * x["x"] @ params["last"], 1e-6)


def test_a_sharded_optimizer_keeps_its_mask_and_its_offload():
    trainer = EXACT.trainer(loss_fn, EXACT.shard_optimizer(ADAMW, trainable=MASK, offload=True))
    moments = optax.tree.get(trainer.init(PARAMS).opt_state, "mu")
    assert (moments["first"], moments["last"].sharding.memory_kind) == (None, "pinned_host")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(tx=optax.adamw), "is not an Optax transformation"),
        (dict(loss_fn=None), "loss_fn=None is not valid"),
        (dict(microbatches=0), "microbatches=0 is not valid"),
        (dict(offload="no"), "offload='no' is not valid"),
        (dict(mutable=True), "mutable=True is not valid"),
        (dict(copy_frozen=True), "needs frozen weights"),
        (dict(max_skipped_steps=0), "max_skipped_steps=0 is not valid"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        EXACT.trainer(**dict(loss_fn=loss_fn, tx=ADAMW) | options)


def test_bad_arguments_are_refused_and_the_state_is_kept():
    trainer = EXACT.trainer(loss_fn, optax.sgd(0.1))
    state, x = trainer.init(PARAMS), BATCHES[0]
    for args, kwargs, message in [
        ((PARAMS, x), {}, "state is a dict"),
        ((state, x | {"id": "a"}), {}, "leaf 'id' is str"),
        ((state, x | {"id": np.array(["a"] * 24)}), {}, "leaf 'id' is ndarray"),
        ((state, x, {1, 2}), {}, "neither an array nor hashable"),
        ((state, x), dict(loss_scale=2.0), "passes loss_scale= itself"),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer.step(*args, **kwargs)
    assert_close(state.params, PARAMS, 0)
