"""All options of steps, optimizers and weight copies take the same values and refuse them alike."""

import re

import jax
import numpy as np
import optax
import pytest

import zeropp_jax as zpp
from helpers import mesh_of, normal

pytestmark = pytest.mark.quick
ZERO, SGD = zpp.Zero(mesh_of("1x1")), optax.sgd(0.1)
PARAMS, X = normal({"a": (4, 4), "b": (4, 4)}), normal((2, 4))


def loss(params, x):
    return (x @ params["a"] @ params["b"]).sum()


def scaler(**options):
    tx = zpp.dynamic_loss_scale(SGD, **options)
    return jax.make_jaxpr(lambda params: tx.update(params, tx.init(params)))(PARAMS)


def optimizer(**options):
    tx = ZERO.shard_optimizer(SGD, **options)
    return jax.eval_shape(lambda params: tx.update(params, tx.init(params)), PARAMS)


def copy(**options):
    mask = {"a": True, "b": False}
    return jax.eval_shape(lambda x: ZERO.init_weight_copy(x, trainable=mask, **options), PARAMS)


def evaluate(trainable):
    return jax.make_jaxpr(ZERO.wrap(loss, trainable))(PARAMS, X)


def step(**keywords):
    return jax.eval_shape(lambda params: ZERO.value_and_grad(loss)(params, X, **keywords), PARAMS)


FLAG = "True or False", ["no", 1, 0.0], np.True_
COUNT = "a whole number from 1 to", ["3", 1.5, True, 0], np.int64(3)
NUMBER = "a number from", ["2", True, np.True_, np.nan, 0], np.float32(2)
OPTIONS = [
    (scaler, "initial_scale", *NUMBER),
    (scaler, "min_scale", *NUMBER),
    (scaler, "factor", *NUMBER),
    (scaler, "growth_interval", *COUNT),
    (scaler, "hysteresis", *COUNT),
    (scaler, "consecutive_hysteresis", *FLAG),
    (optimizer, "replicate_updates", *FLAG),
    (optimizer, "offload", *FLAG),
    (copy, "include_trained", *FLAG),
    (evaluate, "trainable", "True or False", [1, 0.0], np.False_),
    (step, "loss_scale", "loss_scale(opt_state), or one positive", NUMBER[1], np.int64(8)),
]


@pytest.mark.parametrize(
    ("call", "name", "remedy", "bad", "good"), OPTIONS, ids=[x[1] for x in OPTIONS]
)
def test_bad_values_are_refused_and_numpy_scalars_count_as_pythons(call, name, remedy, bad, good):
    for value in bad:
        message = f"{name}={value!r} is not valid: use {remedy}"
        with pytest.raises(ValueError, match=re.escape(message)):
            call(**{name: value})
    assert str(call(**{name: good})) == str(call(**{name: good.item()}))


def test_upgrade_opt_state_needs_a_function():
    with pytest.raises(ValueError, match="restore='run/100' is not valid: use a function"):
        zpp.upgrade_opt_state((), "run/100")
