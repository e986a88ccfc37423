"""The code in the docs and docstrings runs, and the reference names all that is public."""

import doctest
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import pallas_kernels
import zeropp_jax as zpp
from zeropp_jax._cli.main import main

ROOT = Path(__file__).parents[1]
PACKAGES = pallas_kernels, zpp


def run_page(name):
    code = re.findall(r"```python\n(.*?)```", (ROOT / name).read_text("utf-8"), re.S)
    variables = {}
    exec("\n".join(code), variables)
    return variables


@pytest.mark.parametrize("page", ["README.md", "docs/usage.md"])
def test_a_pages_model_trains(page):
    variables = run_page(page)
    loss_fn, params, batch = (variables[name] for name in ("loss_fn", "params", "batch"))
    assert 0 < loss_fn(params, batch) < variables["loss"]  # The last step lowered its own loss.


def test_the_code_for_several_hosts_runs_alone_too():
    assert run_page("docs/hosts.md")["batch"].addressable_shards[0].data.shape == (4, 256)


def test_the_checkpoint_page_restores_under_another_plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = run_page("docs/checkpoints.md")
    restored = variables["restored"].params["w"]
    np.testing.assert_array_equal(restored, variables["params"]["w"])
    assert restored.sharding.mesh == variables["other"].mesh


@pytest.mark.parametrize("command", ["launch", "ssh", "hostfile", "export"])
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
    modules = {getattr(package, name).__module__ for name in package.__all__}
    results = [doctest.testmod(sys.modules[module]) for module in modules]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def test_the_reference_names_everything_public():
    documented = set(re.findall(r"[`.](\w+)", (ROOT / "docs/api.md").read_text("utf-8")))
    public = {name for package in PACKAGES for name in package.__all__}
    for cls in (zpp.Zero, zpp.Report, zpp.LeafReport, pallas_kernels.Quantized):
        public |= {*dir(cls), *cls.__dataclass_fields__} - {"mesh"}
    assert {name for name in public - documented if name[0] != "_"} == set()
