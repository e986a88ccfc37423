"""Checkpoints and exports of format version 1 open, and training goes on from them."""

import runpy
import tarfile
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from safetensors.numpy import load_file

import zeropp_jax as zpp
from helpers import assert_close, mesh_of
from zeropp_jax._cli.main import main

FILES = Path(__file__).parents[1] / "stored/v1"
v1 = types.SimpleNamespace(**runpy.run_path(str(FILES / "make.py")))
ZERO = zpp.Zero(mesh_of("2x4"), min_shard_size=64)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v1")
    with tarfile.open(FILES / "checkpoints.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def restored(folder, name, like):
    with ocp.CheckpointManager(zpp.shared_folder(folder)) as manager:
        items = ocp.args.Composite(**{name: ocp.args.StandardRestore(like)})
        return manager.restore(manager.latest_step(), args=items)[name]


@pytest.fixture(scope="module")
def plain():
    """The example's parameters and state after each step, from Optax on one device."""
    states = [(v1.tree(0), v1.ADAMW.init(v1.tree(0)))]
    for step in range(1, v1.STEPS + 2):
        states.append(v1.stepped(v1.ADAMW, *states[-1], step))
    return states


def test_the_examples_run_resumes(stored, plain):
    rng, tx = np.random.default_rng(), ZERO.shard_optimizer(v1.ADAMW)
    trainer = ZERO.trainer(lambda params, batch: 0.0, v1.ADAMW)
    run = trainer.restore(stored / "run", v1.tree(9), data=rng, settings=v1.SETTINGS)
    assert run.step == v1.STEPS
    assert rng.bit_generator.random_raw() == np.random.PCG64(7).random_raw(6)[-1]
    state = run.params, run.opt_state
    assert_close(state, plain[v1.STEPS], 1e-5)
    assert_close(v1.stepped(tx, *state, v1.STEPS + 1), plain[-1], 1e-5)


def by_formula(name, w, gradients):
    """One leaf after these steps, in NumPy."""
    (b1, b2), m, v = v1.BETAS, 0, 0
    for t, g in enumerate(gradients, 1):
        decay = v1.DECAY * w
        if name in ("adam", "adagrad", "sgd"):
            g, decay = g + decay, 0
        if name == "sgd":
            update = m = b1 * m + g
        elif name == "adagrad":
            v = v + g**2
            update = g / (np.sqrt(v) + v1.EPS)
        elif name == "lion":
            update, m = np.sign(b1 * m + (1 - b1) * g) + decay, b2 * m + (1 - b2) * g
        else:
            m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
            update = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + v1.EPS) + decay
        if name == "lamb":
            update = m / (np.sqrt(v) + v1.EPS) + decay
            trust = np.clip(np.linalg.norm(w) / np.linalg.norm(update), 0.01, 10)
            update = update * trust * np.sqrt(1 - b2**t) / (1 - b1**t)
        w = w - v1.RATE * update
    return w


@pytest.mark.parametrize("name", v1.CONFIGS)
def test_each_config_optimizer_resumes(stored, name):
    def assert_moved_as_in_numpy(params, steps):
        start, gradients = v1.tree(0), [v1.tree(step + 1) for step in range(steps)]
        if name == "clipped":
            gradients = [optax.tree.scale(1 / optax.tree.norm(g), g) for g in gradients]
        want = jax.tree.map(lambda w, *gs: by_formula(name, w, gs) - w, start, *gradients)
        got = jax.tree.map(np.subtract, params, start)
        for pair in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
            np.testing.assert_allclose(*pair, atol=1e-6)

    config = zpp.load_deepspeed_config(v1.CONFIGS[name], mesh_of("1x2"))
    params = config.zero.shard_params(v1.tree(9))
    like = config.zero.abstract(params), config.zero.abstract(config.optimizer.init(params))
    params, state = restored(stored / "optimizers", name, like)
    assert_moved_as_in_numpy(params, v1.STEPS)
    params, after = v1.stepped(config.optimizer, params, state, v1.STEPS + 1)
    assert_moved_as_in_numpy(params, v1.STEPS + 1)
    if name == "float16":  # The third clean step in a row doubles the scale.
        assert (zpp.loss_scale(state), zpp.loss_scale(after)) == (16, 32)


@pytest.mark.parametrize("source", ["checkpoint", "export"])
def test_int8_weights_open_and_train(stored, source):
    model = ZERO.quantize_frozen(v1.Adapted(), v1.TRAINABLE)
    if source == "export":
        model = ZERO.load_safetensors(FILES / "frozen-fp32.safetensors", ZERO.abstract(model))
    else:
        state = restored(stored / "frozen", "params", ZERO.abstract(nnx.state(model)))
        model = nnx.merge(nnx.graphdef(model), state)
    base, x = v1.values(0, (16, 128)), v1.values(2, (8, 16))
    scales = np.abs(base).max(1, keepdims=True) / 127
    np.testing.assert_array_equal(model.base.get_value().codes, np.round(base / scales))
    f = ZERO.value_and_grad(lambda model, x: model(x).sum(), trainable=v1.TRAINABLE)
    loss, grads = jax.jit(f)(model, ZERO.shard_batch(x))
    want = (x @ (np.round(base / scales) * scales)).sum(0)
    np.testing.assert_allclose(grads["gain"][...], want, atol=1e-5)
    np.testing.assert_allclose(loss, want @ v1.values(1, (128,)), atol=1e-4)


@pytest.mark.parametrize(("dtype", "rounded"), [("fp32", jnp.float32), ("bf16", jnp.bfloat16)])
def test_exports_load_and_are_written_as_before(tmp_path, stored, plain, dtype, rounded):
    file = FILES / f"run-{dtype}.safetensors"
    want = jax.tree.map(lambda x: x.astype(rounded).astype(jnp.float32), plain[v1.STEPS][0])
    assert_close(ZERO.load_safetensors(file, v1.tree(9)), want, 1e-6)
    assert main(["export", str(stored / "run"), str(tmp_path / "new"), "--dtype", dtype]) == 0
    assert_close(load_file(tmp_path / "new"), load_file(file), 0)
