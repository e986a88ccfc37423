"""What each collective is given: aligned payloads, and a reduce-scatter inside a TPU slice."""

import collections
import math

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import jaxprs_in_params

import zeropp_jax as zpp
from helpers import assert_close, mesh_of, normal, one_device_step, sharded_step, traffic
from zeropp_jax._sharding.mesh_info import MeshInfo

# Shards with odd numbers of blocks and of elements, and leaves that are too small to quantize.
PARAMS = normal({"a": (264, 100), "b": (100, 330), "c": (330, 7), "bias": (24,)}, scale=0.1)
BATCH = normal((24, 264), seed=1, scale=1)


def loss(params, x):
    x = x.astype(params["a"].dtype)
    for name in "abc":
        x = jnp.tanh(x @ params[name])
    return jnp.mean(x.astype(jnp.float32) ** 2) + jnp.mean(params["bias"] ** 2)


def payloads(jaxpr):
    """Each collective's name, its axes, and the bytes that it sends to one peer."""
    for eqn in jaxpr.eqns:
        for inner in jaxprs_in_params(eqn.params):
            yield from payloads(inner)
        name = eqn.primitive.name
        if name.startswith(("all_gather", "all_to_all", "reduce_scatter")):
            x, axes = eqn.invars[0].aval, eqn.params["axis_name"]
            shape = x.shape if name.startswith("all_gather") else x.shape[1:]
            yield name, axes, math.prod(shape) * x.dtype.itemsize


@pytest.fixture
def torus(monkeypatch):
    """The CPU's devices take a TPU's routes."""
    monkeypatch.setattr(MeshInfo, "is_torus", property(lambda mesh_info: mesh_info.local_size > 1))
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize("mesh", ["2x4", "3x2"])
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("make", [zpp.Zero, zpp.Zero.plus_plus], ids=["ZeRO-3", "ZeRO++"])
def test_each_peers_payload_is_a_multiple_of_16_bytes(make, overlap, mesh):
    zero = make(mesh_of(mesh), compute_dtype=jnp.bfloat16, overlap=overlap)

    def step(params, batch):
        results = [zero.value_and_grad(loss)(params, batch)]
        if zero.secondary_partition:
            results.append(zero.refresh_weight_copy(zero.init_weight_copy(params), params, bits=2))
        return results

    found = list(payloads(jax.jit(step).trace(zero.abstract(PARAMS), BATCH).jaxpr.jaxpr))
    assert len(found) >= 8
    assert [x for x in found if x[2] % 16] == []


@pytest.mark.quick
@pytest.mark.parametrize(("platform", "want"), [("tpu", "reduce_scatter"), ("gpu", "all_to_all")])
def test_the_hop_inside_a_node_follows_the_platform(platform, want):
    device = jax.sharding.AbstractDevice("any", None, platform)
    auto = (jax.sharding.AxisType.Auto,) * 2
    mesh = jax.sharding.AbstractMesh((2, 4), ("node", "local"), auto, abstract_device=device)
    link = zpp.collectives.reduce_gradients()

    @jax.shard_map(mesh=mesh, in_specs=jax.P(("node", "local")), out_specs=jax.P())
    def f(gradient):
        return link.update(gradient, link.init(gradient))[0]

    hops = collections.defaultdict(list)
    for name, axes, _ in payloads(
        jax.make_jaxpr(f)(jax.ShapeDtypeStruct((512, 512), jnp.float32)).jaxpr
    ):
        hops[name].append(axes)
    assert ("local",) in hops[want]
    assert ("node",) in hops["all_to_all"]
    assert hops.keys() & {"reduce_scatter"} <= {want}


@pytest.mark.usefixtures("torus")
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-5), (dict(stage=1), 1e-5), (dict(quantized_gradients=True), 0.15)],
    ids=str,
)
def test_a_slices_reduce_scatter_gives_one_devices_gradients(options, tolerance, overlap):
    zero = zpp.Zero(mesh_of(), overlap=overlap, **options)
    want = one_device_step(loss, PARAMS, BATCH)
    assert_close(sharded_step(zero, loss, PARAMS, BATCH), want, tolerance)


@pytest.mark.usefixtures("torus")
def test_the_report_counts_a_slices_reduce_scatter():
    zero = zpp.Zero.plus_plus(mesh_of(), compute_dtype=jnp.bfloat16)
    found, report = traffic(zero, loss, PARAMS, BATCH), zero.report(loss, PARAMS, BATCH)
    assert {c.kind for c in found if "gradients_in_node" in c.name} == {"reduce-scatter"}
    assert report.in_node_bytes == pytest.approx(sum(c.in_node for c in found), rel=0.01)
    assert report.options["qgZ in-node"] == "inactive: a TPU slice sums by reduce-scatter"
