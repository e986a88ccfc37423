"""A config trains as it does in DeepSpeed.

`deepspeed_runs.json` has the rates and losses that DeepSpeed 0.20.3 gave in one CPU process.
`make_runs.py` records them.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from regression_task import batch_of, first_params

import zeropp_jax as zpp
from helpers import assert_close, mesh_of, normal, own_mesh
from training import losses_of, trained

RUNS = json.loads(Path(__file__).with_name("deepspeed_runs.json").read_text())


def loss_fn(params, x):
    hidden = jnp.tanh(x.astype(params["w1"].dtype) @ params["w1"] + params["b1"])
    return jnp.square(hidden @ params["w2"] - 3 * x[:, :16] * x[:, 16:]).sum(1).mean()


def train(config, steps=20):
    zero, tx = config.zero, config.optimizer
    value_and_grad = zero.value_and_grad(loss_fn, microbatches=config.microbatches)

    @jax.jit(compiler_options=zero.compiler_options)
    def step(params, state, x):
        loss, grads = value_and_grad(params, x, loss_scale=config.loss_scale(state))
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    params, losses = zero.shard_params(first_params()), []
    state = tx.init(params)
    for k in range(steps):
        params, state, loss = step(params, state, zero.shard_batch(batch_of(k)))
        losses.append(float(loss))
    return losses, params, state


def with_zero(content, **keys):
    return content | {"zero_optimization": content["zero_optimization"] | keys}


@pytest.mark.parametrize("keys", [{}, {"stage3_param_persistence_threshold": 0}], ids=len)
@pytest.mark.parametrize("name", RUNS)
def test_deepspeeds_rates_and_losses(name, keys):
    run = RUNS[name]
    config = zpp.load_deepspeed_config(with_zero(run["config"], **keys), mesh_of())
    rates = [config.learning_rate(k) for k in range(20)]
    np.testing.assert_allclose(rates, run["learning_rates"], rtol=1e-6)
    np.testing.assert_allclose(train(config)[0], run["losses"], rtol=2e-5)
    report = config.zero.report(loss_fn, first_params(), batch_of(0))
    assert {"small" in leaf.note for leaf in report.leaves} == {not keys}


def test_a_configs_trainer_has_deepspeeds_losses_and_minds_its_batch():
    run = RUNS["adamw-cosine"]
    config = zpp.load_deepspeed_config(run["config"], mesh_of("2x2"))
    trainer = config.trainer(loss_fn)
    state, history = trained(trainer, trainer.init(first_params()), map(batch_of, range(20)))
    np.testing.assert_allclose(losses_of(history), run["losses"], rtol=2e-5)
    with pytest.warns(UserWarning, match="batch has 32 rows, but this one has 16"):
        trainer.step(state, batch_of(0)[:16])


def test_a_configs_trainer_has_its_micro_batches_precision_and_offload():
    content = {
        "fp16": {"enabled": True, "initial_scale_power": 3},
        "gradient_accumulation_steps": 2,
    }
    content["zero_optimization"] = {"stage": 2, "cpu_offload": True}
    config = zpp.load_deepspeed_config(content, mesh_of("2x2"), optimizer=optax.adam(1e-3))
    trainer = config.trainer(loss_fn)
    state = trainer.init(first_params())
    assert (state.opt_state.loss_scale, trainer.report(state, batch_of(0)).microbatches) == (8, 2)
    assert optax.tree.get(state.opt_state, "mu")["w1"].sharding.memory_kind == "pinned_host"
    with pytest.raises(ValueError, match="has no optimizer: pass one"):
        zpp.load_deepspeed_config({}, mesh_of()).trainer(loss_fn)


@pytest.mark.parametrize(
    ("mesh", "size", "replicas"),
    [
        (mesh_of(), 4, 2),
        (mesh_of("4x2"), 4, 2),
        (own_mesh(True, local=4, node=2), 2, 4),
    ],
    ids=str,
)
def test_mics_with_offload_shards_over_its_group_and_changes_no_loss(mesh, size, replicas):
    run = RUNS["adamw-cosine"]
    keys = dict(mics_shard_size=size, param_persistence_threshold=0, cpu_offload=True)
    config = zpp.load_deepspeed_config(with_zero(run["config"], **keys), mesh)
    losses, params, state = train(config, 4)
    np.testing.assert_allclose(losses, run["losses"][:4], rtol=2e-5)
    shards = params["w1"].addressable_shards
    assert (shards[0].data.size, max(x.replica_id for x in shards) + 1) == (2048 // size, replicas)
    assert optax.tree.get(state, "mu")["w1"].sharding.memory_kind == "pinned_host"


def test_fp16_skips_until_its_scale_fits_and_then_trains():
    run = RUNS["adam-l2"]
    keys = dict(zero_quantized_gradients=True, param_persistence_threshold=0)
    content = with_zero(run["config"], **keys) | {"fp16": {"enabled": True}}
    content["fp16"]["initial_scale_power"] = 18
    config = zpp.load_deepspeed_config(content, mesh_of())
    losses, _, state = train(config)
    skipped = int(state.skipped_steps)
    assert 2 <= skipped <= 8
    assert config.loss_scale(state) == 2 ** (18 - (skipped - 1))  # The hysteresis is 2.
    assert np.mean(losses[-5:]) == pytest.approx(np.mean(run["losses"][-5:]), rel=0.1)


def adam(w, g, s, t, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, bias_correction=True, **_):
    s[0], s[1] = betas[0] * s[0] + (1 - betas[0]) * g, betas[1] * s[1] + (1 - betas[1]) * g * g
    m, v = (x / (1 - b**t * bias_correction) for x, b in zip(s, betas, strict=True))
    return lr * (m / (np.sqrt(v) + eps) + weight_decay * w)


def lamb(w, g, s, t, lr, max_coeff=10, min_coeff=0.01, **params):
    u = adam(w, g, s, t, 1, bias_correction=False, **params)
    ratio = np.clip(np.linalg.norm(w) / np.linalg.norm(u), min_coeff, max_coeff) if w.any() else 1
    return lr * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * ratio * u


def lion(w, g, s, t, lr, betas=(0.9, 0.999), weight_decay=0):
    sign = np.sign(betas[0] * s[0] + (1 - betas[0]) * g)
    s[0] = betas[1] * s[0] + (1 - betas[1]) * g
    return lr * (sign + weight_decay * w)


def adagrad(w, g, s, t, lr, lr_decay=0, weight_decay=0, eps=1e-10, initial_accumulator_value=0):
    g = g + weight_decay * w
    s[0] = s[0] + g * g
    return lr / (1 + (t - 1) * lr_decay) * g / (np.sqrt(initial_accumulator_value + s[0]) + eps)


def sgd(w, g, s, t, lr, momentum=0, nesterov=False, weight_decay=0):
    g = g + weight_decay * w
    s[0] = momentum * s[0] + g
    return lr * (g + momentum * s[0] if nesterov else s[0])


@pytest.mark.parametrize(
    ("formula", "params", "implied"),
    [
        (adam, dict(bias_correction=False, eps=0.01), {}),
        (adam, dict(torch_adam=True), dict(weight_decay=0.01)),
        (lamb, dict(weight_decay=0.1), {}),
        (lamb, dict(max_coeff=0.05), {}),
        (lion, dict(betas=[0.5, 0.9], weight_decay=0.1), {}),
        (adagrad, dict(lr_decay=0.5, weight_decay=0.1, eps=0.1, initial_accumulator_value=0.2), {}),
        (sgd, {}, {}),
        (sgd, dict(momentum=0.9, nesterov=True, weight_decay=0.1), {}),
    ],
)
def test_the_other_optimizers_follow_their_formulas(formula, params, implied):
    params, shapes = params | {"lr": 0.1}, {"w": (8, 4), "b": (8,)}
    content = {"optimizer": {"type": formula.__name__, "params": params}, "gradient_clipping": 0}
    tx = zpp.load_deepspeed_config(content, mesh_of("1x1")).optimizer
    weights = normal(shapes) | {"b": np.zeros(8, np.float32)}
    state, moments, update = tx.init(weights), {x: [0, 0] for x in shapes}, jax.jit(tx.update)
    for t in range(1, 4):
        grads = normal(shapes, seed=t)
        got, state = update(grads, state, weights)
        want = {x: -formula(weights[x], grads[x], moments[x], t, **params, **implied) for x in got}
        assert_close(got, jax.tree.map(np.float32, want), 5e-5)
        weights = jax.device_get(optax.apply_updates(weights, got))


@pytest.mark.parametrize(
    ("kind", "params", "paths"),
    [
        ("AdamW", {}, "0/count 0/mu 0/nu 2/count"),
        ("Adam", {"adam_w_mode": False}, "1/count 1/mu 1/nu 2/count"),
        ("Lamb", {}, "0/count 0/mu 0/nu 3/count 4/count"),
        ("Lion", {}, "0/count 0/mu 2/count"),
        ("Adagrad", {}, "1/sum_of_squares 2/count 3/count"),
        ("SGD", {"momentum": 0.9}, "1/trace 2/count"),
    ],
)
def test_the_state_keeps_the_names_that_checkpoints_have(kind, params, paths):
    content = {"optimizer": {"type": kind, "params": params | {"lr": 1}}, "fp16": {"enabled": True}}
    tx = zpp.load_deepspeed_config(content, mesh_of("1x1")).optimizer
    leaves = jax.tree.leaves_with_path(jax.eval_shape(tx.init, jnp.ones(2)))
    assert [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves] == [
        *("loss_scale", "clean_steps", "overflows", "skipped_steps"),
        *(f"inner_state/1/{path}" for path in paths.split()),
    ]


def first_update(content, **options):
    """Of a weight whose gradient has the norm 4."""
    tx = zpp.load_deepspeed_config(content, mesh_of("1x1"), **options).optimizer
    return float(tx.update(jnp.full(1, 4.0), tx.init(jnp.ones(1)), jnp.ones(1))[0][0])


def test_the_callers_optimizer_gets_the_clipping_and_the_schedule():
    scheduler = {"type": "WarmupLR", "params": {"warmup_min_lr": 0.25, "warmup_max_lr": 1}}
    assert first_update({}, optimizer=optax.sgd(0.5)) == -0.5
    assert first_update({"gradient_clipping": 0}, optimizer=optax.sgd(0.5)) == -2
    assert first_update({"scheduler": scheduler}, optimizer=optax.sgd) == -0.25
    assert first_update({}, optimizer=optax.sgd, auto={"optimizer.params.lr": 2}) == -2
    both = RUNS["adam-log-warmup"]["config"]
    with pytest.warns(UserWarning, match="takes the place of the config's Adam"):
        assert first_update(both, optimizer=optax.sgd(3), ignore=["scheduler"]) == -3
    for content in {"scheduler": scheduler}, both:
        with pytest.raises(ValueError, match="scheduler cannot set the rate of a finished"):
            first_update(content, optimizer=optax.sgd(0.5))


@pytest.mark.parametrize(
    ("kind", "params", "last"),
    [
        ("WarmupLR", {}, 0.5),
        ("WarmupDecayLR", {"total_num_steps": 1, "warmup_min_lr": 1e-4}, 1e-4),
        ("WarmupCosineLR", {"total_num_steps": 10}, 0.5e-4),
    ],
)
def test_schedules_without_a_warm_up_and_past_their_end(kind, params, last):
    content = {"scheduler": {"type": kind, "params": params | {"warmup_num_steps": 0}}}
    auto = {"optimizer.params.lr": 0.5}
    config = zpp.load_deepspeed_config(content, mesh_of(), auto=auto, optimizer=optax.sgd)
    rates = config.learning_rate(np.array([0, 1, 2, 3, 12, 2**31 - 1], np.int32))
    assert rates[2] == pytest.approx(1e-3 if kind == "WarmupDecayLR" else 0.5)
    np.testing.assert_allclose(rates[4:], last, rtol=1e-6)
