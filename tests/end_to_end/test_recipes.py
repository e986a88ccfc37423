"""The gradient recipes' errors, and the benchmark that trains under each recipe."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import scipy.stats

import convergence
import gradient_error
import zeropp_jax as zpp
from helpers import mesh_of, normal, relative_error, sharded_step
from lib import convergence_results

HADAMARD8, HADAMARD4 = zpp.Codec(8, 128, hadamard=True), zpp.Codec(4, 128, hadamard=True)


def test_a_plans_default_copes_with_columns_of_any_scale():
    """Each device's row selects its own term of the gradient."""

    def loss(w, batch):
        return (batch[0] @ w * batch[1]).sum()

    terms = gradient_error.gaussian_gradients()
    batch = np.tile(np.eye(256, dtype=np.float32), (8, 1)), np.concatenate(terms)
    errors = {}
    for recipe in (True, "paper"):
        zero = zpp.Zero(mesh_of(), quantized_gradients=recipe)
        errors[recipe] = relative_error(sharded_step(zero, loss, terms[0], batch)[1], terms.sum(0))
    assert errors[True] < min(0.17, errors["paper"] / 2)


def test_names_stand_for_their_codecs():
    terms, int4 = normal((8, 8, 2048)), zpp.Codec(4, 2048)
    assert gradient_error.error(terms, "paper") == gradient_error.error(terms, (int4, int4))
    assert gradient_error.error(terms, "hadamard") == gradient_error.error(
        terms, (HADAMARD8, HADAMARD4)
    )


@pytest.mark.parametrize(
    ("codecs", "most"),
    [
        ((HADAMARD8, None), 0.01),
        ((None, HADAMARD4), 0.13),
        ((HADAMARD8, zpp.Codec(4, 128)), 0.13),
        ((zpp.Codec(8, 128), HADAMARD4), 0.13),
        ((zpp.Codec(8, 32, hadamard=True), HADAMARD4), 0.13),
    ],
    ids=str,
)
def test_each_hop_may_have_the_transform_or_not(codecs, most):
    assert 0.001 < gradient_error.error(normal((8, 16, 300)), codecs) < most


def test_a_mean_does_not_become_an_outlier():
    assert gradient_error.error(1 + normal((8, 8, 512)), "hadamard") < 0.08  # Without signs, 0.1.


@pytest.mark.parametrize("width", [48, 128])
def test_a_tables_unused_rows_get_no_gradient(width):
    def loss(table, tokens):
        return jax.numpy.sin(table[tokens]).sum()

    zero = zpp.Zero.plus_plus(mesh_of("2x2"), min_shard_size=0)
    table, tokens = normal((67, width)), np.arange(0, 64, 2)
    _, got = sharded_step(zero, loss, table, tokens)
    assert np.flatnonzero(got.any(axis=1)).tolist() == tokens.tolist()


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_gradient_is_transformed_once_and_back_once(microbatches):
    zero, w = zpp.Zero.plus_plus(mesh_of()), normal((128, 128))
    step = zero.value_and_grad(lambda w, x: (x @ w).sum(), microbatches=microbatches)
    assert jax.jit(step).lower(w, w).as_text().count("precision = [HIGHEST") == 2


@pytest.mark.slow
def test_on_gpt2s_gradients_the_default_halves_the_papers_error():
    for terms in gradient_error.gpt2_gradients("distilbert/distilgpt2").values():
        assert gradient_error.error(terms, "hadamard") <= gradient_error.error(terms, "paper") / 2


def test_gaps_are_paired_by_seed_and_have_students_interval():
    losses = {"unquantized": [1.0, 2.0, 4.0], "default": [1.01, 2.04, 4.12]}
    runs = {name: [dict(validation=x, bits=1) for x in own] for name, own in losses.items()}
    low, high = scipy.stats.ttest_1samp([1, 2, 3], 0).confidence_interval()
    assert f"| +2.00 ± {(high - low) / 2:.2f} | +1.00 to +3.00 |" in convergence_results.table(runs)


@pytest.mark.parametrize("content", ["", '{"validation": 1.', "[]", '{"conditions": {}}'])
def test_a_damaged_run_is_refused(tmp_path, content):
    (tmp_path / "run").write_text(content)
    with pytest.raises(ValueError, match="not a finished run"):
        convergence.read(tmp_path / "run", {"steps": 5})


@pytest.mark.parametrize("loss", [None, float("nan"), "1.5"])
def test_a_run_needs_a_finite_loss(tmp_path, loss):
    run = dict(validation=1.5, training=[2.0], parameters=9, step_bytes=9, bits=8, conditions={})
    convergence.write(tmp_path / "run", run)
    assert convergence.read(tmp_path / "run", {}) == run
    convergence.write(tmp_path / "run", run | {"validation": loss})
    with pytest.raises(ValueError, match="not a finished run"):
        convergence.read(tmp_path / "run", {})


@pytest.mark.slow
def test_the_convergence_benchmark_resumes(tmp_path):
    def run(*args):
        tiny = "--layers 1 --local-size 1 --context 8 --steps 20 --validation-batches 1".split()
        recipes = "--recipes", "unquantized", "int4-differences"
        command = [sys.executable, convergence.__file__, "--folder", tmp_path, *tiny, *recipes]
        env = os.environ | {"JAX_PLATFORMS": "cpu"}
        return subprocess.run(
            [*command, *args], capture_output=True, text=True, env=env, timeout=400
        )

    first = run("--seeds", "2")
    assert first.returncode == 0, first.stderr
    losses = [json.loads(x.read_text())["validation"] for x in sorted(tmp_path.glob("*seed1*"))]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
    assert losses[0] < 4  # Guessing gives 5.5.
    (tmp_path / "unquantized.seed1.json").unlink()
    second = run("--seeds", "2")
    assert (second.stdout, second.stderr.count("Training")) == (first.stdout, 1)
    assert "has steps=20, not 30: name another --folder" in run("--steps", "30").stderr
