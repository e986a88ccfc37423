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
from zeropp_jax._cli import arguments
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


N = 512**2  # The elements of the leaf below, which is computed in bfloat16.
INT8 = 1 + 4 / 256  # Bytes an element, with the scales.
# A device's float32 share of its node's sum, and a number for each zero flag of two shards. Each
# has flags for 64 rows and 512 columns, padded to a multiple of 128.
FLAGGED = 4 * (N / 4 + 2 * 640)
SETUPS = {  # The mesh's replicas, nodes and devices a node, and the number of micro-batches.
    "plain": ((1, 2, 4), 2),
    "replicas": ((2, 2, 2), 1),
    "tied": ((1, 2, 4), 2),
    "small": ((1, 2, 4), 2),
    "undivided": ((1, 3, 2), 2),  # No dimension can be split across the three nodes.
}
STAGES = {
    **{f"stage{n}": dict(stage=n) for n in range(4)},
    "hpZ": dict(stage=3, secondary_partition=True),
    "hpZ-eager": dict(stage=3, secondary_partition=True, accumulate_in_node=False),
}


@pytest.mark.parametrize(
    ("setup", "stage", "recipe", "copies", "buffers"),
    [
        ("plain", "stage0", "unquantized", 2 * N, 4 * N),
        ("plain", "stage1", "paper", 2 * N, 4 * N),
        ("plain", "stage1", "int4-differences", 2 * N, 4 * N),
        ("plain", "stage2", "unquantized", 2 * N, 0),
        ("plain", "stage2", "default", 2 * N, 0),
        ("plain", "stage2", "int2-differences", 2 * N, 0),
        ("plain", "stage3", "unquantized", 2 * N / 8, 0),
        ("plain", "stage3", "paper", INT8 * N / 8, 0),
        ("plain", "hpZ", "unquantized", 2 * N / 4, 4 * N / 4),
        ("plain", "hpZ", "default", INT8 * N / 4, FLAGGED),
        ("plain", "hpZ", "int2-differences", (2 + INT8) * N / 4, FLAGGED),
        ("plain", "hpZ-eager", "paper", INT8 * N / 4, 0),
        ("plain", "hpZ-eager", "int4-differences", (2 + INT8) * N / 4, 0),
        ("replicas", "stage1", "unquantized", 2 * N, 4 * N),
        ("replicas", "stage1", "int4-differences", 2 * N, 4 * N),
        ("replicas", "stage2", "paper", 2 * N, 0),
        ("replicas", "stage3", "default", INT8 * N / 4, 0),
        ("replicas", "hpZ", "default", INT8 * N / 2, 0),
        ("replicas", "hpZ", "int2-differences", (2 + INT8) * N / 2, 0),
        ("tied", "stage2", "default", 2 * N, FLAGGED),
        ("tied", "stage3", "unquantized", 2 * N / 4, 4 * N / 4),
        ("tied", "hpZ", "int2-differences", (2 + INT8) * N / 4, FLAGGED),
        ("small", "stage2", "int4-differences", 2 * N, 4 * N),
        ("small", "stage3", "default", 2 * N, 4 * N),
        ("small", "hpZ", "int4-differences", 2 * N / 4 + 2 * N, 4 * N),
        ("small", "hpZ-eager", "default", 2 * N, 4 * N),
        ("undivided", "stage3", "unquantized", 2 * N / 2, 0),
        ("undivided", "hpZ", "unquantized", 2 * N / 2, 4 * N / 2),
        ("undivided", "hpZ-eager", "default", INT8 * N / 2, 0),
        ("undivided", "hpZ-eager", "int4-differences", (2 + INT8) * N / 2, 0),
    ],
    ids=lambda x: x if isinstance(x, str) else f"{x / N:.2f}",
)
def test_a_leafs_memory_is_the_sum_by_hand_and_its_traffic_the_traced_one(
    setup, stage, recipe, copies, buffers
):
    def loss(w, x):
        x = x.astype(w["w"].dtype) * w["gain"] @ w["w"]
        return (jnp.tanh(x) @ w["w"] if tied else x).astype(jnp.float32).sum()

    (shape, microbatches), tied = SETUPS[setup], setup == "tied"
    mesh = own_mesh(**dict(zip(("replica", "node", "local"), shape, strict=True)))
    params = {
        "w": jax.ShapeDtypeStruct((512, 512), jnp.float32),
        "gain": jax.ShapeDtypeStruct((), jnp.float32),  # So that the backward pass needs `w`.
    }
    x, job = jnp.ones((48, 512)), estimate.Job(N, 512, microbatches=microbatches)
    ((options, bits),) = (
        (options, bits)
        for name, options, bits in estimate.candidates(microbatches)
        if name == recipe
        and {k: v for k, v in options.items() if "quant" not in k} == STAGES[stage]
    )
    options |= dict(compute_dtype=jnp.bfloat16, min_shard_size=2**20 if setup == "small" else 2)
    zero = zpp.Zero(mesh, replica_axis="replica", **options)
    copy = jax.eval_shape(zero.init_weight_copy, params) if bits else None
    report = zero.report(loss, params, x, microbatches=microbatches, weight_copy=copy, refresh=bits)
    plan = estimate.abstract_plan(*shape, **options)
    got = estimate.estimate_leaf(plan, job, bits, (512, 512), tied=tied)

    shards = 1 if stage == "stage0" else {"replicas": 4, "undivided": 2}.get(setup, 8)
    assert got.state_bytes == 3 * got.gradient_bytes == 3 * (report.trained_bytes - 4)
    assert got.gradient_bytes == 4 * N / shards
    for found in got, report:  # The report also counts the scalar.
        memory = found.weight_copy_bytes, found.gradient_buffer_bytes
        assert memory == pytest.approx((copies, buffers), abs=100)
    gain = zero.report(lambda g, x: (g * x).sum(), params["gain"], x, microbatches=microbatches)
    assert got.cross_node_bytes == report.cross_node_bytes - gain.cross_node_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "recipe", "hpz", "microbatches", "tied"),
    [
        ("2x4", "int2-differences", True, 1, 0),
        ("3x2", "g2w1", True, 1, 0),
        ("2x4", "unquantized", False, 2, 256 * 128),
        ("3x2", "unquantized", False, 2, 256 * 128),
    ],
)
def test_the_examples_compiled_step(run, shape, recipe, hpz, microbatches, tied):
    model, mesh = GPT(context=32), mesh_of(shape)
    words = "--nodes", shape[0], "--devices-per-node", shape[2], "--microbatches", microbatches
    result = run("--params", benchmark.size_of(model), "--tied-params", tied, *words, "--json")
    row = row_of(result, recipe, hpz=hpz)
    want = benchmark.compiled_bytes(benchmark.plan_of(row, mesh), model, microbatches)
    assert (row["state_bytes"], row["cross_node_bytes"]) == pytest.approx(want, rel=0.05)


