"""With quantization off, every plan gives one device's loss and gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import zeropp_jax as zpp
from gpt import GPT
from helpers import (
    EXACT_PLANS,
    MESHES,
    assert_close,
    mesh_of,
    normal,
    one_device_step,
    sharded_step,
)


def language_model(params, batch):
    """Tied embeddings, scanned and looped layers, and a mean over a mask that differs by row."""
    x = params["embedding"][batch["tokens"]]
    x, _ = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, params["scanned"])
    for w in params["looped"]:
        x = jnp.tanh(x @ w + params["bias"])
    losses = optax.softmax_cross_entropy_with_integer_labels(
        x @ params["embedding"].T, batch["labels"]
    )
    return jnp.sum(losses * batch["mask"]) / jnp.sum(batch["mask"])


def meshes(quick):
    return [x if x == quick else pytest.param(x, marks=pytest.mark.slow) for x in MESHES]


@functools.cache
def language_model_case():
    rng = np.random.default_rng(0)
    shapes = {"embedding": (50, 32), "scanned": (3, 32, 32), "looped": [(32, 48), (48, 32)]}
    params = normal(shapes | {"bias": (1,)})
    tokens, labels = rng.integers(50, size=(2, 24, 6))
    batch = {
        "tokens": tokens,
        "labels": labels,
        "mask": np.arange(6) < rng.integers(7, size=(24, 1)),
    }
    return params, batch, one_device_step(language_model, params, batch)


@pytest.mark.parametrize("plan", EXACT_PLANS)
@pytest.mark.parametrize("mesh", meshes(quick="2x4"))
def test_a_language_model(mesh, plan):
    params, batch, want = language_model_case()
    zero = zpp.Zero(mesh_of(mesh), min_shard_size=64, strict=True, **EXACT_PLANS[plan])
    assert_close(sharded_step(zero, language_model, params, batch), want)


def odd_shapes(params, x):
    y = jnp.tanh((x[:, :7] * params["scalar"]) @ params["matrix"])
    z = jnp.sin(x[:, :3] + params["three"]).sum(1) + jnp.tanh(x @ params["long"])
    return jnp.mean(y.sum(1) * z)


@pytest.mark.parametrize("plan", EXACT_PLANS)
@pytest.mark.parametrize("mesh", meshes(quick="3x2"))
def test_leaves_that_nothing_divides(mesh, plan):
    params = normal({"scalar": (), "three": (3,), "matrix": (7, 13), "long": (2305,)})
    x = normal((24, 2305), seed=1, scale=0.1)
    zero = zpp.Zero(mesh_of(mesh), min_shard_size=0, strict=True, **EXACT_PLANS[plan])
    assert_close(sharded_step(zero, odd_shapes, params, x), one_device_step(odd_shapes, params, x))


def tied_table(table, tokens):
    return jnp.mean(jax.nn.logsumexp(table[tokens] @ table.T, axis=-1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "plan"),
    [("2x4", "hpZ"), ("3x2", "stage1"), ("1x8", "stage2"), ("8x1", "stage3"), ("1x1", "stage0")],
)
def test_gpt2s_embedding_table(mesh, plan):
    table, tokens = normal((50257, 768), scale=0.1), np.linspace(0, 50256, 24, dtype=np.int32)
    zero = zpp.Zero(mesh_of(mesh), min_shard_size=0, strict=True, **EXACT_PLANS[plan])
    got = sharded_step(zero, tied_table, table, tokens)
    assert_close(got, one_device_step(tied_table, table, tokens))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "scan", "remat"), [("2x4", True, True), ("3x2", True, False), ("2x4", False, True)]
)
def test_a_flax_gpt(mesh, scan, remat):
    model = GPT(
        vocabulary=50, context=16, width=32, layers=3 if scan else 2, scan=scan, remat=remat
    )
    tokens = np.random.default_rng(0).integers(50, size=(24, 9))
    params = jax.jit(model.init)(jax.random.key(0), tokens)
    zero = zpp.Zero(mesh_of(mesh), secondary_partition=True, min_shard_size=512, strict=True)
    got = sharded_step(zero, model.loss, params, tokens)
    assert_close(got, one_device_step(model.loss, params, tokens))
