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


def test_a_low_rank_projection_gathers_nothing():
    def projected(x, _):
        basis = normal((len(x), 4))
        return basis @ (basis.T @ x)

    assert check(zpp.Zero(mesh_of()), optax.stateless_with_tree_map(projected)) < 4


@pytest.mark.parametrize(
    "between",
    [
        lambda x: jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh_of(), jax.P("node"))),
        lambda x: jax.pure_callback(lambda x: x, x, x),
    ],
    ids=["constraint", "callback"],
)
def test_what_names_devices_stays_outside(between):
    # It is only compiled: with eight devices on two cores, a callback can starve their collectives.
    tx = optax.stateless_with_tree_map(lambda x, _: between(x @ x.T) @ x)
    compiled, _ = compiled_update(zpp.Zero(mesh_of()), tx)
    assert "shard_map/dot_general" in compiled.as_text()


def test_a_line_search_through_a_wrapped_loss():
    def loss(w, x):
        return jnp.mean((x @ w - x) ** 2)

    def update(tx, f, w, x):
        value, grad = jax.value_and_grad(f)(w, x)
        options = dict(value=value, grad=grad, value_fn=lambda w: f(w, x))
        return jax.jit(lambda state: tx.update(grad, state, w, **options)[0])(tx.init(w))

    zero, w, x = zpp.Zero(mesh_of()), jnp.asarray(normal((64, 64))), normal((64, 64), 1)
    tx = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(3))
    got = update(zero.shard_optimizer(tx), jax.jit(zero.wrap(loss)), zero.shard_params(w), x)
    assert_close(got, update(tx, loss, w, x))


def test_inner_products_gather_nothing():
    def normalized(x, _):
        return x / jnp.sqrt(jnp.einsum("ij,ij->", x, x))

    assert check(zpp.Zero(mesh_of()), optax.stateless_with_tree_map(normalized)) < 0.1
