"""The code in the docs and docstrings runs, and the reference names all that is public."""

import doctest
import functools
import importlib.metadata
import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
import zeropp_jax as zpp
from helpers import mesh_of, relative_error
from zeropp_jax._cli.main import main
from zeropp_jax._sharding.mesh_info import MeshInfo

ROOT = Path(__file__).parents[2]
PACKAGES = pallas_kernels, zpp


def run_page(name):
    code = re.findall(r"```python\n(.*?)```", (ROOT / name).read_text("utf-8"), re.S)
    variables = {}
    exec("\n".join(code), variables)
    return variables


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        "docs/usage.md",
        "docs/differences.md",
        "docs/float16.md",
        "docs/overlap.md",
    ],
)
def test_a_pages_model_trains(page):
    variables = run_page(page)
    loss_fn, params, batch = (variables[name] for name in ("loss_fn", "params", "batch"))
    assert 0 < loss_fn(params, batch) < variables["loss"]  # The last step lowered its own loss.


@pytest.mark.parametrize("name", ["README.md", "docs/deepspeed.md"])
def test_a_pages_trainer_trains(name):
    page = run_page(name)
    assert 0 < page["loss_fn"](page["state"].params, page["batch"]) < page["metrics"]["loss"]


@pytest.mark.slow
def test_the_trainers_page_trains_and_lists_the_metrics():
    page = run_page("docs/trainer.md")
    assert 0 < page["loss_fn"](page["state"].params, page["batch"])[0] < page["metrics"]["loss"]
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/trainer.md").read_text("utf-8"), re.M)
    assert set(listed) == {*page["metrics"], "loss_scale"}


def test_the_micro_batch_page_gives_the_whole_batchs_mean():
    page = run_page("docs/microbatches.md")
    assert relative_error(page["loss"], page["loss_fn"](page["w"], page["batch"])) < 1e-3
    assert page["average"].shape == (256,)


def test_the_memory_page_offloads():
    assert run_page("docs/memory.md")["opt_state"][0].nu.sharding.memory_kind == "pinned_host"


@pytest.mark.slow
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


@pytest.mark.quick
@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="Older versions get fewer options.")
def test_the_overlap_page_lists_the_options_that_gpus_get(monkeypatch):
    monkeypatch.setattr(MeshInfo, "platform", "gpu")
    options = zpp.Zero.plus_plus(mesh_of()).compiler_options
    page = (ROOT / "docs/overlap.md").read_text("utf-8")
    assert set(re.findall(r"`(xla_\w+)`", page)) == set(options)


@pytest.mark.quick
def test_the_design_pages_weight_sends_what_it_says():
    def mebibytes(zero):
        w, x = (jax.ShapeDtypeStruct(x, jnp.float32) for x in [(4096, 2048), (8, 4096)])
        params = {"gain": jax.ShapeDtypeStruct((), jnp.float32), "w": w}
        report = zero.report(lambda p, x: ((p["gain"] * x) @ p["w"]).sum(), params, x)
        return f"{report.cross_node_bytes / 2**20:.3g}"

    page = (ROOT / "docs/design.md").read_text("utf-8")
    plans = (make(mesh_of(), compute_dtype=jnp.bfloat16) for make in (zpp.Zero.plus_plus, zpp.Zero))
    assert re.findall(r"brings? ([\d.]+) MiB", page) == list(map(mebibytes, plans))


def test_the_code_for_several_hosts_runs_alone_too():
    assert run_page("docs/hosts.md")["batch"].addressable_shards[0].data.shape == (4, 256)


def test_the_checkpoint_page_restores_under_another_plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = run_page("docs/checkpoints.md")
    restored = variables["restored"].params["w"]
    np.testing.assert_array_equal(restored, variables["params"]["w"])
    assert sorted(x.name for x in (tmp_path / "run").iterdir()) == ["4", "5"]
    assert restored.sharding.mesh == variables["other"].mesh


@pytest.mark.quick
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


def reference():
    """docs/api.md by the name in each heading: the heading's code, and its rows' first cells."""
    sections = {}
    for section in re.split(r"^#+ ", (ROOT / "docs/api.md").read_text("utf-8"), flags=re.M):
        heading, *cells = section.split("\n", 1)[0], *re.findall(r"^\| (.*?) \|", section, re.M)
        entries = re.findall(r"`(.*?)`", " ".join([heading, *cells]))
        for name in re.findall(r"`(\w+)", heading):
            sections[name] = {re.match(r"(?:Zero\.)?(\w*)", x)[1]: x for x in entries}, section
    return sections


def members(x):
    """The public names of a module or a class."""
    if inspect.ismodule(x):
        return set(x.__all__)
    names = {*dir(x), *inspect.get_annotations(x)} - set(dir(tuple))
    return {name for name in names if name[0] != "_"}


CLASSES = [x for x in map(functools.partial(getattr, zpp), zpp.__all__) if inspect.isclass(x)]
OWNERS = [x for x in CLASSES if not issubclass(x, BaseException)]
OWNERS += [zpp.collectives, pallas_kernels, pallas_kernels.Quantized]


@pytest.mark.quick
def test_the_reference_has_a_heading_for_each_public_name():
    assert members(zpp) <= set(reference())
    assert zpp.__version__ == importlib.metadata.version("zeropp-jax")


@pytest.mark.quick
@pytest.mark.parametrize("owner", OWNERS, ids=lambda x: x.__name__)
def test_the_reference_has_an_entry_for_each_member(owner):
    sections = reference()
    entries = sections[owner.__name__.split(".")[-1]][0]
    headings = sections if inspect.ismodule(owner) else ()
    assert members(owner) - {*entries, *headings, "mesh"} == set()


WITH_OPTIONS = "Zero", "dynamic_loss_scale"  # A table lists their keywords.


def parameters(f):
    found = inspect.signature(f).parameters.values()
    return [(x.name, x.default, x.kind is x.KEYWORD_ONLY) for x in found if x.name != "self"]


@pytest.mark.quick
def test_the_references_signatures_are_the_codes():
    checked = []
    for heading, (entries, _) in reference().items():
        owner = pallas_kernels if heading == "pallas_kernels" else getattr(zpp, heading, None)
        for name, entry in entries.items():
            if "(" in entry and name not in WITH_OPTIONS:
                written = eval(f"lambda {entry[entry.index('(') + 1 : -1]}: 0", {"jnp": jnp})
                f = owner if name == heading else getattr(owner, name)
                assert parameters(written) == parameters(f), entry
                checked.append(name)
    assert {"report", "Rule", "all_gather", "quantize"} <= set(checked)


@pytest.mark.quick
@pytest.mark.parametrize("name", WITH_OPTIONS)
def test_the_references_defaults_are_the_codes(name):
    rows = re.findall(r"^\| `(\w+)` \| `([^`]*)` \|", reference()[name][1], re.M)
    keywords = [x for x in parameters(getattr(zpp, name)) if x[2] and x[0][0] != "_"]
    assert [(option, eval(default), True) for option, default in rows] == keywords


@pytest.mark.quick
def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings}

    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)
