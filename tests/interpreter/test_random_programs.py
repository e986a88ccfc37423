"""No program, mesh or plan gives a wrong gradient. Set PROGRAMS=start:stop to try other seeds."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree

import zeropp_jax as zpp
from helpers import (
    EXACT_PLANS,
    assert_close,
    jitted,
    mesh_of,
    normal,
    one_device_step,
    own_mesh,
    sharded_step,
)
from programs import mystery, random_program

# Three seeds for each setup, and two that add the operations that those lack. A test checks that.
DEFAULT_SEEDS = [*range(144, 162), 45, 117]
CHOSEN = os.environ.get("PROGRAMS")
SEEDS = range(*map(int, CHOSEN.split(":"))) if CHOSEN else DEFAULT_SEEDS
SETUPS = [
    lambda: (mesh_of("2x2"), 4, {}),
    lambda: (mesh_of("3x2"), 6, {}),
    lambda: (mesh_of("2x2"), 4, dict(replica_axis="node")),
    lambda: (own_mesh(node=2, local=2, model=2), 4, {}),
    lambda: (own_mesh(pod=2, node=2, local=2), 8, dict(replica_axis="pod")),
    lambda: (own_mesh(node=2, local=2, explicit=True), 4, {}),
]


@pytest.mark.quick
def test_the_default_seeds_use_every_operation_of_the_generator():
    """If this fails after a change to the generator, add seeds that use what is missing."""
    builders = [random_program(x, SETUPS[x % len(SETUPS)]()[1])[3] for x in DEFAULT_SEEDS]
    assert set().union(*(x.used for x in builders)) == set().union(*(x.offered for x in builders))


@pytest.mark.filterwarnings("ignore::zeropp_jax.FallbackWarning")
@pytest.mark.parametrize(
    "seed",
    [x if x in SEEDS[: len(SETUPS)] else pytest.param(x, marks=pytest.mark.slow) for x in SEEDS],
)
@pytest.mark.parametrize("microbatches", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_random_program(seed, microbatches):
    mesh, devices, axes = SETUPS[seed % len(SETUPS)]()
    loss, params, batch, builder = random_program(seed, devices)
    plan = builder.pick(*EXACT_PLANS.values(), {})
    overlap = seed // len(SETUPS) % 2 == microbatches % 2
    zero = zpp.Zero(mesh, min_shard_size=builder.pick(0, 0, 0, 40), overlap=overlap, **axes, **plan)
    trainable = [i == 0 or builder.pick(True, True, True, False) for i in range(len(params))]
    parts = [batch, (-batch[0], batch[1])][:microbatches]
    whole = jax.tree.map(functools.partial(joined, devices), *parts)
    # Some programs have a weight for each row, and so no loss of the whole batch.
    weight = None if fits(loss, params, whole) else lambda _: 1
    # A program's custom gradient need not be linear, so it matters where each part is scaled.
    inside, outside = (1, microbatches) if weight else (microbatches, 1)
    steps = [one_device_step(lambda *a: loss(*a) / inside, params, part) for part in parts]
    value, grads = jax.tree.map(lambda *leaves: sum(leaves) / outside, *steps)
    seen = take_effects(builder)
    grads = [grad * flag for grad, flag in zip(grads, trainable, strict=True)]

    def split(w):
        dims = [d for d, n in enumerate(w.shape) if n and n % 2 == 0 and "model" in mesh.shape]
        spec = builder.pick(jax.P(), *(jax.P(*[None] * d, "model") for d in dims))
        return jax.device_put(w, jax.NamedSharding(mesh, spec))

    params, copy = zero.shard_params(list(map(split, params))), None
    if microbatches > 1 and builder.pick(True, False):
        copy = zero.init_weight_copy(params, trainable=trainable, include_trained=True)
    options = dict(microbatches=microbatches, microbatch_weight=weight)
    step = jitted(zero, loss, trainable=trainable, **options)
    got = jax.device_get(step(params, zero.shard_batch(whole), weight_copy=copy))
    assert_same_step(got, (value, grads))
    np.testing.assert_allclose(take_effects(builder), seen, rtol=1e-4, strict=True)


def joined(devices, *parts):
    """The batch whose micro-batches these are."""
    rows = np.concatenate([x.reshape(devices, -1, *x.shape[1:]) for x in parts], axis=1)
    return rows.reshape(-1, *rows.shape[2:])


def fits(loss, params, batch):
    try:
        jax.eval_shape(loss, params, batch)
    except TypeError:
        return False
    return True


def both_ways(tree):
    return jax.tree.map(lambda x: jnp.stack([x, -x]), tree)


OUTER = {
    "vmap over batches": lambda f, p, x: jax.vmap(f, (None, 0))(p, both_ways(x)).sum(),
    "vmap over models": lambda f, p, x: jax.vmap(f, (0, None))(both_ways(p), x) @ np.r_[1.0, 2],
    "scan": lambda f, p, x: lax.map(lambda x: f(p, x), both_ways(x)).sum(),
    "jit in remat": lambda f, p, x: jax.checkpoint(jax.jit(f))(p, x),
    "cond": lambda f, p, x: lax.cond(x[0].sum() < 1e9, f, lambda *_: 0.0, p, x),
}


@pytest.mark.filterwarnings("ignore::zeropp_jax.FallbackWarning")
@pytest.mark.parametrize(
    "seed",
    [
        x if x in SEEDS[:2] else pytest.param(x, marks=pytest.mark.slow)
        for x in SEEDS[: len(SEEDS) // 2]
    ],
)
def test_a_random_program_under_another_transformation_with_overlap(seed):
    mesh, devices, axes = SETUPS[seed % len(SETUPS)]()
    loss, params, batch, builder = random_program(seed, devices)
    plan = builder.pick(*EXACT_PLANS.values(), {})
    zero = zpp.Zero(mesh, min_shard_size=0, overlap=True, **axes, **plan)
    ragged = "ragged_dot" in str(jax.make_jaxpr(loss)(params, batch))  # JAX cannot `vmap` those.
    names = [name for name in OUTER if not (ragged and "vmap" in name)]
    outer = OUTER[names[seed % len(names)]]
    want = one_device_step(functools.partial(outer, loss), params, batch)
    seen = take_effects(builder)
    step = jax.value_and_grad(functools.partial(outer, zero.wrap(loss)))
    step = jax.jit(step, compiler_options=zero.compiler_options)
    with jax.set_mesh(mesh):
        got = jax.device_get(step(zero.shard_params(params), zero.shard_batch(batch)))
    assert_same_step(got, want)
    np.testing.assert_allclose(take_effects(builder), seen, rtol=1e-4, strict=True)


def take_effects(builder):
    jax.effects_barrier()
    seen, builder.seen = builder.seen, []
    return np.sort(seen)


def assert_same_step(got, want):
    assert_close(got[0], want[0])
    noise = 2e-5 * np.abs(ravel_pytree(want[1])[0]).max()
    for a, b in zip(got[1], want[1], strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=noise, strict=True)


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, x: ((x @ mystery.bind(w)) ** 3).sum(),
        lambda w, x: ((mystery.bind(x @ w) @ mystery.bind(w.T)) ** 3).sum(),
    ],
)
def test_an_unknown_primitive_falls_back(loss):
    w, x = normal((16, 16)), normal((24, 16), seed=1)
    with pytest.warns(zpp.FallbackWarning, match="in mystery at"):
        got = sharded_step(zpp.Zero(mesh_of(), min_shard_size=0), loss, w, x)
    assert_close(got, one_device_step(loss, w, x))
