"""`zeropp export`, read back with the safetensors library."""

import os
import re
import shutil
import signal
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training import train_state
from safetensors.numpy import load_file

import zeropp_jax as zpp
from commands import environment, refusal, zeropp
from helpers import mesh_of, normal
from zeropp_jax._cli import files
from zeropp_jax._cli.checkpoints import selection
from zeropp_jax._cli.checkpoints.orbax_reader import Stored
from zeropp_jax._cli.main import main
from zeropp_jax._pytree.tree import path_name

WEIGHTS = normal({"embed": (50, 24), "layers": [{"w": (24, 48)}, {"w": (48, 7)}], "scale": ()})
FLAT = {"embed": WEIGHTS["embed"], "scale": WEIGHTS["scale"]} | {
    f"layers/{i}/w": layer["w"] for i, layer in enumerate(WEIGHTS["layers"])
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Whole checkpoints of steps 9 and 10, and a save of step 11 that never finished."""
    folder = tmp_path_factory.mktemp("run")
    zero = zpp.Zero(mesh_of("2x4"))
    with ocp.CheckpointManager(folder) as manager:
        for step, weights in [(9, optax.tree.zeros_like(WEIGHTS)), (10, WEIGHTS)]:
            params = zero.shard_params(weights)
            items = dict(params=params, opt_state=zero.shard_optimizer(optax.adam(1)).init(params))
            saves = {name: ocp.args.StandardSave(tree) for name, tree in items.items()}
            manager.save(step, args=ocp.args.Composite(**saves, run=ocp.args.JsonSave({})))
    shutil.copytree(folder / "9", folder / "11.orbax-checkpoint-tmp")
    return folder


@pytest.fixture
def out(tmp_path):
    (tmp_path / "exports").mkdir()
    return tmp_path / "exports/my model.safetensors"


def saved(path, tree):
    with ocp.StandardCheckpointer() as writer:
        writer.save(path, tree)
    return path


def export(checkpoint, out, *options):
    assert main(["export", str(checkpoint), str(out), *options]) == 0
    return load_file(out)


def assert_same(got, want):
    assert set(got) == set(want)
    for name, value in want.items():
        np.testing.assert_array_equal(got[name], value, strict=True)


def test_the_latest_whole_step_on_a_machine_without_the_mesh(tmp_path, run, out):
    done = zeropp(tmp_path, "export", os.path.relpath(run, tmp_path), out, JAX_PLATFORMS="cuda")
    assert (done.returncode, done.stderr) == (0, "")
    assert (
        done.stdout
        == f"Wrote 2,689 values in 4 tensors from {run}/10 to {out}\nLeft out: opt_state\n"
    )
    assert_same(load_file(out), FLAT)
    assert os.listdir(out.parent) == [out.name]


@pytest.mark.parametrize("inside", ["10", "10/params"])
def test_bfloat16_from_a_step_or_an_item(run, out, inside):
    want = {name: np.asarray(jnp.asarray(x).astype(jnp.bfloat16)) for name, x in FLAT.items()}
    assert_same(export(run / inside, out, "--dtype", "bf16"), want)


ONE = np.ones(3, np.float32)
MOMENTS = optax.adam(1).init({"params": {"w": ONE}})
W, STATS, KEY = {"w": ONE}, {"m": ONE}, np.zeros(2, np.uint32)
BOTH = ["params/w", "batch_stats/m"]
ADAM = optax.adam(1).init(W)


@pytest.mark.parametrize(
    ("tree", "options", "names"),
    [
        ({"params": {"w": ONE}, "batch_stats": {"m": ONE}}, [], ["params/w", "batch_stats/m"]),
        ({"params": {"w": ONE}, "opt_state": MOMENTS, "step": 3}, [], ["w"]),
        ({"params": {"mu": ONE}, "state": optax.lion(1).init({"mu": ONE})}, [], ["mu"]),
        ({"params": {"mu": ONE}, "batch_stats": {"m": ONE}}, [], ["params/mu", "batch_stats/m"]),
        ({"model": {"params": {"w": ONE}, "opt_state": MOMENTS}}, [], ["w"]),
        ({"state": {"params": {"w": ONE}, "opt_state": MOMENTS}}, [], ["w"]),
        ({"ema": {"a": ONE}, "ema2": {"b": ONE}, "opt": MOMENTS}, ["--tree", "ema"], ["a"]),
        ({"a": {"w": ONE, "gap": None}, "nu": ONE}, ["--tree", "/"], ["a/w", "nu"]),
        ({"params": W, "batch_stats": STATS, "opt_state": ADAM, "step": 3, "rng": KEY}, [], BOTH),
        ({"state": {"params": W, "opt_state": ADAM}, "batch_stats": STATS}, [], BOTH),
        (({"params": W, "batch_stats": STATS}, ADAM, 3), [], BOTH),
        ({"params": W, "ema": W}, [], ["params/w", "ema/w"]),
        ({"params": W, "ema_params": W, "tx": ADAM}, [], ["w"]),
        ({"params": {"opt": W, "a": {"nu": ONE}}, "o": ADAM}, [], ["opt/w", "a/nu"]),
        ({"params": W, "tx": ({"own": W}, ADAM)}, [], ["w"]),
        (
            {"a": {"p": W}, "b": {"p": STATS}, "c": ADAM},
            ["--tree", "a/p", "--tree", "b/p"],
            ["a/p/w", "b/p/m"],
        ),
    ],
)
def test_which_tree_is_written(tmp_path, out, tree, options, names):
    assert_same(export(saved(tmp_path / "c", tree), out, *options), dict.fromkeys(names, ONE))


OPTIMIZERS = {
    "momentum": optax.sgd(1, 0.9),
    "schedule": optax.sgd(lambda _: 1),
    "lion": optax.scale_by_lion(),
    "adafactor": optax.adafactor(1, min_dim_size_to_factor=2),
    "rmsprop": optax.rmsprop(1),
    "lbfgs": optax.lbfgs(),
    "muon": optax.contrib.muon(1),
    "accumulated": optax.MultiSteps(optax.sgd(1), 2),
    "injected": optax.inject_hyperparams(optax.sgd)(1.0),
    "loss scale": zpp.dynamic_loss_scale(optax.sgd(1)),
}


def chosen(tree):
    """The default trees, for a checkpoint that need not be written."""
    leaves = jax.tree.leaves_with_path(jax.eval_shape(lambda: tree))
    arrays = [Stored(path_name(keys), x.shape, x.dtype, "", 0) for keys, x in leaves]
    return selection.model_trees(arrays)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_state_is_known_under_any_name(name):
    state = jax.eval_shape(OPTIMIZERS[name].init, WEIGHTS)
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state)
    assert chosen((WEIGHTS, state)) == ["0"]
    assert chosen({"net": WEIGHTS, "state": state, "step": 1}) == ["net"]
    assert chosen({"weights": WEIGHTS, "state": STATS, "tx": state}) == ["weights", "state"]


def test_the_state_of_16_bit_weights_is_optimizer_state():
    half = {"w": jnp.ones((8, 8), jnp.bfloat16)}
    for tx in (optax.sgd(1), optax.adam(1)):
        assert chosen((half, zpp.Zero(mesh_of("1x1")).shard_optimizer(tx).init(half))) == ["0"]


def test_flax_containers_and_trained_scalars():
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    for tx in (optax.sgd(1), optax.adam(1)):
        assert chosen(nnx.state((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))) == ["0"]
    state = train_state.TrainState.create(apply_fn=None, params=WEIGHTS, tx=optax.lion(1))
    assert chosen({"run": state, "losses": ONE}) == ["run/params"]
    trained = {"params": W, "temperature": 1.0}
    assert chosen(trained | {"o": optax.adam(1).init(trained), "loss": 2.0}) == [*trained]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("tree", "reason"),
    [
        (ADAM[0], "all of it looks like optimizer state"),
        (optax.sgd(1, 0.9).init(W), "0 looks like optimizer state"),
        ((W, STATS, ADAM), "no one tree named params"),
        ({"params": W, "velocity": W}, "velocity is shaped like params"),
        ((WEIGHTS, (WEIGHTS, WEIGHTS)), "1 is shaped like 0"),
        ({"opt": STATS, "head": W}, "opt seems to hold both"),
        ({"prior": {"mu": ONE, "nu": ONE}, "head": W}, "prior seems to hold both"),
        ({x: {"params": W, "opt_state": ADAM} for x in "gd"}, "no one tree named params"),
    ],
)
def test_what_may_be_either_is_refused(tree, reason):
    with pytest.raises(selection.Unclear, match=reason):
        chosen(tree)


def test_model_state_in_an_item_of_its_own_is_kept(tmp_path, capfd, out):
    items = {"params": W, "batch_stats": STATS, "opt_state": ADAM}
    with ocp.CheckpointManager(tmp_path / "c") as manager:
        saves = {name: ocp.args.StandardSave(tree) for name, tree in items.items()}
        manager.save(0, args=ocp.args.Composite(**saves))
    assert_same(export(tmp_path / "c", out), dict.fromkeys(BOTH, ONE))
    assert capfd.readouterr().out.endswith("Left out: opt_state\n")


def test_an_item_named_model_may_hold_its_optimizer_too(tmp_path, out):
    items = {"model": {"params": {"w": ONE}, "opt_state": MOMENTS}, "extra": {"x": ONE}}
    with ocp.CheckpointManager(tmp_path / "c") as manager:
        saves = {name: ocp.args.StandardSave(tree) for name, tree in items.items()}
        manager.save(0, args=ocp.args.Composite(**saves))
    assert_same(export(tmp_path / "c", out), {"w": ONE})


def test_only_floating_point_is_cast_and_ties_keep_both_names(tmp_path, out):
    half = jnp.asarray(ONE, jnp.bfloat16)
    others = {"mask": np.array([True, False, True]), "count": np.arange(3, dtype=np.int64)}
    got = export(saved(tmp_path / "c", others | {"embed": half, "head": half}), out)
    assert_same(got, others | {"embed": ONE, "head": ONE})


def test_bad_input_gets_one_line_and_no_file(tmp_path, capfd, run, out):
    for checkpoint, options, message in [
        (tmp_path / "nowhere", [], "there is no checkpoint folder"),
        (out.parent, [], "holds no whole Orbax checkpoint"),
        (run / "11.orbax-checkpoint-tmp", [], "never finished"),
        (run / "11.orbax-checkpoint-tmp/params", [], "never finished"),
        (run, ["--tree", "param"], "no arrays in 'param': it has opt_state, params"),
        (run, ["--dtype", "int8"], "invalid choice"),
        (
            saved(tmp_path / "three", (W, STATS, optax.sgd(1, 0.9).init(W))),
            [],
            "--tree, from 0, 1, 2",
        ),
        (saved(tmp_path / "int4", {"z": ONE.astype(jnp.int4)}), [], "cannot hold the int4 array z"),
    ]:
        assert message in refusal(capfd, "export", checkpoint, out, *options)
    assert "no folder" in refusal(capfd, "export", run, out.parent / "a/b")
    assert "not a regular file" in refusal(capfd, "export", run, out.parent, "--force")
    assert os.listdir(out.parent) == []


@pytest.fixture(params=["nameless", "named"])
def either_kind_of_partial_file(request, monkeypatch):
    if request.param == "named":
        monkeypatch.setattr(files, "_nameless", lambda folder: None)


@pytest.mark.usefixtures("either_kind_of_partial_file")
def test_an_existing_file_survives_all_but_a_whole_forced_export(tmp_path, capfd, run, out):
    out.write_text("precious")
    assert re.search("exists.*--force", refusal(capfd, "export", run, out))
    damaged = saved(tmp_path / "damaged", normal({"w": (1024, 1024)}))
    os.truncate(max(damaged.rglob("d/*"), key=os.path.getsize), 1000)
    assert "may be damaged" in refusal(capfd, "export", damaged, out, "--force")
    assert (os.listdir(out.parent), out.read_text()) == ([out.name], "precious")
    assert_same(export(run, out, "--force"), FLAT)
    assert os.listdir(out.parent) == [out.name]


@pytest.mark.quick
@pytest.mark.usefixtures("either_kind_of_partial_file")
def test_a_file_that_appears_meanwhile_is_kept(out):
    with pytest.raises(ValueError, match="exists"), files.new_file(out, overwrite=False):
        out.write_text("precious")
    assert (os.listdir(out.parent), out.read_text()) == ([out.name], "precious")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has files without a name")
def test_sigkill_leaves_no_partial_file(tmp_path, out):
    code = """if True:
        import os, pathlib, sys
        from zeropp_jax._cli.files import new_file
        with new_file(pathlib.Path(sys.argv[1]), False) as file:
            file.write(bytes(10**6))
            os.kill(os.getpid(), 9)"""
    done = subprocess.run([sys.executable, "-c", code, out], env=environment(tmp_path))
    assert (done.returncode, os.listdir(out.parent)) == (-signal.SIGKILL, [])


def test_each_large_tensor_is_dropped_before_the_next_is_read(tmp_path, out, monkeypatch):
    tree = {f"w{i}": np.full(5 * 2**20, i, np.float32) for i in range(3)}
    saved(tmp_path / "c", tree)
    restore, seen, held = ocp.PyTreeCheckpointer.restore, [], []

    def watched(*args):
        restored = restore(*args)
        seen.extend(weakref.ref(x) for x in restored.values() if isinstance(x, np.ndarray))
        held.append(sum(ref() is not None for ref in seen))
        return restored

    monkeypatch.setattr(ocp.PyTreeCheckpointer, "restore", watched)
    assert_same(export(tmp_path / "c", out), tree)
    assert held == [1, 1, 1]
