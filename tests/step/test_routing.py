"""The route of a leaf for each stage, option and kind of use. Expected values are by hand."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import zeropp_jax as zpp
from helpers import mesh_of
from zeropp_jax._comm import buckets
from zeropp_jax._comm.wire import Packed
from zeropp_jax._interpreter.usage import Reuse, Slicing, Usage, Zeros
from zeropp_jax._pytree.trainable import Role
from zeropp_jax._pytree.tree import trace_with_aux
from zeropp_jax._step.call import prepare_call
from zeropp_jax._step.leaves import Leaf
from zeropp_jax._step.microbatches import MicrobatchOptions
from zeropp_jax._step.routing import prefetch_budget, route_leaves

pytestmark = pytest.mark.quick

MATRIX, STACK = (256, 256), (4, 256, 256)
ONCE, SCANNED = Usage(Reuse.ONCE), Usage(Reuse.ONCE, Slicing.SCAN, (0,))
USES = {
    "once": (MATRIX, ONCE),
    "tied": (MATRIX, Usage(Reuse.SHARED)),
    "recurrent": (MATRIX, Usage(Reuse.EVERY_ITERATION)),
    "irregular": (STACK, Usage(Reuse.IRREGULAR)),
    "small": ((256,), ONCE),
    "small layers": ((128, 256), SCANNED),
    "scanned": (STACK, SCANNED),
    "rescanned": (STACK, Usage(Reuse.ONCE, Slicing.REPEATED_SCAN, (0,))),
    "tied layers": (STACK, Usage(Reuse.SHARED, Slicing.SCAN, (0,))),
    "indexed": (STACK, Usage(Reuse.ONCE, Slicing.INDEX, (0,))),
    "reindexed": (STACK, Usage(Reuse.SHARED, Slicing.REPEATED_INDEX, (0,))),
    # On 2 x 4 devices, only their first dimension can be split that way.
    "layers over devices": ((8, 255, 255), SCANNED),
    "layers over nodes": ((2, 260, 255), SCANNED),
}
PLANS = {
    **{f"stage{n}": dict(stage=n) for n in range(4)},
    "hpZ": dict(secondary_partition=True),
    "hpZ-eager": dict(secondary_partition=True, accumulate_in_node=False),
}
NODE, DEVICE = "so kept whole in each node", "so kept whole in each device"
TIED, SPLIT = "used more than once", "split across its layers"


def array(shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def plan_of(mesh="2x4", **options):
    return zpp.Zero(mesh_of(mesh), compute_dtype=jnp.bfloat16, **options)._plan


def leaf_of(plan, shape, role=Role.TRAINED, copied=False, **flags):
    copy = array(shape, jnp.bfloat16) if copied else None
    return Leaf("w", array(shape), role, copy, plan.layout("w", array(shape)), **flags)


def route_of(plan, use, accumulating=False, **leaf):
    shape, usage = USES[use]
    leaves = [leaf_of(plan, shape, **leaf)]
    return route_leaves(plan, leaves, [usage], accumulating=accumulating)[0].route


def rows(table):
    """Each line as a case, whose cells are separated by `|`."""
    lines = [[cell.strip() for cell in x.split("|")] for x in table.strip().splitlines()]
    return [pytest.param(*cells, id="-".join(filter(None, cells[:3]))) for cells in lines]


def route_in(name, use, given, overlap):
    """`given` may name a mesh, "micro-batches", "frozen" and "copy"."""
    words = given.split()
    mesh = next((x for x in words if x[0].isdigit()), "2x4")
    return route_of(
        plan_of(mesh, overlap=overlap, **PLANS[name]),
        use,
        accumulating="micro-batches" in words,
        role=Role.FROZEN if "frozen" in words else Role.TRAINED,
        copied="copy" in words,
    )


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("name", "use", "given", "compute", "sink", "reason"),
    rows(f"""
    stage0    | once                |               | DEVICE | DEVICE |
    stage1    | once                |               | DEVICE | DEVICE |
    stage2    | once                |               | DEVICE | SHARD  |
    stage3    | once                |               | SHARD  | SHARD  |
    hpZ       | once                |               | NODE   | SHARD  |
    stage2    | once                | micro-batches | DEVICE | SHARD  |
    stage3    | once                | micro-batches | SHARD  | SHARD  |
    hpZ       | once                | micro-batches | NODE   | NODE   |
    hpZ-eager | once                | micro-batches | NODE   | SHARD  |
    stage2    | once                | copy          | DEVICE | SHARD  |
    stage3    | once                | copy          | NODE   | SHARD  |
    stage1    | once                | frozen        | DEVICE |        |
    stage3    | once                | frozen        | SHARD  |        |
    hpZ       | once                | frozen        | NODE   |        |
    stage1    | tied                |               | DEVICE | DEVICE |
    stage2    | tied                |               | DEVICE | NODE   | {TIED}, {NODE}
    stage3    | tied                |               | NODE   | NODE   | {TIED}, {NODE}
    hpZ       | tied                |               | NODE   | NODE   | {TIED}, {NODE}
    hpZ       | tied                | micro-batches | NODE   | NODE   |
    stage3    | tied                | frozen        | NODE   |        | {TIED}, {NODE}
    hpZ       | tied                | frozen        | NODE   |        |
    stage2    | recurrent           |               | DEVICE | DEVICE | {TIED}, {DEVICE}
    stage3    | recurrent           |               | DEVICE | DEVICE | {TIED}, {DEVICE}
    hpZ       | irregular           | micro-batches | DEVICE | DEVICE | {TIED}, {DEVICE}
    stage0    | small               |               | DEVICE | DEVICE | small
    stage3    | small               |               | DEVICE | DEVICE | small
    hpZ       | small layers        | frozen        | DEVICE |        | small
    stage3    | scanned             |               | SHARD  | SHARD  |
    hpZ       | rescanned           |               | NODE   | SHARD  |
    stage3    | indexed             |               | SHARD  | SHARD  |
    stage3    | reindexed           |               | NODE   | NODE   | {TIED}, {NODE}
    stage1    | layers over devices |               | DEVICE | DEVICE |
    stage3    | layers over devices |               | DEVICE | DEVICE | {SPLIT}, {DEVICE}
    stage3    | layers over nodes   |               | NODE   | NODE   | {SPLIT}, {NODE}
    """),
)
def test_levels_and_reasons(name, use, given, compute, sink, reason, overlap):
    route = route_in(name, use, given, overlap)
    levels = route.compute_level.name, getattr(route.grad_sink_level, "name", "")
    assert (*levels, "; ".join(route.reasons)) == (compute, sink, reason)


@pytest.mark.parametrize(
    ("name", "use", "given", "without_overlap", "with_overlap"),
    rows("""
    stage0 | scanned             |               | HOISTED   | PREFETCHED
    stage1 | once                |               | HOISTED   | PREFETCHED
    stage2 | scanned             |               | HOISTED   | PREFETCHED
    stage3 | once                |               | HOISTED   | HOISTED_OVERLAPPED
    stage3 | scanned             |               | PER_LAYER | HOISTED_OVERLAPPED
    hpZ    | once                |               | HOISTED   | PREFETCHED
    hpZ    | scanned             |               | PER_LAYER | PREFETCHED
    stage3 | tied                |               | HOISTED   | PREFETCHED
    stage3 | tied layers         |               | PER_LAYER | PREFETCHED
    stage3 | recurrent           |               | HOISTED   | PREFETCHED
    stage3 | irregular           |               | HOISTED   | HOISTED
    stage3 | small               |               | BUCKETED  | BUCKETED
    stage1 | small layers        | frozen        | BUCKETED  | BUCKETED
    hpZ    | rescanned           |               | HOISTED   | HOISTED_OVERLAPPED
    stage1 | rescanned           |               | HOISTED   | HOISTED
    stage2 | indexed             |               | HOISTED   | HOISTED
    hpZ    | indexed             |               | PER_LAYER | PER_LAYER
    hpZ    | reindexed           |               | HOISTED   | HOISTED
    hpZ    | layers over devices |               | HOISTED   | HOISTED
    hpZ    | layers over nodes   |               | HOISTED   | HOISTED
    stage1 | scanned             | micro-batches | HOISTED   | HOISTED
    stage2 | scanned             | micro-batches | HOISTED   | HOISTED_OVERLAPPED
    hpZ    | scanned             | micro-batches | HOISTED   | HOISTED
    hpZ    | once                | micro-batches | HOISTED   | HOISTED_OVERLAPPED
    stage3 | scanned             | frozen        | PER_LAYER | HOISTED
    hpZ    | scanned             | frozen        | PER_LAYER | PREFETCHED
    hpZ    | scanned             | copy          | PER_LAYER | PREFETCHED
    stage2 | scanned             | 1x8           | HOISTED   | PREFETCHED
    hpZ    | scanned             | 1x8           | PER_LAYER | HOISTED
    hpZ    | once                | 1x8           | HOISTED   | HOISTED_OVERLAPPED
    stage3 | tied layers         | 1x8           | PER_LAYER | PER_LAYER
    """),
)
def test_schedules(name, use, given, without_overlap, with_overlap):
    got = [route_in(name, use, given, overlap).schedule.name for overlap in (False, True)]
    assert got == [without_overlap, with_overlap]


def formats(route):
    """The bits of each hop's codec, or the name of the dtype that it sends."""
    hops = route.weights, route.in_node, route.cross_node
    return tuple(x.codec.bits if isinstance(x, Packed) else x.dtype.name for x in hops)


