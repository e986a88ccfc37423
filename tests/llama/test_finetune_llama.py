"""The Llama example, run as a user runs it."""

import json
import os
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from tensorboardX.proto.event_pb2 import Event

import corpus
import documents
import finetune_llama
import watched_llama
import zeropp_jax as zpp
from commands import on_loopback, zeropp
from helpers import mesh_of
from llama import Llama

pytestmark = pytest.mark.slow
CONTEXT, STEPS = 16, 12


def launch(folder, base, nodes, *options, **variables):
    folder.mkdir(exist_ok=True)
    (folder / "book.txt").write_text(corpus.read_text(None)[: 101 * CONTEXT], "utf-8")
    paths = filter(None, [os.path.dirname(finetune_llama.__file__), os.environ.get("PYTHONPATH")])
    script = watched_llama.__file__, "book.txt", "--model", base, "--context", CONTEXT, *options
    variables["PYTHONPATH"] = os.pathsep.join(paths)
    return zeropp(folder, "launch", "--simulate", nodes, *script, prefix=on_loopback(), **variables)


def steps_of(folder):
    """Each step's rows, from all processes, and its loss. The logs are removed."""
    steps = {}
    for file in sorted(folder.glob("steps*.jsonl")):
        for step, rows, loss in map(json.loads, file.read_text().splitlines()):
            steps[step] = steps.get(step, ([], loss))[0] + rows, loss
        file.unlink()
    return steps


def logged(folder):
    """The scalars in TensorBoard's files: records of a length, a checksum, an event, a checksum."""
    found = {}
    for data in map(Path.read_bytes, sorted(folder.iterdir())):
        while data:
            size = int.from_bytes(data[:8], "little")
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            for x in event.summary.value:
                found.setdefault(x.tag, {})[event.step] = x.simple_value
    return found


def test_a_killed_job_sees_each_row_once_and_has_the_unbroken_runs_losses(tmp_path, base):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    done = launch(whole, base, "2x2")
    assert done.returncode == 0, done.stderr
    want = steps_of(whole)
    rows = documents.read(whole / "book.txt", base, CONTEXT)[0].tokens.tolist()
    assert sorted(row for x, _ in want.values() for row in x) == sorted(rows)
    assert len(want) == STEPS

    options = "--checkpoints", "run", "--save-every", 5
    done = launch(broken, base, "2x2", *options, KILL_AFTER="7", ONCE_THERE_IS="run/5")
    assert done.returncode == 137, done.stderr
    assert not (broken / "finetuned").exists()
    first = {step: x for step, x in steps_of(broken).items() if step <= 5}
    done = launch(broken, base, "2x2", *options)
    assert done.returncode == 0, done.stderr
    second = steps_of(broken)
    assert (min(second), first | second) == (6, want)
    saved = (x / "finetuned/model.safetensors" for x in (whole, broken))
    assert len(set(map(Path.read_bytes, saved))) == 1

    # On one process, it goes on from step 10 with the same rows.
    (broken / "run" / str(STEPS)).rename(tmp_path / "last")
    done = launch(broken, base, "1x2", *options, "--output", "again")
    assert done.returncode == 0, done.stderr
    third = steps_of(broken)
    assert list(third) == [11, 12]
    for step, (rows, loss) in third.items():
        assert (sorted(rows), loss) == (
            sorted(want[step][0]),
            pytest.approx(want[step][1], rel=0.01),
        )


@pytest.mark.parametrize(
    "options", [["--recipe", "g3w1", "--microbatches", 2], ["--lora", 4, "--offload"]]
)
def test_the_saved_model_has_the_loss_that_was_shown(tmp_path, base, options):
    options = *options, "--local-size", 2, "--learning-rate", 0.01, "--tensorboard", "log"
    done = launch(tmp_path, base, "1x4", *options)
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.findall(r"Validation loss .*: ([\d.]+)", done.stdout))
    assert after < before - 0.5
    assert re.search(r"[\d,]+ tokens/s", done.stderr)
    log = logged(tmp_path / "log")
    assert log["loss"] == pytest.approx({step: x[1] for step, x in steps_of(tmp_path).items()})
    assert min(log["tokens_per_second"].values()) > 0

    saved = tmp_path / "finetuned"
    assert sorted(os.listdir(saved)) == sorted(os.listdir(base))
    old, new = (load_file(x / "model.safetensors") for x in (base, saved))
    moved = {name for name in old if not np.array_equal(old[name], new[name])}
    assert moved == {name for name in new if "--lora" not in options or "_proj" in name}
    model, rows = (
        Llama.from_folder(saved, CONTEXT),
        documents.read(tmp_path / "book.txt", base, CONTEXT),
    )
    zero = zpp.Zero(mesh_of("1x1"))
    params = zero.load_safetensors(saved, model.shapes("float32"), source=model.source)
    assert jax.jit(model.loss)(params, rows[1][:]) == pytest.approx(after, rel=3e-3)

    done = launch(tmp_path, base, "1x1")
    assert "finetuned exists, and is not an empty folder" in done.stderr
