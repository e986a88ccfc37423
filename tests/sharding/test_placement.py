"""Where each leaf is split, by hand and by property."""

import math

import jax
import numpy as np
import pytest
from jax import P

import zeropp_jax as zpp
from helpers import mesh_of, own_mesh

pytestmark = pytest.mark.quick

BOTH = "local", "node"


def sharding(zero, shape, name="w"):
    return zero.abstract({name: jax.ShapeDtypeStruct(shape, np.float32)})[name].sharding


PLACES = {
    "the first long dimension": ("2x4", (256, 1024), P(BOTH)),
    "a long one before a short one": ("2x4", (64, 256), P(None, BOTH)),
    "the longest of short ones": ("2x4", (16, 32, 64), P(None, None, BOTH)),
    "not the one that may number layers": ("2x4", (128, 8), P(None, BOTH)),
    "that one if nothing else divides": ("2x4", (8, 7), P(BOTH)),
    "a vector": ("2x4", (24,), P(BOTH)),
    "past a long one that does not divide": ("2x4", (50257, 768), P(None, BOTH)),
    "one dimension for each hop": ("2x4", (260, 258), P("local", "node")),
    "inside the node only": ("3x2", (256, 256), P("local")),
    "across nodes only": ("3x2", (9, 7), P("node")),
    "the node's split before the other": ("2x4", (4,), P("local")),
    "nothing divides": ("2x4", (7, 13), P()),
    "a scalar": ("2x4", (), P()),
    "an empty leaf": ("2x4", (0, 256), P()),
    "one node": ("1x8", (256, 256), P("local")),
    "one device a node": ("8x1", (256, 256), P("node")),
    "one device": ("1x1", (256, 256), P()),
}


@pytest.mark.parametrize("case", PLACES)
def test_where_a_leaf_is_split(case):
    mesh, shape, want = PLACES[case]
    assert sharding(zpp.Zero(mesh_of(mesh)), shape).spec == want


@pytest.mark.parametrize(
    ("options", "want"),
    [
        (dict(stage=0), P()),
        (dict(stage=1), P(BOTH)),
        (dict(min_shard_size=2**30), P(BOTH)),
        (dict(replica_axis="node"), P("local")),
        (dict(rules=[zpp.Rule("w", dim=-1)]), P(None, BOTH)),
        (dict(rules=[zpp.Rule("v", dim=1)]), P(BOTH)),
        (dict(rules=[zpp.Rule("w", dtype="float32"), zpp.Rule("*", dim=1)]), P(None, BOTH)),
        (dict(rules=[zpp.Rule("w", dim=0), zpp.Rule("*", dim=1)]), P(BOTH)),
    ],
    ids=str,
)
def test_what_options_change(options, want):
    assert sharding(zpp.Zero(mesh_of(), **options), (256, 256)).spec == want


@pytest.mark.parametrize(
    ("shape", "spec", "want"),
    [
        ((256, 256), P(None, "model"), P(BOTH, "model")),
        ((256, 256), P("model"), P("model", BOTH)),
        ((256, 7), P("model"), P(("model", *BOTH))),
        ((256, 256), P(), P(BOTH)),
    ],
    ids=str,
)
def test_the_plan_avoids_a_dimension_that_the_user_has_split(shape, spec, want):
    zero = zpp.Zero(own_mesh(node=2, local=2, model=2), rules=[zpp.Rule("w", spec=spec)])
    assert sharding(zero, shape).spec == want


@pytest.mark.parametrize("mesh", ["2x4", "3x2", "2x2"])
def test_a_leaf_is_split_over_all_devices_whenever_its_shape_allows(mesh):
    zero, rng = zpp.Zero(mesh_of(mesh)), np.random.default_rng(0)
    nodes, local_size = zero.mesh.devices.shape
    for _ in range(200):
        shape = rng.choice([1, 2, 3, 4, 6, 7, 12, 256, 258, 300], rng.integers(1, 4)).tolist()
        possible = any(
            a % local_size == 0 and (a // local_size if i == j else b) % nodes == 0
            for i, a in enumerate(shape)
            for j, b in enumerate(shape)
        )
        shard = sharding(zero, shape).shard_shape(tuple(shape))
        assert (math.prod(shard) * zero.mesh.size == math.prod(shape)) == possible, shape