BF16, F32 = "bfloat16", "float32"
QUANTIZED = dict(quantized_weights=True, quantized_gradients=True)


@pytest.mark.parametrize(
    ("options", "use", "leaf", "want"),
    [
        ({}, "once", {}, (8, 8, 4)),
        (dict(quantized_weights=False), "once", {}, (BF16, 8, 4)),
        (dict(quantized_gradients=False, reduce_dtype=jnp.float32), "once", {}, (8, F32, F32)),
        (dict(quantized_gradients="paper"), "once", {}, (8, 4, 4)),
        (dict(mesh="1x8"), "once", {}, (8, 8, F32)),
        (dict(mesh="8x1"), "once", {}, (8, F32, 4)),
        (dict(mesh="1x1", force_codecs=True), "once", {}, (8, 8, 4)),
        ({}, "small", {}, (BF16, BF16, BF16)),
        (dict(rules=[zpp.Rule("w", quantize=True)]), "small", {}, (8, 8, 4)),
        (dict(rules=[zpp.Rule("w", quantize=False)]), "once", {}, (BF16, BF16, BF16)),
        (dict(rules=[zpp.Rule("w", dtype=jnp.float32)]), "once", {}, (F32, F32, F32)),
        ({}, "once", dict(role=Role.FROZEN), (8, BF16, BF16)),
        ({}, "once", dict(role=Role.FROZEN_RAW), (F32, F32, F32)),
        ({}, "once", dict(keeps_float32=True), (F32, 8, 4)),
        ({}, "once", dict(copied=True), (8, 8, 4)),
        (dict(stage=2), "once", dict(copied=True), (BF16, 8, 4)),
    ],
)
def test_formats(options, use, leaf, want):
    assert formats(route_of(plan_of(**QUANTIZED | options), use, **leaf)) == want


