"""An optimizer's matrix products stay inside a node, so that each matrix crosses nodes once."""

import jax
import jax.numpy as jnp
import optax
import pytest

import zeropp_jax as zpp
from helpers import assert_close, cross_node_bits, mesh_of, normal, own_mesh

SHAPES = {"wide": (256, 512), "tall": (512, 256), "square": (256, 256)}


def written_out():
    """Two Newton-Schulz steps in a Python loop, in part under `jit`, and a decay after them."""

    def orthogonalize(x, w):
        x = x / jnp.linalg.norm(x)
        for _ in range(2):
            x = 1.5 * x - 0.5 * jax.jit(lambda x: x @ x.T)(x) @ x
        return x + 0.1 * w

    return optax.chain(optax.trace(0.9), optax.stateless_with_tree_map(orthogonalize))


MUON = optax.contrib.muon(1e-2, weight_decay=0.1)
OPTIMIZERS = {
    "Muon": MUON,
    "written out": written_out(),
    "in a branch": optax.apply_if_finite(MUON, 3),
}


def compiled_update(zero, tx, **options):
    params, grads = (zero.shard_params(normal(SHAPES, seed)) for seed in (0, 1))
    sharded = zero.shard_optimizer(tx, **options)
    arguments = grads, sharded.init(params), params
    return jax.jit(sharded.update).lower(*arguments).compile(), arguments


def check(zero, tx, **options):
    compiled, arguments = compiled_update(zero, tx, **options)
    params = normal(SHAPES)
    want, _ = jax.jit(tx.update)(normal(SHAPES, 1), tx.init(params), params)
    assert_close(compiled(*arguments)[0], want, 2e-5)
    return cross_node_bits(compiled, params)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_update_is_plain_optaxs_after_one_exact_gather(name):
    assert check(zpp.Zero(mesh_of()), OPTIMIZERS[name]) == pytest.approx(32, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "options", "most"),
    [
        (mesh_of, dict(replica_axis="node"), 0.1),
        (lambda: own_mesh(True, node=2, local=4), {}, 32.1),
        (lambda: own_mesh(node=2, local=2, model=2), {}, 64.1),  # Two copies of the state.
        (lambda: own_mesh(True, fsdp=8), dict(data_axis="fsdp", local_size=4), 56.1),
    ],
)
def test_on_other_meshes(mesh, options, most):
    assert check(zpp.Zero(mesh(), **options), MUON) < most


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::zeropp_jax.FallbackWarning")
def test_with_offload():
    assert check(zpp.Zero(mesh_of()), MUON, offload=True) == pytest.approx(32, abs=0.1)


def test_inner_products_gather_nothing():
    def normalized(x, _):
        return x / jnp.sqrt(jnp.einsum("ij,ij->", x, x))

    assert check(zpp.Zero(mesh_of()), optax.stateless_with_tree_map(normalized)) < 0.1
