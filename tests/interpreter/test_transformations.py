"""Effects, solvers and outer transformations give one device's results, with overlap on."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import checkify, io_callback
from jax.experimental.ode import odeint

import zeropp_jax as zpp
from helpers import assert_close, mesh_of, normal, one_device_step, sharded_step

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::zeropp_jax.FallbackWarning")
PARAMS = normal({"first": (16, 16), "stack": (3, 16, 16), "last": (16, 16)})
X = normal((8, 16), seed=1, scale=1)
ROW = jax.ShapeDtypeStruct((16,), jnp.float32)


def plan(**options):
    options = dict(overlap=True, min_shard_size=0, secondary_partition=True) | options
    return zpp.Zero(mesh_of("2x2"), **options)


def dense(x, w):
    return jnp.tanh(x @ w)


def model(layer=dense):
    def loss(p, x):
        x, _ = lax.scan(lambda x, w: (layer(x, w), None), layer(x, p["first"]), p["stack"])
        return jnp.mean(jnp.cos(1 + x @ p["last"]))

    return loss


def test_printing_part_of_a_weight_changes_no_route(capsys):
    def layer(x, w):
        jax.debug.print("{:.4f}", w[1, 2])
        return dense(x, w)

    zero = plan(strict=True)
    got = sharded_step(zero, model(layer), PARAMS, X)
    jax.effects_barrier()
    want = [f"{w[1, 2]:.4f}" for w in (PARAMS["first"], *PARAMS["stack"])]
    assert sorted(capsys.readouterr().out.split()) == sorted(want)
    assert_close(got, one_device_step(model(), PARAMS, X))
    printing, silent = (zero.report(f, PARAMS, X) for f in (model(layer), model()))
    assert printing.leaves == silent.leaves


CALLBACKS = {
    "debug": lambda f, w: jax.debug.callback(f, w) or 1,
    "io": lambda f, w: io_callback(f, ROW, lax.stop_gradient(w)),
    "pure": lambda f, w: jax.pure_callback(f, ROW, lax.stop_gradient(w)),
}


@pytest.mark.parametrize(
    "kind", ["debug", pytest.param("io", marks=slow), pytest.param("pure", marks=slow)]
)
def test_a_callback_sees_each_layers_weight_once(kind):
    def note(w):
        seen.append(np.asarray(w).sum())
        return np.cos(np.asarray(w)[0])

    loss, seen = model(lambda x, w: dense(x, w) * CALLBACKS[kind](note, w)), []
    got = sharded_step(plan(), loss, PARAMS, X)
    jax.effects_barrier()
    want = [w.sum() for w in (PARAMS["first"], *PARAMS["stack"])]
    np.testing.assert_allclose(sorted(seen), sorted(want), rtol=1e-5)
    assert_close(got, one_device_step(loss, PARAMS, X))


def through_a_ref(x, w):
    total = jax.new_ref(jnp.zeros_like(w))
    jax.ref.addupdate(total, ..., w)
    return dense(x, total[...])


SOLVERS = {
    "odeint": lambda x, w: odeint(lambda y, _: dense(y, w), x, jnp.array([0.0, 0.5, 1.0]))[-1],
    "cg": lambda x, w: jax.scipy.sparse.linalg.cg(lambda y: 9 * y + y @ w @ w.T, x)[0],
    "ref": through_a_ref,
}


@pytest.mark.parametrize("name", ["odeint", pytest.param("cg", marks=slow), "ref"])
def test_a_solver_that_closes_over_a_weight(name):
    def loss(w, x):
        return jnp.mean(jnp.cos(1 + SOLVERS[name](x, w)))

    w = PARAMS["first"]
    assert_close(sharded_step(plan(), loss, w, X), one_device_step(loss, w, X), 1e-4)


def pair(tree):
    return jax.tree.map(lambda x: jnp.stack([x, -x / 2]), tree)


def grad_of(outer):
    return lambda f, p, x: jax.grad(lambda p, x: outer(f, p, x).sum(), (0, 1))(p, x)


OUTER = {
    "vmap over batches": grad_of(lambda f, p, x: jax.vmap(f, (None, 0))(p, pair(x))),
    "vmap over models": grad_of(lambda f, p, x: jax.vmap(f, (0, None))(pair(p), x)),
    "vmap over one leaf": grad_of(
        lambda f, p, x: jax.vmap(lambda w: f(p | {"last": w}, x))(pair(p["last"]))
    ),
    "two vmaps": grad_of(lambda f, p, x: jax.vmap(jax.vmap(f), (0, None))(pair(pair(p)), pair(x))),
    "vmap of grad": lambda f, p, x: jax.vmap(jax.value_and_grad(f))(pair(p), pair(x)),
    "input gradient": grad_of(lambda f, p, x: jax.grad(f, 1)(p, x) ** 2),
    "input jvp": grad_of(lambda f, p, x: jax.jvp(functools.partial(f, p), (x,), (x,))[1]),
}
LAYERS = {"dense": dense, "fallback": lambda x, w: dense(x, jnp.sort(w, 0))}
QUICK = {("vmap over batches", "dense"), ("vmap over models", "dense")}


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        pytest.param(name, layer, marks=() if (name, layer) in QUICK else slow)
        for name, layer in [*((name, "dense") for name in OUTER), ("input gradient", "fallback")]
    ],
)
def test_an_outer_transformation(name, layer):
    zero, loss, run = plan(), model(LAYERS[layer]), jax.jit(OUTER[name], static_argnums=0)
    got = run(zero.wrap(loss), zero.shard_params(PARAMS), zero.shard_batch(X))
    assert_close(got, run(loss, PARAMS, X))


def test_a_gradient_refuses_a_derivative_with_respect_to_the_batch():
    gradient = jax.grad(plan().wrap(model()))
    with pytest.raises(ValueError, match="cannot be differentiated again"):
        jax.eval_shape(jax.grad(lambda x: gradient(PARAMS, x)["first"].sum()), X)


def checked(x, w):
    checkify.check(w[0, 0] < 9, "a weight of {}", w[0, 0])
    return dense(x, w) * jnp.log(9 + w[0, 1]) + w[0][w[0, 2].astype(int)]


def assert_finds_each_fault(step):
    """`step` takes parameters, and returns an error and the gradients."""
    error, grads = step(PARAMS)
    assert error.get() is None
    assert_close(grads, checkify.checkify(jax.grad(model(checked)))(PARAMS, X)[1])
    for column, value, message in (0, 10, "a weight of 10"), (1, -10, "nan"), (2, 99, "out-of"):
        stack = PARAMS["stack"].copy()
        stack[1, 0, column] = value
        assert message in step(PARAMS | {"stack": stack})[0].get()


def test_checkify_inside_the_loss():
    def loss(p, x):
        return checkify.checkify(model(checked), checkify.all_checks)(p, x)[::-1]

    step = jax.jit(jax.grad(plan().wrap(loss), has_aux=True))
    assert_finds_each_fault(lambda params: step(params, X)[::-1])


@pytest.mark.parametrize(
    "way", ["grad", *(pytest.param(x, marks=pytest.mark.slow) for x in ("microbatches", "vmap"))]
)
def test_checkify_around_the_gradient(way):
    zero = plan()
    gradient = {
        "grad": jax.grad(zero.wrap(model(checked))),
        "microbatches": lambda *a: zero.value_and_grad(model(checked), microbatches=2)(*a)[1],
        "vmap": lambda p, x: jax.grad(
            lambda p: jax.vmap(zero.wrap(model(checked)), (None, 0))(p, jnp.stack([x, x])).mean()
        )(p),
    }[way]
    step = jax.jit(checkify.checkify(jax.jit(gradient), checkify.all_checks))
    assert_finds_each_fault(lambda params: step(params, X))


@pytest.mark.slow
def test_checkify_around_a_quantized_step_with_a_weight_copy():
    zero = zpp.Zero.plus_plus(mesh_of("2x2"), min_shard_size=0, overlap=True)
    tx, params = zero.shard_optimizer(optax.adam(1e-3)), zero.shard_params(PARAMS)

    def step(params, state, copy, x):
        _, grads = zero.value_and_grad(model())(params, x, weight_copy=copy)
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        return params, zero.refresh_weight_copy(copy, params).values

    arguments = params, tx.init(params), zero.init_weight_copy(params)
    checking = jax.jit(checkify.checkify(step, checkify.float_checks))
    error, got = checking(*arguments, X)
    assert error.get() is None
    assert_close(got, jax.jit(step)(*arguments, X))
    assert "nan" in checking(*arguments, X * np.nan)[0].get()
