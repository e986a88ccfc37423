"""`zeropp estimate` against `report`, the compiled example and sums by hand."""

import json
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import estimate as benchmark
import zeropp_jax as zpp
from gpt import GPT
from helpers import mesh_of, own_mesh
from zeropp_jax._cli import quantities
from zeropp_jax._cli.main import main
from zeropp_jax._report import estimate

CLUSTER = "--params", "70B", "--nodes", "8", "--devices-per-node", "8"


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def run(*words):
        try:
            status = main(["estimate", *map(str, words)])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def row_of(result, recipe, stage=3, hpz=True):
    key = lambda x: (x["recipe"], x["stage"], x["secondary_partition"])  # noqa: E731
    return next(x for x in json.loads(result[1])["plans"] if key(x) == (recipe, stage, hpz))


@pytest.mark.parametrize(
    ("shape", "microbatches", "small", "tied", "chosen"),
    [
        ((1, 2, 4), 2, False, False, slice(0, None, 2)),
        ((2, 2, 2), 1, False, False, slice(1, None, 3)),
        ((1, 2, 4), 2, False, True, slice(8, None, 5)),
        ((1, 2, 4), 2, True, False, slice(9, None, 4)),
        ((1, 3, 2), 2, False, False, slice(11, None, 3)),
    ],
    ids=["plain", "replicas", "tied", "small", "undivided"],
)
def test_a_leafs_bytes_are_those_of_report(shape, microbatches, small, tied, chosen):
    def loss(w, x):
        x = x.astype(w["w"].dtype) * w["gain"] @ w["w"]
        return (jnp.tanh(x) @ w["w"] if tied else x).astype(jnp.float32).sum()

    mesh = own_mesh(**dict(zip(("replica", "node", "local"), shape, strict=True)))
    params = {
        "w": jax.ShapeDtypeStruct((512, 512), jnp.float32),
        "gain": jax.ShapeDtypeStruct((), jnp.float32),  # So that the backward pass needs `w`.
    }
    x, job = jnp.ones((48, 512)), estimate.Job(512**2, 512, microbatches=microbatches)
    for _, options, bits in list(estimate.candidates(microbatches))[chosen]:
        options |= dict(compute_dtype=jnp.bfloat16, min_shard_size=2**20 if small else 2)
        zero = zpp.Zero(mesh, replica_axis="replica", **options)
        copy = jax.eval_shape(zero.init_weight_copy, params) if bits else None
        want = zero.report(
            loss, params, x, microbatches=microbatches, weight_copy=copy, refresh=bits
        )
        plan = estimate.abstract_plan(*shape, **options)
        got = estimate.estimate_leaf(plan, job, bits, (512, 512), tied=tied)
        assert got.state_bytes == 3 * got.gradient_bytes == 3 * (want.trained_bytes - 4)
        gain = zero.report(lambda g, x: (g * x).sum(), params["gain"], x, microbatches=microbatches)
        assert got.cross_node_bytes == want.cross_node_bytes - gain.cross_node_bytes, options
        for name in ("weight_copy_bytes", "gradient_buffer_bytes"):
            assert getattr(got, name) == pytest.approx(getattr(want, name), abs=100), options


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "recipe", "hpz", "microbatches", "tied"),
    [
        ("2x4", "int2-differences", True, 1, 0),
        ("2x4", "unquantized", False, 2, 256 * 128),
        ("3x2", "unquantized", False, 2, 256 * 128),
    ],
)
def test_the_examples_compiled_step(run, shape, recipe, hpz, microbatches, tied):
    model, mesh = GPT(context=32), mesh_of(shape)
    words = "--nodes", shape[0], "--devices-per-node", shape[2], "--microbatches", microbatches
    result = run("--params", benchmark.size_of(model), "--tied-params", tied, *words, "--json")
    row = row_of(result, recipe, hpz=hpz)
    want = benchmark.compiled_bytes(benchmark.plan_of(row, mesh), recipe, model, microbatches)
    assert (row["state_bytes"], row["cross_node_bytes"]) == pytest.approx(want, rel=0.05)


def test_a_large_model_by_hand(run):
    result = run(*CLUSTER, "--bandwidth", "100Gbit", "--device-memory", "20GB", "--json")
    plain, default = row_of(result, "unquantized", hpz=False), row_of(result, "default")
    remote, close = 70e9 * 7 / 8, lambda x: pytest.approx(x, rel=0.005)
    assert plain["memory_bytes"] == close(18 * 70e9 / 64)
    assert plain["link_seconds"] == close(48 * remote / 100e9)
    assert default["cross_node_bytes"] == close((8.125 + 4.25) / 8 * remote)
    assert default["memory_bytes"] == close(16 * 70e9 / 64 + 8.125 / 8 * 70e9 / 8)
    assert (plain["fits"], default["fits"]) == (True, False)
    offloaded = row_of(run(*CLUSTER, "--offload", "--json"), "default")
    assert default["memory_bytes"] - offloaded["memory_bytes"] == offloaded["host_bytes"]
    assert (offloaded["host_bytes"], offloaded["fits"]) == (close(8 * 70e9 / 64), None)


