"""No program, mesh or plan gives a wrong gradient. Set PROGRAMS=start:stop to try other seeds."""

import os

import jax
import numpy as np
import pytest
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

SEEDS = range(*map(int, os.environ.get("PROGRAMS", "144:162").split(":")))
SETUPS = [
    lambda: (mesh_of("2x2"), 4, {}),
    lambda: (mesh_of("3x2"), 6, {}),
    lambda: (mesh_of("2x2"), 4, dict(replica_axis="node")),
    lambda: (own_mesh(node=2, local=2, model=2), 4, {}),
    lambda: (own_mesh(pod=2, node=2, local=2), 8, dict(replica_axis="pod")),
    lambda: (own_mesh(node=2, local=2, explicit=True), 4, {}),
]


@pytest.mark.filterwarnings("ignore::zeropp_jax.FallbackWarning")
@pytest.mark.parametrize(
    "seed",
    [x if x in SEEDS[: len(SETUPS)] else pytest.param(x, marks=pytest.mark.slow) for x in SEEDS],
)
@pytest.mark.parametrize("microbatches", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_random_program(seed, microbatches):
    mesh, devices, axes = SETUPS[seed % len(SETUPS)]()
    loss, params, x, builder = random_program(seed, devices)
    plan = builder.pick(*EXACT_PLANS.values(), {})
    overlap = seed // len(SETUPS) % 2 == microbatches % 2
    zero = zpp.Zero(mesh, min_shard_size=builder.pick(0, 0, 0, 40), overlap=overlap, **axes, **plan)
    trainable = [i == 0 or builder.pick(True, True, True, False) for i in range(len(params))]
    parts = [x, -x][:microbatches]
    # Each part is differentiated alone, since a program's custom gradient need not be linear.
    steps = [one_device_step(loss, params, part) for part in parts]
    value, grads = jax.tree.map(lambda *leaves: sum(leaves) / len(leaves), *steps)
    x = np.concatenate([part.reshape(devices, -1, *x.shape[1:]) for part in parts], axis=1)
    x = x.reshape(-1, *x.shape[2:])
    grads = [grad * flag for grad, flag in zip(grads, trainable, strict=True)]

    def split(w):
        dims = [d for d, n in enumerate(w.shape) if n and n % 2 == 0 and "model" in mesh.shape]
        spec = builder.pick(jax.P(), *(jax.P(*[None] * d, "model") for d in dims))
        return jax.device_put(w, jax.NamedSharding(mesh, spec))

    params, copy = zero.shard_params(list(map(split, params))), None
    if microbatches > 1 and builder.pick(True, False):
        copy = zero.init_weight_copy(params, trainable=trainable, include_trained=True)
    step = jitted(zero, loss, trainable=trainable, microbatches=microbatches)
    got = jax.device_get(step(params, zero.shard_batch(x), weight_copy=copy))
    assert_close(got[0], value)
    noise = 2e-5 * np.abs(ravel_pytree(grads)[0]).max()
    for a, b in zip(got[1], grads, strict=True):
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
