"""Overlap and memory in the schedules that XLA makes for H100s, and the reader of those."""

import types

import jax
import pytest

import schedule
import zeropp_jax as zpp
from gpt import GPT
from helpers import compile_step, deep
from lib import hlo, hlo_schedule, ptx, steps

# Two nodes of two. Each gather brings 2 x 1000 bytes into a node, in each of three iterations.
PROGRAM = """HloModule step, num_partitions=4

%body (state: (bf16[100,100], s8[1000])) -> (bf16[100,100], s8[1000]) {
  %state = (bf16[100,100], s8[1000]) parameter(0)
  %x = bf16[100,100] get-tuple-element(%state), index=0
  %w = s8[1000] get-tuple-element(%state), index=1
  %start = (s8[1000], s8[2000]) all-gather-start(%w), replica_groups={{0,2},{1,3}}, START
  %y = bf16[100,100] dot(%x, %x), lhs_contracting_dims={1}, metadata={op_name="DOT"}
  %done = s8[2000] all-gather-done(%start)
  ROOT %next = (bf16[100,100], s8[1000]) tuple(%y, %w)
}

ENTRY %main (a: bf16[100,100], b: s8[1000]) -> (bf16[100,100], s8[1000]) {
  %a = bf16[100,100] parameter(0)
  %b = s8[1000] parameter(1)
  %early = (s8[1000], s8[2000]) all-gather-start(%b), replica_groups={{0,2},{1,3}}, NAME
  %arrived = s8[2000] all-gather-done(%early)
  %whole = s8[4000] all-gather(%arrived), replica_groups={{0,1},{2,3}}
  %decoded = bf16[4000] convert(%whole)
  %used = bf16[100,100] add(%decoded, %a)
  %first = (bf16[100,100], s8[1000]) tuple(%used, %b)
  ROOT %loop = (bf16[100,100], s8[1000]) while(%first), body=%body, "known_trip_count":{"n":"3"}
}
"""


@pytest.mark.parametrize(
    ("start", "dot", "hidden"),
    [
        ("NAME", "layer/dot_general", 3),
        ('NAME, backend_config={"is_sync":true}', "layer/dot_general", 0),
        ("NAME", "gradients_encode/dot_general", 0),
    ],
)
def test_the_reader_on_a_known_schedule(monkeypatch, start, dot, hidden):
    monkeypatch.setattr(hlo_schedule, "LINK", 1000)
    monkeypatch.setattr(
        hlo_schedule, "MATMULS", 4 * 100**3
    )  # A gather takes 2 s, and the matmul 0.5.
    text = PROGRAM.replace("START", start).replace("DOT", dot)
    text = text.replace("NAME", 'metadata={op_name="weights_cross_node"}')
    read = hlo_schedule.Schedule(types.SimpleNamespace(as_text=lambda: text), 2)
    assert read.hidden_share("cross_node") == hidden / 4
    assert read.hidden_share("in_node") == 0
    assert read.exposed_seconds() == 4 * 2 - hidden * 0.5
    assert read.gathered_bytes() == 4000 + 2 * 4000


@pytest.fixture(scope="module")
def transformer(h100s):
    """A whole ZeRO++ step for 2 x 8 H100s, its kernels, and its report."""
    zero, model = schedule.plan(), GPT(context=256, width=512, layers=8, remat=True)
    (params, _), tokens = steps.arguments(zero, model)
    compiled, kernels = ptx.compile_kernels(steps.lower(zero, model), zero.compiler_options)
    return compiled, kernels, zero.report(model.loss, params, tokens)


@pytest.mark.slow
def test_a_transformer_calls_the_kernels_and_sends_what_the_report_says(transformer):
    compiled, kernels, report = transformer
    assert (report.nodes, report.local_size, report.backend) == (2, 8, "mosaic_gpu")
    assert {kernel.name for kernel in kernels} >= {"quantize", "dequantize"}
    assert not any(kernel.spilled_bytes for kernel in kernels)
    bits = hlo.bits_per_parameter(hlo.collectives(compiled, 8), report.parameters, 2)
    assert bits <= 12.8
    assert bits == pytest.approx(report.cross_node_bits_per_parameter, rel=0.01)


@pytest.mark.slow
def test_a_transformer_hides_80_percent_and_holds_at_most_three_layers(transformer):
    read = hlo_schedule.Schedule(transformer[0], 8)
    assert read.hidden_share("cross_node") >= 0.8
    assert 0.3 < read.gathered_bytes() / (2 * 12 * 512**2) <= 3


@pytest.mark.slow
def test_the_counter_follows_a_micro_batch_loop_that_xla_has_pipelined(h100s):
    zero = zpp.Zero(zpp.make_mesh(devices=h100s), compute_dtype="bfloat16")
    loss, make_params, _ = deep(True, jax.checkpoint)
    arguments = loss, make_params(4), jax.ShapeDtypeStruct((80, 512), "f")
    found = hlo.collectives(compile_step(zero, *arguments, microbatches=5), 8)
    want = zero.report(*arguments, microbatches=5).cross_node_bytes
    assert sum(c.cross_node for c in found) == pytest.approx(want, rel=0.001)


@pytest.mark.slow
@pytest.mark.usefixtures("h100s")
def test_18_billion_parameters_fit_on_64_h100s():
    nodes, model = schedule.LARGE["18B"]
    state = 18e9 * 12 / 64  # Masters and two moments.
    compiled = schedule.build(schedule.plan(nodes), model)
    assert state < hlo.peak_bytes(compiled) < 80e9
    assert hlo_schedule.Schedule(compiled, 8).hidden_share("cross_node") > 0.9


@pytest.mark.parametrize(
    ("scan", "options", "nodes", "link", "least"),
    [
        (True, dict(secondary_partition=True), 2, "cross_node", 15 / 16),  # But for one layer,
        (False, dict(secondary_partition=True), 2, "cross_node", 12 / 16),  # or one group of four.
        pytest.param(True, {}, 2, "cross_node", 0.85, marks=pytest.mark.slow),
        pytest.param(True, {}, 1, "in_node", 0.85, marks=pytest.mark.slow),
    ],
)
def test_plain_layers_hide_their_traffic(h100s, scan, options, nodes, link, least):
    zero = zpp.Zero(zpp.make_mesh(devices=h100s[: 8 * nodes]), compute_dtype="bfloat16", **options)
    loss, make_params, _ = deep(scan, jax.checkpoint, width=2048)
    compiled = compile_step(zero, loss, make_params(16), jax.ShapeDtypeStruct((8192, 2048), "f"))
    assert hlo_schedule.Schedule(compiled, 8).hidden_share(link) > least - 0.001


def test_a_python_loop_holds_at_most_two_groups_of_weights(h100s):
    zero = zpp.Zero(zpp.make_mesh(devices=h100s), compute_dtype="bfloat16")
    loss, make_params, _ = deep(False, width=2048)
    compiled = compile_step(zero, loss, make_params(16), jax.ShapeDtypeStruct((8192, 2048), "f"))
    assert 1 <= hlo_schedule.Schedule(compiled, 8).gathered_bytes() / (2 * 2048**2) <= 2 * 4
