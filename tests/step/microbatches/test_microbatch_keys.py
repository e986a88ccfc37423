"""Each micro-batch draws its own random numbers, however the key was made."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax, random

import zeropp_jax as zpp
from helpers import assert_close, jitted, mesh_of, normal, one_device_step

ZERO, W, X = zpp.Zero(mesh_of("2x2")), normal((4, 4)), normal((12, 4), seed=1)
KEY, RAW = random.key(0), random.PRNGKey(0)


def noise(key, x):
    return random.uniform(key, x.shape)


def in_custom_vjp(draw):
    f = jax.custom_vjp(draw)
    f.defvjp(lambda *args: (draw(*args), None), lambda *_: (None, None))
    return f


def by_row(x, _):
    keys = jax.vmap(random.fold_in, (None, 0))(KEY, jnp.arange(len(x)))
    return jax.vmap(noise)(keys, x)


DRAWS = {
    "closed over": (lambda x, _: noise(KEY, x), None),
    "closed over, raw": (lambda x, _: noise(RAW, x), None),
    "with the step": (lambda x, step: noise(random.fold_in(KEY, step), x), 3),
    "from a seed": (lambda x, seed: noise(random.PRNGKey(seed), x), 3),
    "from a row": (lambda x, _: noise(random.key((x[:, 0] < 9).astype(int)[0]), x), None),
    "raw keys": (lambda x, keys: noise(keys[1], x), random.split(RAW, 3)),
    "another generator": (lambda x, seed: noise(random.key(seed, impl="rbg"), x), 3),
    "new streams": (lambda x, seed: nnx.Rngs(random.key(seed)).uniform(x.shape), 3),
    "by row": (by_row, None),
    "in a scan": (lambda x, _: lax.map(lambda i: noise(random.key(i), x), jnp.arange(2)), None),
    "in remat": (jax.checkpoint(lambda x, seed: noise(random.key(seed), x)), 3),
    "in a loop of its own": (lambda x, _: random.gamma(KEY, 2.0, x.shape), None),
    "in custom_vjp": (lambda x, key: in_custom_vjp(noise)(key, x), RAW),
}  # fmt: skip


def draws(draw, *rest, **options):
    def loss(w, x, *rest):
        return jnp.sum(x @ w), draw(x, *rest)

    return jitted(ZERO, loss, has_aux=True, microbatches=3, **options)(W, X, *rest)[0][1]


@pytest.mark.parametrize(
    "name",
    [x if i % 3 == 0 else pytest.param(x, marks=pytest.mark.slow) for i, x in enumerate(DRAWS)],
)
def test_no_number_comes_twice(name):
    found = draws(*DRAWS[name])
    assert len(np.unique(found)) == found.size


def test_a_key_that_is_carried_unchanged_is_folded_too():
    def loss(w, x, key):
        return jnp.sum(x @ w), (noise(key, x), jnp.where(x.sum() < 99, key, 0))

    options = dict(has_aux=True, microbatches=3, microbatch_carry=lambda aux, _: aux[1:])
    found, _ = jitted(ZERO, loss, **options)(W, X, RAW)[0][1]
    assert len(np.unique(found)) == found.size


def test_that_holds_with_microbatch_weight_too():
    found = draws(lambda x: noise(KEY, x), microbatch_weight=len)
    assert len(np.unique(found)) == found.size


@pytest.mark.parametrize("key", [KEY, RAW])
def test_an_argument_is_folded_with_the_micro_batch_s_number(key):
    want = [random.bits(random.split(random.fold_in(key, i))[1]) for i in range(3)]
    np.testing.assert_array_equal(
        draws(lambda _, key: random.bits(random.split(key)[1]), key), want
    )


def test_data_that_looks_like_a_key_a_fixed_projection_and_the_rows_own_keys_are_left_alone():
    def loss(w, x, sizes, pairs, keys):
        fixed = random.normal(random.key(7), (4, 4))
        y = x @ w @ fixed * jax.vmap(noise)(keys, x)
        return jnp.mean(y**2) * pairs.sum() / sizes[0]

    rest = np.array([3, 7], np.uint32), np.ones((3, 2), np.uint32), random.split(RAW, 12)
    got = jitted(ZERO, loss, microbatches=3)(W, X, *rest)
    assert_close(got, one_device_step(loss, W, X, *rest))


def test_a_key_that_cannot_be_reached_is_refused():
    draw = in_custom_vjp(lambda x, seed: noise(random.key(seed), x))
    with pytest.raises(ValueError, match=r"makes a PRNG key inside custom_vjp_call at .*keys.py"):
        draws(draw, 3)
