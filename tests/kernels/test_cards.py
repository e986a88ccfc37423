"""Which cards get the Mosaic GPU kernels, and what happens when those are wrong or do not build."""

import subprocess
import sys
import types

import jax
import pytest

import broken
import pallas_kernels as pk
import zeropp_jax as zpp
from commands import environment
from helpers import mlp, mlp_loss
from lib import h100
from pallas_kernels import _cards
from pallas_kernels._compat import HAS_MOSAIC_GPU


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kind", "capability", "supported"),
    [
        ("NVIDIA A100-SXM4-80GB", "8.0", True),
        ("NVIDIA L4", "8.9", True),
        ("NVIDIA H200", "9.0", True),
        ("NVIDIA B200", "10.0", True),
        ("A card with a new name", "12.1", True),
        ("Tesla T4", "7.5", False),
        ("AMD Instinct MI300X", "gfx942", False),
        ("TPU v5", None, False),
    ],
)
def test_the_default_back_end_follows_the_compute_capability(kind, capability, supported):
    device = types.SimpleNamespace(device_kind=kind)
    vars(device).update({"compute_capability": capability} if capability else {})
    want = "mosaic_gpu" if supported and HAS_MOSAIC_GPU else "xla"
    assert pk.default_implementation(device) == want


@pytest.fixture
def first_use():
    """Nothing is known of any card, before the test or after it."""
    _cards._first_use.cache_clear()
    yield
    _cards._first_use.cache_clear()
    jax.clear_caches()


def step_on(devices, **options):
    """The report of a step with every codec at work, and its lowered text."""
    zero = zpp.Zero.plus_plus(zpp.make_mesh(devices=devices[:1]), force_codecs=True, **options)
    params, batch = jax.eval_shape(mlp)
    lowered = jax.jit(zero.value_and_grad(mlp_loss)).lower(zero.abstract(params), batch)
    return zero.report(mlp_loss, params, batch), lowered.as_text()


@pytest.mark.usefixtures("h100s")
def test_a_t4_gets_xla():
    t4 = h100.devices(1, 1, (7, 5))
    report, text = step_on(t4)
    assert "mosaic_gpu" not in text
    assert report.backend == "xla"
    assert "compute capability 8.0 or more" in report.options["mosaic_gpu"]
    with pytest.raises(ValueError, match=r"cannot run here: .*\(7\.5\)\. Use 'xla'"):
        step_on(t4, implementation="mosaic_gpu")


@pytest.mark.usefixtures("first_use")
def test_kernels_that_cannot_be_built_give_way_to_xla(h100s):
    with broken.build():
        with pytest.warns(RuntimeWarning, match="run on XLA.*no attribute 'inline_mgpu'") as caught:
            report, text = step_on(h100s)
        assert len(caught) == 1
        assert "mosaic_gpu" not in text
        assert report.backend == "xla"
        assert "inactive: it cannot be built" in str(report)
        assert "mosaic_gpu" not in step_on(h100s, implementation="xla")[0].options


@pytest.mark.slow
@pytest.mark.skipif(not HAS_MOSAIC_GPU, reason="the kernels need JAX 0.11")
@pytest.mark.usefixtures("first_use")
def test_a_wrong_kernel_is_caught_at_first_use(monkeypatch):
    """Pallas's interpreter stands for the card."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    monkeypatch.setattr(_cards, "unsupported", lambda _: None)
    plgpu.set_gpu_interpret_mode()  # For all threads.
    try:
        with (
            broken.transform(),
            pytest.raises(RuntimeError, match=r'XLA for quantize and quantize, 3 bits, .*="xla"'),
        ):
            pk.default_implementation(jax.devices()[0])
        jax.clear_caches()
        assert pk.default_implementation(jax.devices()[0]) == "mosaic_gpu"
    finally:
        plgpu.set_gpu_interpret_mode(None)


def test_a_cpu_program_never_imports_the_gpu_code(tmp_path):
    program = """
import sys
sys.modules["pallas_kernels._mosaic_gpu"] = sys.modules["jax.experimental.pallas.mosaic_gpu"] = None
import jax, jax.numpy as jnp, pallas_kernels as pk, zeropp_jax as zpp
zero = zpp.Zero.plus_plus(zpp.make_mesh(), force_codecs=True)
params, x = zero.shard_params(jnp.ones((128, 128))), jnp.ones((1, 128))
loss = lambda w, x: (x @ w).mean()
assert zero.report(loss, params, x).backend == "xla"
round_trip = lambda x: pk.dequantize(pk.quantize(x))
print(jax.jit(zero.value_and_grad(loss))(params, x)[0])
print(jax.jit(round_trip)(x).sum(), round_trip(x).sum())
"""
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", program]
    done = subprocess.run(command, env=environment(tmp_path), capture_output=True, text=True)
    assert list(map(float, done.stdout.split())) == pytest.approx([128] * 3), done.stderr
