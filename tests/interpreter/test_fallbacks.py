"""A fallback is exact and loud, and sends no more than ZeRO-3 in bfloat16 would."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import zeropp_jax as zpp
from helpers import (
    assert_close,
    compile_step,
    cross_node_bits,
    mesh_of,
    normal,
    one_device_step,
    sharded_step,
)
from lib import hlo

ROWS, STEPS = 32, 4


def layer(x, w):
    return jnp.tanh(x @ w)


def mapped(**options):
    def f(x, w):
        rows = jax.P(("node", "local"))
        body = jax.jit(lambda x, w: layer(layer(x, w.T), w))
        return jax.shard_map(
            body, mesh=mesh_of(), in_specs=(rows, jax.P()), out_specs=rows, **options
        )(x, w)

    return f


def changed_in_a_loop(x, w):
    return lax.scan(lambda c, _: ((layer(*c), jnp.sin(c[1])), None), (x, w), length=2)[0][0]


def stacked_by_a_scan(x, w):
    _, stack = lax.scan(lambda _, scale: (None, w * scale), None, jnp.arange(1, 3, dtype=w.dtype))
    return layer(layer(x, stack[0]), stack[1])


def summed_by_a_scan(x, w):
    return layer(x, lax.scan(lambda c, _: (c + w / 2, None), jnp.zeros_like(w), length=2)[0])


def solved(x, w):
    matrix = (w / 4 + jnp.eye(len(w))).astype(jnp.float32)
    rows = x.reshape(-1, len(w)).astype(jnp.float32)
    return (rows @ jnp.linalg.inv(matrix)).reshape(x.shape)


USES = {
    "sort": ("sort", lambda x, w: layer(x, jnp.sort(w, axis=0))),
    "scatter": ("scatter", lambda x, w: layer(x, w.at[0].set(0))),
    "solver": ("lu", solved),
    "written into the batch": (
        "scatter",
        lambda x, w: layer(x, w).at[:, 0].set(w[0]).at[0, 1].set(w[1]),
    ),
    "shard_map": ("shard_map", mapped()),
    "cond": ("cond", lambda x, w: layer(x, lax.cond(x.sum() > -1e9, jnp.sin, jnp.cos, w))),
    "remat": ("remat2", lambda x, w: layer(x, jax.checkpoint(jnp.sin)(w))),
    "changed in a loop": ("scan", changed_in_a_loop),
    "stacked by a scan": ("scan", stacked_by_a_scan),
    "summed by a scan": ("scan", summed_by_a_scan),
    "scan over a new stack": (
        "scan",
        lambda x, w: lax.scan(lambda x, w: (layer(x, w), None), x, jnp.stack([w, w.T]))[0],
    ),
    "penalty": ("dot_general", lambda x, w: layer(x, w) + jnp.mean(jnp.square(w.T @ w))),
    "reshaped": ("reshape", lambda x, w: x * jnp.mean(w.reshape(4, -1) ** 2)),
}


def case(name, width=16):
    def loss(params, x):
        y = USES[name][1](x.astype(params["w"].dtype), params["w"])
        return jnp.mean(jnp.cos(1 + y.astype(jnp.float32)))

    params = normal({"w": (width, width)}, scale=width**-0.5)
    return loss, params, normal((ROWS, STEPS, width), seed=1, scale=1)


@pytest.mark.parametrize("name", USES)
def test_a_fallback_is_exact_and_loud(name):
    (loss, params, x), operation = case(name), USES[name][0]
    named = rf"w in {operation} at .*test_fallbacks\.py"
    with pytest.raises(zpp.FallbackError, match=named):
        sharded_step(zpp.Zero(mesh_of(), min_shard_size=0, strict=True), loss, params, x)

    zero = zpp.Zero(mesh_of(), secondary_partition=True, min_shard_size=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = sharded_step(zero, loss, params, x)
        jax.eval_shape(zero.wrap(loss), params, x)
    (warning,) = (w for w in caught if w.category is zpp.FallbackWarning)
    assert re.search(named, str(warning.message))
    assert_close(got, one_device_step(loss, params, x))
    (leaf,) = zero.report(loss, params, x).leaves
    assert (leaf.status, leaf.fallbacks[0]) == ("fallback", operation)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::zeropp_jax.FallbackWarning")
@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize(
    ("options", "microbatches", "most"),
    [
        ({}, 1, 48),
        (dict(secondary_partition=True), 4, 32),
        (dict(secondary_partition=True, quantized_weights=True, quantized_gradients=True), 4, 13.4),
    ],
    ids=["ZeRO-3", "hpZ", "ZeRO++"],
)
def test_it_moves_no_activations_and_crosses_nodes_once(name, options, microbatches, most):
    loss, params, x = case(name, 512)
    zero = zpp.Zero(mesh_of(), compute_dtype=jnp.bfloat16, **options)
    compiled = compile_step(
        zero,
        loss,
        params,
        zero.shard_batch(x),
        microbatches=microbatches,
        microbatch_weight=lambda _: 1,
    )
    found = hlo.collectives(compiled, 4)
    assert not [
        c for c in found if not re.search("weights_|gradients_", c.name) and c.elements > 1024
    ]
    assert cross_node_bits(compiled, params) <= most + 1


@pytest.mark.parametrize(
    "f",
    [
        lambda x, w: x @ w + jnp.sum((w - w.T) ** 2),
        lambda x, w: jax.scipy.linalg.solve_triangular(w + jnp.eye(256), x.T),
    ],
    ids=["symmetry penalty", "triangular solve"],
)
def test_these_need_no_fallback_to_cross_nodes_once(f):
    def loss(w, x):
        return jnp.mean(jnp.cos(f(x, w)))

    w, x = normal((256, 256), scale=0.003), normal((ROWS, 256), 1)
    zero = zpp.Zero(mesh_of(), secondary_partition=True, strict=True)
    compiled = compile_step(zero, loss, w, zero.shard_batch(x))
    assert_close(compiled(zero.shard_params(w), zero.shard_batch(x)), one_device_step(loss, w, x))
    assert cross_node_bits(compiled, w) == pytest.approx(2 * 32, abs=0.1)


def test_a_small_leaf_falls_back_quietly_but_is_reported():
    loss, params, x = case("sort")
    zero = zpp.Zero(mesh_of(), strict=True)
    assert_close(sharded_step(zero, loss, params, x), one_device_step(loss, params, x))
    assert zero.report(loss, params, x).leaves[0].status == "fallback"


@pytest.mark.filterwarnings("ignore::zeropp_jax.FallbackWarning")
def test_an_element_that_it_leaves_out_gets_no_noise():
    def loss(w, x):
        return jnp.mean(jnp.cos(1 + x @ w.at[np.diag_indices(256)].set(0)))

    zero, w, x = zpp.Zero.plus_plus(mesh_of()), normal((256, 256)), normal((ROWS, 256), 1)
    _, got = sharded_step(zero, loss, w, x)
    assert not np.diag(got).any()
    assert np.mean(got != 0) > 0.9


@pytest.mark.filterwarnings("ignore::zeropp_jax.FallbackWarning")
def test_an_unused_result_with_an_infinite_derivative_gives_no_nan():
    def loss(w, x):
        values, vectors = jnp.linalg.eigh(w)
        return jnp.sum(jnp.sin(x * values @ lax.stop_gradient(vectors)))

    w, x = np.eye(16, dtype=np.float32), normal((ROWS, 16))
    got = sharded_step(zpp.Zero(mesh_of(), min_shard_size=0), loss, w, x)
    assert_close(got, one_device_step(loss, w, x))
