"""The GPT example, run as a user runs it, and how it reads text."""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file

import corpus
from commands import on_loopback, started, wait_for
from zeropp_jax._cli.main import main

SCRIPT = Path(corpus.__file__).with_name("train_gpt.py")
TEXT = "Grüße, world.\nA second line.\n"


def run(*args):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
    command = [sys.executable, SCRIPT, *args]
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=400)


@pytest.mark.slow
def test_the_loss_falls_as_it_does_without_quantization():
    losses = {}
    for recipe in ("default", "unquantized"):
        done = run("--recipe", recipe, "--steps", "60", "--layers", "1", "--batch-size", "8")
        assert done.returncode == 0, done.stderr
        assert "2 x 4 simulated CPU devices" in done.stdout
        assert ("int4/128" in done.stdout) == (recipe == "default")
        assert "60/60" in done.stderr
        assert len(done.stdout.split("Sample:")[1]) > 100
        losses[recipe] = float(re.search(r"Validation loss: ([\d.]+)", done.stdout)[1])
    assert losses["default"] < 3.1  # Counting bytes without their context gives 3.2.
    assert losses["default"] == pytest.approx(losses["unquantized"], rel=0.02)


TINY = "--width", "32", "--layers", "1", "--context", "8", "--batch-size", "4", "--save-every", "5"


@pytest.mark.slow
def test_a_checkpoint_resumes_under_weight_differences(tmp_path):
    words = "--layers", "1", "--context", "8", "--sample", "1", "--checkpoints", tmp_path
    assert run(*words, "--steps", "20", "--recipe", "unquantized").returncode == 0
    done = run(*words, "--steps", "40", "--recipe", "int2-differences", "--microbatches", "2")
    assert re.search("after step 20,.*2, summed in each node.*int2/64", done.stdout, re.S), (
        done.stderr
    )
    assert float(re.search(r"Validation loss: ([\d.]+)", done.stdout)[1]) < 3.1
    assert {x.name for x in (tmp_path / "40").iterdir() if x.is_dir()} == {
        "params",
        "opt_state",
        "run",
    }


@pytest.mark.slow
def test_a_preempted_job_saves_and_resumes_where_it_was(tmp_path):
    def latest(folder):
        return max(
            (int(x.name) for x in tmp_path.glob(f"{folder}/*") if x.name.isdigit()), default=0
        )

    def preempt(nodes, after):
        words = ["launch", "--simulate", nodes, SCRIPT, *TINY, "--checkpoints", "run"]
        with started(tmp_path, *words, "--steps", 10**6, prefix=on_loopback()) as launcher:
            wait_for(lambda: latest("run") > after or launcher.poll() is not None, seconds=200)
            launcher.terminate()
            stderr = launcher.communicate(timeout=30)[1]
            assert launcher.returncode == 143, stderr
        output = (tmp_path / "out").read_text()
        assert output.count(f"Preempted: saved step {latest('run')}.") == 1
        return latest("run"), output

    first, output = preempt("2x1", 0)
    assert "2 x 1 simulated CPU devices" in output
    second, output = preempt("1x1", first)
    assert f"Resuming after step {first}," in output

    # Neither run skipped or repeated a batch, or an update.
    rng = np.random.default_rng(0)
    tokens, _ = corpus.split(corpus.read_text(None).encode(), 9)
    list(itertools.islice(corpus.batches(tokens, 4, 9, rng), second))
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        saved = manager.restore(second, args=ocp.args.Composite(run=ocp.args.JsonRestore())).run
    assert saved["data"] == rng.bit_generator.state
    counts = ["export", str(tmp_path / "run"), str(tmp_path / "state"), "--tree", "opt_state"]
    assert main(counts) == 0
    assert load_file(tmp_path / "state")["1/0/count"] == second

    done = run(*TINY, "--width", "64", "--checkpoints", tmp_path / "run")
    assert "error: The checkpoint's width is 32, but this run's is 64" in done.stderr
    (tmp_path / "ds.json").write_text('{"fp16": {"enabled": true}, "optimizer": {"type": "SGD"}}')
    words = "--batch-size", "8", "--deepspeed_config", tmp_path / "ds.json"
    done = run(*TINY, *words, "--checkpoints", tmp_path / "run")
    assert re.search("error: opt_state/.* same kind of optimizer", done.stderr)
    assert latest("run") == second


@pytest.mark.slow
def test_bad_input_gets_one_line(tmp_path):
    (tmp_path / "short one.txt").write_text(TEXT)
    for args, message in [
        ([tmp_path / "missing.txt"], "No such file .*missing.txt"),
        ([tmp_path / "short one.txt"], "needs 660: use a longer text"),
        (["--deepspeed_config", tmp_path / "ds.json"], "cannot read the DeepSpeed config"),
    ]:
        done = run(*args)
        assert done.returncode == 1
        assert re.search(f"^error: .*{message}", done.stderr, re.M)
        assert "Traceback" not in done.stderr


@pytest.mark.quick
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_reads_alike_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding=encoding, newline=newline)
    assert corpus.read_text(tmp_path / "text") == TEXT


@pytest.mark.quick
@pytest.mark.parametrize("data", [TEXT.encode("latin-1"), "Текст и код".encode("utf-16-le")])
def test_other_encodings_are_refused(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(ValueError, match="not UTF-8"):
        corpus.read_text(tmp_path / "text")


@pytest.mark.slow
def test_a_deepspeed_config_gives_the_plan_the_batch_and_the_precision(tmp_path):
    content = {
        "zero_optimization": {"stage": 2, "cpu_offload": True},
        "fp16": {"enabled": True, "initial_scale_power": 10},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}},
        "train_batch_size": "auto",
        "gradient_accumulation_steps": 2,
    }
    (tmp_path / "ds.json").write_text(json.dumps(content))
    words = "--width", "32", "--layers", "1", "--context", "8", "--steps", "40"
    done = run(*words, "--deepspeed_config", tmp_path / "ds.json")
    assert re.search(r"ZeRO stage 2 .*micro-batches +2,", done.stdout, re.S), done.stderr
    assert float(re.search(r"Validation loss: ([\d.]+)", done.stdout)[1]) < 3.5