def test_a_copy_on_the_device_is_quantized_only_to_match_a_model_that_is_sent():
    plan = plan_of(stage=2, **QUANTIZED)
    frozen = leaf_of(plan, MATRIX, Role.FROZEN, copied=True, in_reference_pair=True)
    for copied, want in [(True, (BF16, "DEVICE")), (False, (8, "NODE"))]:
        leaves = [frozen, leaf_of(plan, MATRIX, copied=copied, in_reference_pair=True)]
        route = route_leaves(plan, leaves, [ONCE, ONCE], accumulating=False)[0].route
        assert (formats(route)[0], route.copy_level.name) == want


def test_a_small_leaf_that_a_rule_quantizes_gets_no_bucket():
    plan = plan_of(rules=[zpp.Rule("w", quantize=True)], **QUANTIZED)
    assert route_of(plan, "small").schedule.name == "HOISTED"


@pytest.mark.parametrize(
    ("zeros", "want"),
    [
        (Zeros.ROWS, ((0, 1), False)),
        (Zeros.MASKED, ((0, 1), True)),
        (Zeros.ELEMENTWISE, ((), False)),
    ],
)
def test_only_a_quantized_gradient_has_zero_flags(zeros, want):
    for options, flags in [(QUANTIZED, want), ({}, (None, False))]:
        plan, usage = plan_of(**options), Usage(Reuse.ONCE, zeros=zeros)
        route = route_leaves(plan, [leaf_of(plan, MATRIX)], [usage], accumulating=False)[0].route
        assert (route.spans, route.masked) == flags


