"""The GPU kernels without a GPU: in Pallas's interpreter, and compiled for H100s."""

import dataclasses
import itertools
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import codec_cases
import kernels as benchmark
import pallas_kernels as pk
import zeropp_jax as zpp
from gpt import GPT
from helpers import compile_refreshing_step, compile_step, jitted, normal
from lib import hlo, ptx

pytestmark = pytest.mark.skipif(
    jax.__version_info__ < (0, 11), reason="the Mosaic kernels need JAX 0.11 or later"
)
KERNEL_CALL = 'custom_call_target="mosaic_gpu'


@pytest.mark.parametrize("name", codec_cases.CASES)
def test_the_interpreted_kernels_match_numpy(name):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    case = codec_cases.named(name)
    with plgpu.force_gpu_interpret_mode():
        case.verify(case.function("mosaic_gpu")(*case.operands))


@pytest.mark.parametrize("only", ["sum 2 x", "int2 differences"])
def test_the_benchmark_runs_in_the_interpreter(capsys, only):
    benchmark.main(["--interpret", "--only", only])
    [row] = [line for line in capsys.readouterr().out.splitlines() if only in line]
    assert row.endswith("| no GPU | True |")


@pytest.mark.parametrize(
    ("elements", "rate", "xla", "met"),
    [
        (2**28, 95, 94, True),
        (2**28, 94, 50, False),
        (2**28, 99, 99, False),
        (2**22, 50, 50, True),
        (2**22, 99, 100, False),
    ],
)
def test_the_benchmarks_targets(elements, rate, xla, met):
    quantize = next(benchmark.cases(jax.devices()[0]))
    assert quantize.meets_target(elements, rate, xla, copy=100) == met


def test_the_benchmarks_comparison_notices_a_wrong_code():
    q = pk.quantize(normal((4096,)))
    wrong = pk.Quantized(q.codes.at[3, 3].add(2), q.scales, q.shape, q.bits)
    assert benchmark.agree(q, q)
    assert not benchmark.agree(wrong, q)
    assert not benchmark.agree(pk.dequantize(wrong), pk.dequantize(q))


def all_kernels(x, bits, block_size, implementation=None):
    q = pk.quantize(x, bits=bits, block_size=block_size, implementation=implementation)
    stack = jax.tree.map(lambda part: jnp.stack([part] * 3), q)
    return (
        pk.dequantize(q, dtype=x.dtype, implementation=implementation),
        pk.requantize_sum(stack, bits=4, implementation=implementation),
    )


@pytest.mark.parametrize(("implementation", "calls"), [(None, 3), ("mosaic_gpu", 3), ("xla", 0)])
def test_the_named_back_end_runs_in_a_checked_shard_map(h100s, implementation, calls):
    mesh = jax.sharding.Mesh(h100s, "gpu")

    def per_device(x):
        y, q = all_kernels(x, 8, 256, implementation)
        assert jax.typeof(y).manual_axis_type.varying == {"gpu"}
        return y, q.codes

    f = jax.jit(jax.shard_map(per_device, mesh=mesh, in_specs=jax.P("gpu"), out_specs=jax.P("gpu")))
    compiled = f.lower(jax.ShapeDtypeStruct((16, 8192), jnp.bfloat16)).compile()
    assert compiled.as_text().count(KERNEL_CALL) == calls


