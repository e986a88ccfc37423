"""A trainer's checkpoints: what resumes from them, and what is refused."""

import os
import shutil
import signal
import subprocess
import sys

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file

import zeropp_jax as zpp
from helpers import assert_close, mesh_of, normal
from training import ADAMW, MASK, PARAMS, batch, compilations, loss_fn, losses_of, trained
from zeropp_jax._cli.main import main

BATCHES = [batch(i) for i in range(4)]
ZERO = zpp.Zero(mesh_of("2x2"))
TRAINER = ZERO.trainer(loss_fn, ADAMW)


def moments(state):
    return [optax.tree.get(jax.device_get(state.opt_state), name) for name in ("mu", "nu")]


def cast(tree, dtype):
    return jax.tree.map(lambda x: np.asarray(x).astype(dtype), tree)


def steps_in(folder):
    return sorted(int(x) for x in os.listdir(folder))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A folder with step 2 of a run, and the losses of all four."""
    folder, rng = tmp_path_factory.mktemp("run"), np.random.default_rng(3)
    state, first = trained(TRAINER, TRAINER.restore(folder, PARAMS), BATCHES[:2])
    rng.random(5)
    TRAINER.save(folder, state, data=rng, settings={"shape": (1, 2)})
    return folder, losses_of(first + trained(TRAINER, state, BATCHES[2:])[1])


def test_a_run_resumes_exactly_and_opens_with_plain_orbax(run, tmp_path):
    (folder, losses), rng = run, np.random.default_rng()
    state = TRAINER.restore(folder, ZERO.abstract(PARAMS), data=rng, settings={"shape": (1, 2)})
    assert (state.step, rng.random()) == (2, np.random.default_rng(3).random(6)[-1])
    with ocp.StandardCheckpointer() as reader:
        assert_close(reader.restore(folder / "2/params", PARAMS), state.params, 0)
        assert_close(reader.restore(folder / "2/opt_state", ADAMW.init(PARAMS)), state.opt_state, 0)
    assert main(["export", str(folder), str(tmp_path / "w")]) == 0
    assert_close(load_file(tmp_path / "w"), state.params, 0)
    with compilations() as compiled:
        assert losses_of(trained(TRAINER, state, BATCHES[2:])[1]) == losses[2:]
    assert not compiled


@pytest.mark.parametrize(
    ("zero", "offload", "tolerance"),
    [
        (zpp.Zero(mesh_of("3x2"), stage=1), True, 1e-5),
        pytest.param(
            zpp.Zero.from_recipe(mesh_of("2x4"), "g3w1", compute_dtype=jnp.float16),
            False,
            3e-3,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_run_resumes_under_another_plan(run, zero, offload, tolerance):
    trainer = zero.trainer(loss_fn, ADAMW, offload=offload)
    state = trainer.restore(run[0], trainer.init(normal(jax.tree.map(np.shape, PARAMS), 5)))
    assert_close(moments(state), moments(TRAINER.restore(run[0], PARAMS)), 0)
    moment = optax.tree.get(state.opt_state, "mu")["last"]
    assert moment.sharding.memory_kind == ("pinned_host" if offload else "device")
    history = trained(trainer, state, BATCHES[2:])[1]
    np.testing.assert_allclose(losses_of(history), run[1][2:], rtol=tolerance)


def trainer_in(compute):
    return zpp.Zero(mesh_of("2x2"), compute_dtype=compute).trainer(loss_fn, ADAMW, trainable=MASK)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (("float16", "float16"), ("bfloat16", "bfloat16")),
        pytest.param(("float16", "float32"), ("bfloat16", "float32"), marks=pytest.mark.slow),
        pytest.param(("bfloat16", "float32"), ("float16", "float16"), marks=pytest.mark.slow),
        pytest.param(("float16", "float16"), ("float16", "float32"), marks=pytest.mark.slow),
    ],
    ids="-".join,
)
def test_another_precision_keeps_every_moment_and_master(tmp_path, before, after):
    """Each pair is the compute dtype, and that of the parameters."""

    def masters(state, dtype):
        found = state.params if dtype == "float32" else state.opt_state.masters[dtype]
        return {name: np.asarray(found[name]) for name in ("last", "gain")}

    old, new = trainer_in(before[0]), trainer_in(after[0])
    saved, history = trained(old, old.init(cast(PARAMS, before[1])), [batch(0), batch(1, 24)])
    old.save(tmp_path, saved)
    state = new.restore(tmp_path, cast(PARAMS, after[1]))
    assert_close(moments(state), moments(saved), 0)
    assert_close(masters(state, after[1]), masters(saved, before[1]), 0)
    assert_close(state.params["last"], masters(saved, before[1])["last"].astype(after[1]), 0)
    assert_close(state.params["first"], cast(saved.params["first"], after[1]), 0)
    if after[0] == "float16":
        assert state.opt_state.clean_steps == (2 if before[0] == "float16" else 0)
    assert new.step(state, batch(0))[1]["loss"] < history[0]["loss"]


def test_odd_trees_and_the_count_of_skipped_steps(tmp_path):
    trainer = ZERO.trainer(lambda w, x: (x @ w).mean(), optax.sgd(0.1))  # It has no state.
    w = PARAMS["first"]
    state, _ = trainer.step(trainer.init(w), np.full((4, 128), np.nan, np.float32))
    trainer.save(tmp_path / "bare", state)
    state = trainer.restore(tmp_path / "bare", 0 * w)
    assert_close(state.params, w, 0)
    assert trainer.step(state, np.ones((4, 128), np.float32))[1]["skipped_steps"] == 1

    params = PARAMS | {"empty": np.zeros((0, 4), np.float32), "ids": np.arange(8, dtype=np.int32)}
    mask = MASK | {"empty": True, "ids": False}
    params, trainer = (
        ZERO.quantize_frozen(params, mask),
        ZERO.trainer(loss_fn, ADAMW, trainable=mask),
    )
    trainer.save(tmp_path / "odd", trainer.init(params))
    assert_close(trainer.restore(tmp_path / "odd", ZERO.abstract(params)).params, params, 0)


def test_periodic_saves_keep_the_latest_and_overwrite_nothing(tmp_path):
    state = TRAINER.init(PARAMS)
    for _ in range(7):
        state, _ = TRAINER.step(state, BATCHES[0])
        TRAINER.save(tmp_path, state, every=2, keep=2)
    assert ZERO.trainer(loss_fn, ADAMW).restore(tmp_path, PARAMS).step == 6  # It waits for that.
    TRAINER.save(tmp_path, state)
    TRAINER.save(tmp_path, state)
    assert steps_in(tmp_path) == [4, 6, 7]
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert TRAINER.restore(tmp_path, PARAMS, step=6).step == 6
    for other in TRAINER.init(PARAMS), state.replace(params=PARAMS):
        with pytest.raises(ValueError, match="has a checkpoint of step 7"):
            ZERO.trainer(loss_fn, ADAMW).save(tmp_path, other, every=100)
    state.params["gain"] += 1
    with pytest.raises(ValueError, match="remove its folder"):
        TRAINER.save(tmp_path, state)
    shutil.rmtree(tmp_path / "7")
    TRAINER.save(tmp_path, state)
    assert_close(TRAINER.restore(tmp_path, PARAMS).params, state.params, 0)


def test_numbers_that_are_set_by_hand_are_kept_and_compile_nothing(tmp_path):
    def loss(params, x):
        return (x @ params["w"]).reshape(params["parts"], -1).sum() * params["gain"]

    params, x = {"w": PARAMS["first"], "parts": 2, "gain": 2.0}, np.ones((4, 128), np.float32)
    trainer = ZERO.trainer(loss, optax.inject_hyperparams(optax.sgd)(0.0))
    state, _ = trainer.step(trainer.init(params), x)
    opt_state = optax.tree.set(state.opt_state, learning_rate=0.5)
    state = state.replace(params=params, opt_state=opt_state)
    trainer.save(tmp_path, state)
    for start in trainer.restore(tmp_path, params), state:
        with compilations() as compiled:
            new, _ = trainer.step(start, x)
        assert not compiled
        assert_close(new.params["w"], params["w"] - 0.5 * 4 * 2)


def test_what_would_be_stored_or_read_wrongly_is_refused(tmp_path):
    w = np.full(8, 1e6, np.float32)
    with pytest.raises(ValueError, match=r"two arrays as a\.b"):
        TRAINER.save(tmp_path, TRAINER.init({"a.b": w, "a": {"b": w}}))
    TRAINER.save(tmp_path, TRAINER.init({"w": w}))
    with pytest.raises(ValueError, match="params/w is too large for float16"):
        TRAINER.restore(tmp_path, {"w": np.zeros(8, np.float16)})


def test_sigterm_saves_the_step_and_the_position(tmp_path):
    def rows():
        return iter(grain.MapDataset.range(4).shuffle(seed=1).to_iter_dataset())

    state, data, seen = TRAINER.init(PARAMS), rows(), []
    with pytest.raises(zpp.Preempted) as caught:  # noqa: PT012
        for i in data:
            state, _ = TRAINER.step(state, BATCHES[i])
            seen.append(i)
            if state.step == 3:
                signal.raise_signal(signal.SIGTERM)
            TRAINER.save(tmp_path, state, data=data, every=100)
    assert (caught.value.code, caught.value.step, steps_in(tmp_path)) == (143, 3, [3])
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert_close(TRAINER.restore(tmp_path, PARAMS, data=(data := rows())).params, state.params, 0)
    assert [*seen, *data] == list(rows())


@pytest.mark.slow
def test_a_script_that_ends_finishes_its_save(tmp_path):
    code = """if True:
        import sys, numpy as np, optax, zeropp_jax as zpp
        trainer = zpp.Zero(zpp.make_mesh()).trainer(lambda w, x: (x @ w).sum(), optax.adam(0.1))
        state, _ = trainer.step(trainer.init(np.ones((2048, 2048))), np.ones((8, 2048)))
        trainer.save(sys.argv[1], state, every=1)
    """
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, timeout=100)
    assert os.listdir(tmp_path) == ["1"]


def test_what_does_not_fit_is_refused(run, tmp_path):
    folder, iterator = run[0], iter(grain.MapDataset.range(4).to_iter_dataset())
    for trainer, like, options, message in [
        (TRAINER, PARAMS | {"gain": np.ones(3)}, {}, r"params/gain is floats of shape \(128,\) in"),
        (TRAINER, PARAMS | {"new": np.ones(3)}, {}, "params/new is missing in the checkpoint"),
        (TRAINER, PARAMS | {"gain": None}, {}, "params/gain .* but missing in this run"),
        (ZERO.trainer(loss_fn, optax.sgd(1)), PARAMS, {}, "same kind of optimizer"),
        (ZERO.trainer(loss_fn, ADAMW, trainable=MASK), PARAMS, {}, "mu/first .* same trainable="),
        (TRAINER, PARAMS, dict(settings={"shape": 3}), r"shape is \[1, 2\], but this run's is 3"),
        (TRAINER, PARAMS, dict(step=3), r"no checkpoint of step 3, only \[2\]"),
        (TRAINER, PARAMS, dict(data=[1]), r"data=\[1\] is not valid"),
        (TRAINER, PARAMS, dict(data=iterator), "position does not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer.restore(folder, like, **options)
    with pytest.raises(ValueError, match="is one checkpoint"):
        TRAINER.restore(folder / "2", PARAMS)
    with pytest.raises(ValueError, match="no values to start from"):
        TRAINER.restore(tmp_path / "nothing", ZERO.abstract(PARAMS))
    assert os.listdir(tmp_path) == []