@pytest.mark.parametrize(("mesh", "reuse"), [("2x4", Reuse.NEVER), ("1x1", Reuse.ONCE)])
def test_a_leaf_that_is_never_sent_has_no_route(mesh, reuse):
    plan, usage = plan_of(mesh), Usage(reuse)
    (leaf,) = route_leaves(plan, [leaf_of(plan, MATRIX)], [usage], accumulating=False)
    assert (leaf.route, leaf.usage) == (None, usage)


def test_reasons_and_groups_split_no_bucket_and_no_jit_cache():
    small = route_of(plan_of(), "small")
    assert len({buckets.kind(small), buckets.kind(small.because("of something else"))}) == 1
    routes = prefetched([[MATRIX]] * 8)
    assert (len({x.prefetch_group for x in routes}), len(set(routes))) == (3, 1)


def over(stack, x, layer=jnp.matmul):
    return lax.scan(lambda x, w: (layer(x, w), None), x, stack)[0]


def unrolled(stack, x):
    return x @ stack[0] @ stack[1]


@pytest.mark.parametrize(
    ("f", "shape", "reuse", "slicing", "zeros"),
    [
        (lambda w, x: x @ w, MATRIX, "ONCE", "NONE", "ROWS"),
        (lambda w, x: x + jnp.sum(w**2), MATRIX, "NEVER", "NONE", "ROWS"),
        (lambda w, x: x @ w @ w.T, MATRIX, "SHARED", "NONE", "ROWS"),
        (
            lambda w, x: over(jnp.ones(3), x, lambda x, _: x @ w),
            MATRIX,
            "EVERY_ITERATION",
            "NONE",
            "ROWS",
        ),
        (lambda w, x: x @ jnp.tril(w), MATRIX, "ONCE", "NONE", "MASKED"),
        (lambda w, x: x[:, None] * w, MATRIX, "ONCE", "NONE", "ELEMENTWISE"),
        (over, STACK, "ONCE", "SCAN", "ROWS"),
        (lambda w, x: over(w, x, lambda x, w: x @ w @ w), STACK, "SHARED", "SCAN", "ROWS"),
        (jax.checkpoint(over), STACK, "ONCE", "REPEATED_SCAN", "ROWS"),
        (lambda w, x: over(w, over(w, x)), STACK, "SHARED", "REPEATED_SCAN", "ROWS"),
        (unrolled, STACK, "ONCE", "INDEX", "ROWS"),
        (lambda w, x: unrolled(w, unrolled(w, x)), STACK, "SHARED", "REPEATED_INDEX", "ROWS"),
        (lambda w, x: over(w, x) @ w.sum(0), STACK, "IRREGULAR", "NONE", "ROWS"),
    ],
)
def test_analysis_names_each_kind_of_use(f, shape, reuse, slicing, zeros):
    def analyse(w, x):
        call = prepare_call(plan_of(), f, None, w, (x,), {}, MicrobatchOptions(), None)
        return None, call.leaves[0].usage

    _, usage = trace_with_aux(analyse, lambda g: jax.eval_shape(g, array(shape), array((8, 256))))
    assert (usage.reuse.name, usage.slicing.name, usage.zeros.name) == (reuse, slicing, zeros)