def neighbours(compiled):
    """The pairs of operations of which the first hands bytes straight to the second."""
    module, kinds, inputs, tuples, sizes = hlo.Module(compiled, 1), {}, {}, {}, {}
    for line in module.lines[module.entry]:
        name, type_, kind, operands = re.search(r"%(\S+) = (.*?) ([\w-]+)\((.*?)\)", line).groups()
        kernel = KERNEL_CALL in line and re.search(r"/(\w+)/mpmd_map", line)[1]
        kinds[name] = kernel or kind.removesuffix("-start")
        operands = re.findall(r"%([\w.-]+)", operands)
        sizes[name] = math.prod(map(int, re.findall(r"\d+", re.search(r"\[.*?\]", type_)[0])))
        if kind == "tuple":  # JAX 0.11 leaves a barrier as a tuple.
            tuples[name] = operands
        elif kind == "get-tuple-element" and operands[0] in tuples:
            operands = [tuples[operands[0]][int(re.search(r", index=(\d+)", line)[1])]]
        sources = [x for operand in operands for x in inputs[operand]]
        if "dynamic_update_slice_fusion" in name:  # It writes flags into the operand of its size.
            [updated] = (source for source in sources if sizes[source] == sizes[name])
            inputs[name] = [updated]
        elif kind in ("bitcast", "tuple", "get-tuple-element") or kind.endswith("-done"):
            inputs[name] = sources
        elif kind == "fusion" and "/flags/" in line:
            inputs[name] = []
        else:
            yield from ((kinds[source], kinds[name]) for source in sources)
            inputs[name] = [name] if "s8[" in type_ else []


def copies(compiled):
    """The instructions, fused or not, that pad, join, cut or copy arrays other than flags."""
    ours = r"pad(?=\(.*op_name)"  # JAX 0.11 pads a matmul's operands by itself.
    lines = (line for line in compiled.as_text().splitlines() if "/flags/" not in line)
    return re.findall(rf" (?:{ours}|concatenate|slice|dynamic-slice|copy)\(", "\n".join(lines))


def ragged_model(zero):
    """Its weights are split on their first, last and middle dimensions, into partial blocks."""

    def loss(p, x):
        x = jnp.tanh(jnp.tanh(x @ p["first"]) @ p["last"])
        return jnp.sum(jnp.tanh(jnp.tensordot(x, p["middle"], 1)), dtype=jnp.float32)

    rules = [zpp.Rule("last", dim=1), zpp.Rule("middle", dim=1)]
    zero = dataclasses.replace(zero, rules=rules, overlap=False)
    shapes = {"first": (256, 264), "last": (264, 1040), "middle": (1040, 48, 8)}
    params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    return zero, loss, zero.abstract(params), jax.ShapeDtypeStruct((64, 256), jnp.bfloat16)


GATHER = ["quantize", "all-gather", "all-gather", "dequantize"]
REDUCE = ["quantize", "all-to-all", "requantize_sum", "all-to-all", "dequantize"]


def test_only_bitcasts_lie_between_kernels_and_collectives(h100s):
    zero = zpp.Zero.plus_plus(zpp.make_mesh(devices=h100s), compute_dtype=jnp.bfloat16, strict=True)
    zero, loss, params, x = ragged_model(zero)
    compiled, kernels = ptx.compile_kernels(jitted(zero, loss).lower(params, x))
    clearing = "all-to-all", "fusion"  # It reads the flags, and no fusion hands bytes on.
    pairs = set(neighbours(compiled)) - {clearing}
    assert pairs == {*itertools.pairwise(GATHER), *itertools.pairwise(REDUCE)}
    assert [kernel.spilled_bytes for kernel in kernels] == [0] * 5 * len(params)
    assert not copies(compiled)


@pytest.mark.parametrize("local_size", [8, 1])
def test_a_hop_without_peers_makes_no_pass_over_a_gradient(h100s, local_size):
    def loss(p, x):
        return jnp.sum(jnp.tanh(x @ p["w"]))

    mesh = zpp.make_mesh(local_size, devices=h100s[:8])
    zero = zpp.Zero.plus_plus(mesh, rules=[zpp.Rule("w", dim=1)], overlap=False)
    w, x = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(100, 264), (8, 100)])
    assert not copies(compile_step(zero, loss, {"w": w}, x))


