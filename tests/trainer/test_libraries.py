"""A trainer on Linen, NNX and Equinox, against each library's own loop on one device."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import freeze
from flax.linen import fp8_ops

import zeropp_jax as zpp
from helpers import assert_close, mesh_of, normal
from lib.techniques import Mlp
from training import compilations, losses_of, trained

ZERO = zpp.Zero(mesh_of("2x2"), min_shard_size=64, strict=True)
BATCHES = [normal((8, 16), i, scale=1) for i in range(3)]
TX = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, momentum=0.9))


class Normalized(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(16)(nn.BatchNorm(not train, momentum=0.5)(nn.Dense(32)(x)))


def linen_loss(variables, x, train=True):
    y, changed = Normalized().apply(variables, x, train, mutable="batch_stats")
    return jnp.mean((y - x) ** 2), changed


@pytest.fixture(scope="module")
def variables():
    return jax.device_get(Normalized().init(jax.random.key(0), BATCHES[0], False))


@pytest.mark.parametrize(
    ("microbatches", "kind", "form"),
    [
        (1, dict, lambda changed: changed),
        (2, freeze, lambda changed: (1.0, changed["batch_stats"])),
    ],
)
def test_linens_statistics_move_and_are_not_trained(variables, microbatches, kind, form):
    def loss(variables, x, **options):
        value, changed = linen_loss(variables, x, **options)
        return value, form(changed)

    trainer = ZERO.trainer(loss, TX, has_aux=True, microbatches=microbatches)
    state = trainer.init(kind(variables))
    with compilations() as compiled:
        state, _ = trained(trainer, state, [*BATCHES, BATCHES[0] * np.nan])
    assert len(compiled) == 1

    @jax.jit
    def whole(params, stats, x):
        total = 0
        for i in range(microbatches):  # A device has two rows.
            part, changed = linen_loss({"params": params, **stats}, x[i::microbatches])
            total, stats = total + part / microbatches, changed
        return total, stats

    params, stats = variables["params"], {"batch_stats": variables["batch_stats"]}
    opt_state = TX.init(params)
    for x in BATCHES:
        grads, stats = jax.grad(whole, has_aux=True)(params, stats, x)
        updates, opt_state = TX.update(grads, opt_state, params)
        params = optax.apply_updates(params, updates)
    want = {"params": params, **stats}
    for got, expected in zip(*map(jax.tree.leaves, (state.params, kind(want))), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)
    x = BATCHES[1][:3]
    assert_close(trainer.evaluate(state, x, train=False)[0], linen_loss(want, x, False)[0], 1e-4)


def test_a_collection_of_another_name_must_be_declared(variables):
    def loss(variables, x):
        value, changed = linen_loss({**variables, "batch_stats": variables["moments"]}, x)
        return value, {"moments": changed["batch_stats"]}

    renamed = {"params": variables["params"], "moments": variables["batch_stats"]}
    mask = jax.tree.map(lambda x: x.ndim > 1, renamed)
    with pytest.raises(ValueError, match="'moments' beside 'params'"):
        ZERO.trainer(loss, TX, has_aux=True).init(renamed)
    trainer = ZERO.trainer(loss, TX, has_aux=True, trainable=True)
    with pytest.raises(ValueError, match=r"pass mutable=\['moments'\]"):
        trainer.step(trainer.init(renamed), BATCHES[0])
    trainer = ZERO.trainer(loss, optax.masked(TX, mask), has_aux=True, mutable="moments")
    with pytest.raises(ValueError, match="'moments', which is no key"):
        trainer.init(variables)
    state, _ = trainer.step(trainer.init(renamed), BATCHES[0])
    assert_close(state.params["moments"], loss(renamed, BATCHES[0])[1]["moments"])


@pytest.mark.slow
@pytest.mark.parametrize("key", ["_overwrite_with_gradient", "fp8"])
def test_fp8s_scales_are_overwritten_and_not_optimized(key):
    model, name = Mlp(fp8_ops.Fp8DirectDotGeneralOp), "_overwrite_with_gradient"

    def loss(variables, x):
        return jnp.mean(model.apply({"params": variables["params"], name: variables[key]}, x) ** 2)

    start = model.init(jax.random.key(0), BATCHES[0])
    start = {"params": start["params"], key: start[name]}
    trainer = ZERO.trainer(loss, optax.sgd(0.1), trainable=True if key == "fp8" else None)
    state, metrics = trainer.step(trainer.init(start), BATCHES[0])
    grads = jax.jit(jax.grad(loss))(start, BATCHES[0])
    assert_close(state.params[key], grads[key])
    assert_close(metrics["grad_norm"], optax.tree.norm(grads["params"]))


class Module(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = (nnx.Linear(16, 16, rngs=rngs) for _ in range(2))
        self.last.kernel = self.first.kernel
        self.adapter = nnx.LoRA(16, 4, 16, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x):
        x = self.dropout(self.norm(jnp.tanh(self.first(x))))
        return self.last(x) + self.adapter(x)


def nnx_loss(model, x, average):
    loss = jnp.mean((model(x) - x) ** 2)
    average.update(values=loss)
    return loss


@pytest.mark.parametrize("wrt", [nnx.Param, pytest.param(nnx.LoRAParam, marks=pytest.mark.slow)])
def test_a_module_keeps_its_ties_statistics_and_streams(tmp_path, wrt):
    model, averages = Module(nnx.Rngs(0)), [nnx.metrics.Average() for _ in range(2)]
    trainer = ZERO.trainer(nnx_loss, TX, trainable=None if wrt is nnx.Param else wrt)
    state, history = trained(trainer, trainer.init(model), BATCHES[:2], averages[0])
    trainer.save(tmp_path, state)
    state = trainer.restore(tmp_path, nnx.eval_shape(lambda: Module(nnx.Rngs(1))))
    with compilations() as compiled:
        state, metrics = trainer.step(state, BATCHES[2], averages[0])
    assert not compiled

    @nnx.jit
    def step(model, optimizer, x, average):
        gradient = nnx.value_and_grad(nnx_loss, argnums=nnx.DiffState(0, wrt))
        loss, grads = gradient(model, x, average)
        optimizer.update(model, grads)
        return loss

    optimizer = nnx.Optimizer(model, TX, wrt=wrt)
    losses = [step(model, optimizer, x, averages[1]) for x in BATCHES]
    np.testing.assert_allclose(losses_of([*history, metrics]), losses, rtol=1e-5)
    assert state.params.last.kernel is state.params.first.kernel
    assert_close(*(nnx.state(x, nnx.Not(nnx.RngKey)) for x in (state.params, model)))
    model.eval()
    x = BATCHES[0][:5]
    assert_close(trainer.evaluate(state, x, averages[0]), nnx_loss(model, x, averages[1]))
    assert_close(*(x.compute() for x in averages))
    assert not state.params.dropout.deterministic


def test_what_a_module_sows_is_a_metric_and_does_not_pile_up():
    def loss(model, x):
        model.peak = nnx.Intermediate(x.max())
        model.calls[...] += 1
        return jnp.mean(model(x) ** 2)

    trainer = ZERO.trainer(loss, TX)
    model = nnx.Linear(16, 16, rngs=nnx.Rngs(0))
    model.calls = nnx.Variable(0)
    state = trainer.init(model)
    with compilations() as compiled:
        state, history = trained(trainer, state, BATCHES)
    assert len(compiled) == 1
    assert [x["sown"] for x in history] == [{"peak": x.max()} for x in BATCHES]
    assert state.params.calls[...] == 3


def test_equinox_with_16_bit_weights(tmp_path):
    def loss(model, x):
        return jnp.mean((jax.vmap(model)(x) - x) ** 2)

    model = eqx.nn.MLP(16, 16, 32, 1, key=jax.random.key(0), dtype=jnp.bfloat16)
    trainer = ZERO.trainer(loss, optax.sgd(0.1))
    state, metrics = trainer.step(trainer.init(model), BATCHES[0])
    want, grads = eqx.filter_value_and_grad(loss)(model, BATCHES[0])
    assert_close(metrics["loss"], want)
    trainer.save(tmp_path, state)
    got = trainer.restore(tmp_path, model).params
    assert got.activation is model.activation
    assert_close(got.layers[0].weight, model.layers[0].weight - 0.1 * grads.layers[0].weight, 4e-3)