def prefetched(operations):
    """The routes of a model's leaves, given the shapes that each of its operations uses."""
    plan = plan_of(secondary_partition=True, overlap=True)
    leaves = [leaf_of(plan, shape) for shapes in operations for shape in shapes]
    usages = [Usage(Reuse.ONCE, use_order=i) for i, xs in enumerate(operations) for _ in xs]
    return [x.route for x in route_leaves(plan, leaves, usages, accumulating=False)]


def groups(operations):
    return [route.prefetch_group for route in prefetched(operations)]


def gpt_layer(d):
    return [(d, 3 * d), (d, d), (d, 4 * d), (4 * d, d)]


def llama_layer(d):
    return [(d, d), (d, d // 8), (d, d // 8), (d, d), *[(d, 7 * d // 2)] * 3]


def with_adapters(d):
    return [x for a, b in llama_layer(d) for x in [(a, b), (a, 32), (32, b)]]


def with_experts(d):
    return [*[(d, d)] * 4, (8, d, 4 * d), (8, 4 * d, d)]


@pytest.mark.parametrize("width", [4096, 8192])
@pytest.mark.parametrize("layer", [gpt_layer, llama_layer, with_adapters, with_experts])
def test_each_layer_under_remat_is_a_group_even_beside_a_huge_embedding_and_head(layer, width):
    embedding, leaves = [(2**22, width)], len(layer(width))
    want = [0, *(i for i in range(1, 5) for _ in range(leaves)), 5]
    assert groups([embedding, *[layer(width)] * 4, embedding]) == want


@pytest.mark.parametrize("width", [128, 2048, 8192])
def test_leaves_that_are_used_one_by_one_fill_groups_of_a_layers_bytes(width):
    assert groups([[shape] for shape in gpt_layer(width) * 3]) == [0] * 4 + [1] * 4 + [2] * 4


def test_groups_follow_the_order_of_use_and_not_of_the_tree():
    plan = plan_of(overlap=True)
    usages = [Usage(Reuse.ONCE, use_order=i) for i in (9, 0, 7, 5)]
    leaves = route_leaves(plan, [leaf_of(plan, MATRIX)] * 4, usages, accumulating=False)
    assert [x.route.prefetch_group for x in leaves] == [1, 0, 0, 0]


@pytest.mark.parametrize("width", [128, 8192])
def test_a_remat_round_more_layers_than_the_budget_holds_is_not_prefetched(width):
    layer = gpt_layer(width)
    assert groups([layer * 5, layer]) == [0] * 20 + [1] * 4
    assert groups([[(width, width)] * 16] * 2) == [0] * 16 + [1] * 16
    *many, last = prefetched([layer * 6, layer[:1]])
    reason = "not prefetched: one remat or cond uses too many weights"
    assert {(x.schedule.name, x.prefetch_group, x.reasons) for x in many} == {
        ("HOISTED", None, (reason,))
    }
    assert (last.schedule.name, last.prefetch_group, last.reasons) == ("PREFETCHED", 0, ())


@pytest.mark.parametrize(
    ("leaf_bytes", "typical"),
    [
        ([], 0),
        ([5], 5),
        ([1, 100], 100),
        ([3, 1, 4, 4] * 9, 4),
        ([1] * 99 + [7] * 9 + [999] * 2, 7),
    ],
)
def test_the_budget_is_fifteen_typical_leaves(leaf_bytes, typical):
    assert prefetch_budget(leaf_bytes) == 15 * typical