@pytest.mark.quick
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


@pytest.mark.quick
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
@pytest.mark.quick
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
        "amp": {"enabled": True},
    }
    (tmp_path / "ds.json").write_text(json.dumps(content))
    words = *CLUSTER, "--config", tmp_path / "ds.json", "--json"
    assert re.fullmatch("zeropp estimate: error: .*Apex.* pass --ignore amp.\n", run(*words)[2])
    _, out, err = run(*words, "--ignore", "amp")
    result = json.loads(out)
    first = result["plans"][0]
    assert re.fullmatch("zeropp estimate: warning: .*stay sharded.* assumes bfloat16.\n", err, re.S)
    assert (result["microbatches"], first["recipe"], first["replicas"]) == (2, "config", 2)
    assert first["state_bytes"] == first["host_bytes"] == pytest.approx(4 * 70e9 / 32)


@pytest.mark.parametrize(
    ("parse", "texts", "value"),
    [
        (arguments.count, ["1.5B", "1500m", "1.5e9", "1_500_000_000", "1.5 G"], 15 * 10**8),
        (arguments.size, ["80GB", "80gb", "80G", "0.08 TB", "8e10B"], 80 * 10**9),
        (arguments.size, ["16GiB", "16Gi"], 2**34),
        (arguments.rate, ["100Gbit", "100 Gbit/s", "100Gbps", "100Gb/s", "12.5GB/s"], 12.5e9),
    ],
)
@pytest.mark.quick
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
@pytest.mark.quick
def test_bad_input_gets_one_line(run, option, text):
    status, out, err = run(*CLUSTER, option, text)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert option.strip("-") in err