def test_differences_are_one_kernel_at_each_end(h100s):
    zero = zpp.Zero.plus_plus(zpp.make_mesh(devices=h100s), compute_dtype=jnp.bfloat16)
    zero, _, params, _ = ragged_model(zero)
    copy = jax.eval_shape(zero.init_weight_copy, params)
    refresh = jax.jit(lambda copy, params: zero.refresh_weight_copy(copy, params).values)
    compiled, kernels = ptx.compile_kernels(refresh.lower(copy, params))
    path = ["quantize_difference", "all-gather", "add_difference"]
    assert set(neighbours(compiled)) == set(itertools.pairwise(path))
    assert [kernel.spilled_bytes for kernel in kernels] == [0] * 2 * len(params)
    # The norms slice the copy as they read it, and only a step that heals the copy may move it.
    module = hlo.Module(compiled, 1)
    usual = "".join(x for line in module.lines[module.entry] for x, _ in module.walk(line))
    assert not re.findall(r"= (?:bf16|[su]8)\S* (?:pad|concatenate|slice|copy|transpose)\(", usual)


@pytest.mark.slow
def test_micro_batches_and_int2_differences_compile_for_h100s(h100s):
    zero = zpp.Zero.plus_plus(zpp.make_mesh(devices=h100s), compute_dtype=jnp.bfloat16, strict=True)
    model, tokens = GPT(width=512, remat=True), jax.ShapeDtypeStruct((64, 128), jnp.int32)
    params = zero.abstract(jax.eval_shape(model.init, jax.random.key(0), tokens))
    compiled = compile_refreshing_step(zero, model.loss, params, tokens, 2, microbatches=4)
    assert KERNEL_CALL in compiled.as_text()
    size = sum(x.size for x in jax.tree.leaves(params))
    assert 6.75 < hlo.bits_per_parameter(hlo.collectives(compiled, 8), size, 2) < 7.2


def test_a_tensor_parallel_step_for_h100s_calls_the_kernels(h100s):
    def loss(p, x):
        return jnp.sum(jnp.tanh(x @ p["whole"] @ p["up"]) @ p["down"], dtype=jnp.float32)

    def array(shape, dtype, *spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))

    mesh = jax.sharding.Mesh(np.reshape(h100s, (2, 4, 2)), ("node", "local", "model"))
    zero = zpp.Zero.plus_plus(mesh, compute_dtype=jnp.bfloat16, strict=True)
    specs = {"whole": (), "up": (None, "model"), "down": ("model",)}
    params = {name: array((512, 512), jnp.float32, *spec) for name, spec in specs.items()}
    compiled = compile_step(zero, loss, params, array((16, 512), jnp.bfloat16, ("node", "local")))
    assert KERNEL_CALL in compiled.as_text()
    bits = hlo.bits_per_parameter(hlo.collectives(compiled, 8), 3 * 512**2, 2)
    flags = (80 + 48 + 80) * 8 / (3 * 64 * 256)  # Of the three leaves' shards.
    assert bits == pytest.approx(8.125 + 4.25 + flags, abs=0.01)


def test_the_public_collectives_call_the_kernels_under_check_vma(h100s):
    axes, link = ("node", "local"), zpp.collectives.reduce_gradients()

    @jax.jit
    @jax.shard_map(
        mesh=zpp.make_mesh(devices=h100s), in_specs=jax.P(axes), out_specs=(jax.P(axes), jax.P())
    )
    def f(w):
        gradient = jax.grad(lambda w: jnp.sin(zpp.collectives.all_gather(w)).sum())(w)
        return gradient, link.update(gradient, link.init(w))[0]

    compiled = f.lower(jax.ShapeDtypeStruct((512, 512), jnp.float32)).compile()
    assert compiled.as_text().count(KERNEL_CALL) == 2 + 3 + 7  # The link's sums return in two hops.


@pytest.mark.slow
@pytest.mark.usefixtures("h100s")
@pytest.mark.parametrize(
    ("script", "options", "want"),
    [
        ("kernels.py", "--compile --elements 65536", "| `add_difference` |"),
        (
            "traffic.py",
            "--h100 --local-size 1 --width 128 --layers 1 --plans ZeRO++",
            "| ZeRO++ | 12.",
        ),
    ],
)
def test_the_benchmarks_compile_for_h100s_from_a_plain_shell(script, options, want):
    plain = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    command = [sys.executable, Path(benchmark.__file__).with_name(script), *options.split()]
    done = subprocess.run(command, capture_output=True, text=True, env=plain, timeout=400)
    assert done.returncode == 0, done.stderr
    assert want in done.stdout
