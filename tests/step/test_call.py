"""How a wrapped function takes its arguments, and that it keeps nothing of a trace."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import zeropp_jax as zpp
from helpers import mesh_of, normal, own_mesh

PARAMS, X = normal({"w": (8, 8)}), normal((8, 8), seed=1)


def loss(params, x):
    return jnp.mean(x @ params["w"])


def make_model():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    return nnx.Sequential(*layers)


def evaluation(zero):
    return zero.wrap(loss)(PARAMS, X)


def training_step(zero):
    tx = zero.shard_optimizer(zpp.dynamic_loss_scale(optax.adam(0.1)), offload=True)
    params = zero.init(lambda: jax.tree.map(jnp.asarray, PARAMS))
    state, copy = tx.init(params), zero.init_weight_copy(params)
    f = zero.value_and_grad(loss)
    _, grads = f(params, X, weight_copy=copy, loss_scale=zpp.loss_scale(state))
    return tx.update(grads, state, params), zero.refresh_weight_copy(copy, params)


def report(zero):
    zero.report(loss, PARAMS, X)


def nnx_microbatches(zero):
    f = zero.value_and_grad(lambda model, x: model(x).mean(), microbatches=2)
    return f(zero.init(make_model), X)


@pytest.mark.parametrize(
    ("mesh", "f"),
    [
        ("1x1", evaluation),
        *(("2x2", f) for f in (evaluation, training_step, report, nnx_microbatches)),
    ],
)
def test_no_tracer_leaks(mesh, f, request):
    gc.freeze()  # Else the check would search all that earlier tests have left, at every trace.
    request.addfinalizer(gc.unfreeze)
    zero = zpp.Zero(mesh_of(mesh))
    with jax.checking_leaks():
        jax.eval_shape(lambda: f(zero))


@pytest.mark.quick
def test_a_loss_gets_every_keyword_but_weight_copy_and_loss_scale():
    zero, seen = zpp.Zero(mesh_of("2x2")), []

    def f(params, x, **keywords):
        seen.append(keywords)
        return loss(params, x)

    keywords = dict(rounding_key="mine", weight_copy=None)
    jax.eval_shape(lambda: zero.wrap(f)(PARAMS, X, **keywords))
    jax.eval_shape(lambda: zero.value_and_grad(f)(PARAMS, X, loss_scale=2, **keywords))
    zero.report(f, PARAMS, X, loss_scale=2, **keywords)
    assert seen == [{"rounding_key": "mine"}] * 3


@pytest.mark.quick
def test_a_loss_that_fails_on_both_kinds_of_axes_shows_both_errors():
    def f(params, x):
        raise (KeyError if jax.sharding.get_abstract_mesh().explicit_axes else IndexError)("Auto")

    zero = zpp.Zero(own_mesh(True, node=2, local=2))
    with pytest.raises(IndexError, match="The mesh has Explicit axes") as caught:
        jax.eval_shape(zero.wrap(f), PARAMS, X)
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_nnx_state_inside_the_batch_argument_is_updated(microbatches):
    def f(params, batch):
        batch["calls"][...] += 1.0
        return loss(params, batch["x"])

    calls = nnx.Variable(jnp.float32(5))
    step = zpp.Zero(mesh_of("2x2")).value_and_grad(f, microbatches=microbatches)
    value, _ = nnx.jit(step)(PARAMS, {"x": X, "calls": calls})
    assert calls[...] == 5 + microbatches
    np.testing.assert_allclose(value, np.mean(X @ PARAMS["w"]), rtol=1e-5)