def test_nodes_that_do_not_divide_the_width_hold_copies(run):
    words = *CLUSTER, "--nodes", 6, "--json"
    guessed, given = run(*words), run(*words, "--width", 6144)
    assert re.search("6 x 8 devices do not divide a width of 8192.*--width", guessed[2])
    # Of a layer's matrices, six divide only the one that is three widths wide.
    want = 12 * 70e9 * (3 / 12 / 48 + 9 / 12 / 8)
    assert row_of(guessed, "default")["state_bytes"] == pytest.approx(want, rel=0.001)
    assert row_of(given, "default")["state_bytes"] == pytest.approx(12 * 70e9 / 48)
    assert given[2] == ""


def test_the_table_needs_no_device():
    command = [sys.executable, "-m", "zeropp_jax", "estimate", *CLUSTER, "--bandwidth", "100Gbit"]
    command += ["--device-memory", "16GB", "--microbatches", "4"]
    out = subprocess.check_output(command, text=True, env=os.environ | {"JAX_PLATFORMS": "tpu"})
    assert re.search(
        r"^3 \+ hpZ +default +13.1\d GB +61.\d+ GB +94.\d+ GB +7.5\d s +no$", out, re.M
    )
    assert "Activations are not counted" in out
    assert "No plan fits into 16 GB" in out


@pytest.mark.parametrize(("params", "nodes", "local_size"), [(1, 1, 1), ("1T", 1, 7), (9, 999, 3)])
def test_odd_sizes(run, params, nodes, local_size):
    words = "--nodes", nodes, "--devices-per-node", local_size, "--device-memory", "1GB", "--json"
    for row in json.loads(run("--params", params, *words)[1])["plans"]:
        assert (row["cross_node_bytes"] > 0, row["fits"]) == (nodes > 1, params != "1T")


def test_a_config_comes_first_and_sets_the_job(run, tmp_path):
    zero = dict(stage=3, mics_shard_size=32, cpu_offload=True, offload_param={"device": "cpu"})
    content = {
        "zero_optimization": zero,
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "Lion", "params": {"lr": "auto"}},
        "train_batch_size": 128,
        "train_micro_batch_size_per_gpu": 1,
    }
    (tmp_path / "ds.json").write_text(json.dumps(content))
    words = *CLUSTER, "--config", tmp_path / "ds.json", "--json"
    assert re.fullmatch("zeropp estimate: error: .*parameter offload.*\n", run(*words)[2])
    _, out, err = run(*words, "--ignore", "zero_optimization.offload_param")
    result = json.loads(out)
    first = result["plans"][0]
    assert re.fullmatch("zeropp estimate: warning: .* assumes bfloat16.\n", err)
    assert (result["microbatches"], first["recipe"], first["replicas"]) == (2, "config", 2)
    assert first["state_bytes"] == first["host_bytes"] == pytest.approx(4 * 70e9 / 32)


@pytest.mark.parametrize(
    ("parse", "texts", "value"),
    [
        (quantities.count, ["1.5B", "1500m", "1.5e9", "1_500_000_000", "1.5 G"], 15 * 10**8),
        (quantities.size, ["80GB", "80gb", "80G", "0.08 TB", "8e10B"], 80 * 10**9),
        (quantities.size, ["16GiB", "16Gi"], 2**34),
        (quantities.rate, ["100Gbit", "100 Gbit/s", "100Gbps", "100Gb/s", "12.5GB/s"], 12.5e9),
    ],
)
def test_units(parse, texts, value):
    assert {parse(text) for text in texts} == {value}


@pytest.mark.parametrize(
    ("option", "text"),
    [
        *(("--params", x) for x in ("0", "1.5", "70X", "nan", "1e99", "")),
        *(("--bandwidth", x) for x in ("100", "100G", "0Gbit", "fast")),
        *(("--device-memory", x) for x in ("80", "80Gbit", "0GB")),
        ("--nodes", "0"),
        ("--width", "0"),
        ("--microbatches", "1.5"),
        ("--tied-params", "71B"),
        ("--ignore", "amp"),
        ("--config", "absent.json"),
    ],
)
def test_bad_input_gets_one_line(run, option, text):
    status, out, err = run(*CLUSTER, option, text)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert option.strip("-") in err
