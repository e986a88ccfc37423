"""The code in the docs and docstrings runs, and the reference names all that is public."""

import doctest
import inspect
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import pallas_kernels
import zeropp_jax as zpp
from helpers import relative_error
from zeropp_jax._cli.main import main

ROOT = Path(__file__).parents[2]
PACKAGES = pallas_kernels, zpp


def run_page(name):
    code = re.findall(r"```python\n(.*?)```", (ROOT / name).read_text("utf-8"), re.S)
    variables = {}
    exec("\n".join(code), variables)
    return variables


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/usage.md", "docs/differences.md", "docs/deepspeed.md", "docs/float16.md"],
)
def test_a_pages_model_trains(page):
    variables = run_page(page)
    loss_fn, params, batch = (variables[name] for name in ("loss_fn", "params", "batch"))
    assert 0 < loss_fn(params, batch) < variables["loss"]  # The last step lowered its own loss.


def test_the_micro_batch_page_gives_the_whole_batchs_mean():
    page = run_page("docs/microbatches.md")
    assert relative_error(page["loss"], page["loss_fn"](page["w"], page["batch"])) < 1e-3
    assert page["average"].shape == (256,)


def test_the_memory_page_offloads():
    assert run_page("docs/memory.md")["opt_state"][0].nu.sharding.memory_kind == "pinned_host"


def test_the_nnx_model_trains():
    losses = run_page("docs/models.md")["losses"]
    assert 0 < losses[-1] < losses[0]


def test_the_fine_tuning_page_trains_its_adapters(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = run_page("docs/finetuning.md")
    params, batch, loss_fn = (variables[name] for name in ("params", "batch", "loss_fn"))
    assert 0 < jax.jit(variables["zero"].wrap(loss_fn))(params, batch) < variables["loss"]


def test_the_code_for_a_users_own_mesh():
    page = run_page("docs/meshes.md")
    assert page["grads"]["up"].sharding.spec == jax.P(("local", "node"), "model")
    w, x, loss = page["w"], page["x"], page["own_loss"]
    assert relative_error(page["gradient"], jax.grad(loss)(w, x)) < 0.02
    assert loss(page["new_w"], x) < loss(w, x)


def test_the_overlap_pages_step_takes_its_options():
    assert run_page("docs/overlap.md")["step"](1.0, 1.0) is None


def test_the_code_for_several_hosts_runs_alone_too():
    assert run_page("docs/hosts.md")["batch"].addressable_shards[0].data.shape == (4, 256)


def test_the_checkpoint_page_restores_under_another_plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = run_page("docs/checkpoints.md")
    restored = variables["restored"].params["w"]
    np.testing.assert_array_equal(restored, variables["params"]["w"])
    assert restored.sharding.mesh == variables["other"].mesh


@pytest.mark.parametrize("command", ["launch", "check", "ssh", "hostfile", "estimate", "export"])
def test_the_command_reference_names_every_option(capsys, command):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    options = re.findall(r"--[\w-]+", capsys.readouterr().out)
    page = (ROOT / "docs/commands.md").read_text("utf-8")
    section = page.split(f"## `zeropp {command} ")[1].split("\n## ")[0]
    assert {f"--{x[2:].replace('-', '_')}" for x in options} - {"--help"} <= set(
        re.findall(r"--\w+", section)
    )


def test_the_references_example():
    x = run_page("docs/api.md")["x"].astype(np.float32)
    np.testing.assert_allclose(x.ravel(), np.linspace(-1, 1, 1000), atol=0.08)


@pytest.mark.parametrize("package", PACKAGES)
def test_docstring_examples(package):
    modules = {inspect.getmodule(getattr(package, name)) for name in package.__all__}
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def test_the_reference_names_everything_public():
    documented = set(re.findall(r"[`.](\w+)", (ROOT / "docs/api.md").read_text("utf-8")))
    public = {name for package in (*PACKAGES, zpp.collectives) for name in package.__all__}
    for cls in (
        zpp.Zero,
        zpp.WeightCopy,
        zpp.Report,
        zpp.DeepSpeedConfig,
        zpp.LeafReport,
        zpp.Int8Weight,
        pallas_kernels.Quantized,
    ):
        public |= {*dir(cls), *cls.__dataclass_fields__} - {"mesh"}
    assert {name for name in public - documented if name[0] != "_"} == set()
