"""The collectives for a user's own `shard_map`, against `jax.lax`'s and NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax

from helpers import (
    FLAG_BITS,
    GAIN_BITS,
    assert_close,
    mesh_of,
    mlp,
    mlp_loss,
    normal,
    own_mesh,
    relative_error,
)
from lib import hlo
from zeropp_jax import Codec, collectives

AXES, EXACT = ("node", "local"), (None, None)


def per_device(f, in_specs, out_specs, mesh=None, **options):
    mesh = mesh or mesh_of()
    return jax.jit(jax.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options))


@pytest.mark.parametrize(
    ("axes", "axis", "mesh"),
    [
        (AXES, 0, mesh_of()),
        (AXES[::-1], -1, mesh_of("3x2")),
        ("local", 1, mesh_of()),
        ("node", 1, own_mesh(True, node=2, local=4)),
        (AXES, 1, mesh_of("1x8")),
    ],
)
def test_without_codecs_they_are_laxs(axes, axis, mesh):
    def both(x):
        x = x[0]

        def use(gather):
            whole, back = jax.vjp(gather, x)
            return whole, *back(jnp.sin(whole * x.sum()))

        exact = dict(codec=None, gradient_codecs=EXACT)
        got = use(lambda x: collectives.all_gather(x, axes, axis=axis, **exact))
        want = use(lambda x: lax.all_gather(x, axes, axis=axis % 3, tiled=True))
        terms = got[0] * x.sum()
        got += (collectives.reduce_scatter(terms, axes, axis=axis, codecs=EXACT),)
        want += (lax.psum_scatter(terms, axes, scatter_dimension=axis % 3, tiled=True),)
        return got, want

    x = jax.device_put(normal((mesh.size, 3, 5, 7)), jax.NamedSharding(mesh, P(AXES)))
    assert_close(*jax.device_get(per_device(both, P(AXES), P(AXES), mesh)(x)))


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_gather_and_its_transpose_send_12_4_bits(check_vma):
    def loss(w, x):
        return jnp.sum(jnp.sin(x @ w))

    def gradient(shard, x):
        return jax.grad(lambda w: loss(collectives.all_gather(w, dtype=jnp.bfloat16), x))(shard)

    w, x = normal((256, 256), scale=0.06), normal((64, 256), seed=1, scale=1)
    compiled = per_device(gradient, P(AXES), P(AXES), check_vma=check_vma).lower(w, x).compile()
    bits = hlo.bits_per_parameter(hlo.collectives(compiled, 4), w.size, 2)
    assert bits == 8.125 + 4.25 + FLAG_BITS
    got = compiled(w, x)
    assert got.dtype == jnp.float32
    assert 0.01 < relative_error(got, jax.grad(loss)(w, x)) < 0.15


def data_parallel_step(link, mesh, check_vma=True, varying=True):
    tx = optax.chain(link, optax.sgd(1.0))

    def step(params, x):
        own = lax.pcast(params, AXES, to="varying") if varying else params
        return tx.update(jax.grad(mlp_loss)(own, x), tx.init(params))[0]

    return per_device(step, (P(), P(AXES)), P(), mesh_of(mesh), check_vma=check_vma)


@pytest.mark.parametrize(("mesh", "check_vma"), [("2x4", True), ("3x2", False), ("1x8", True)])
def test_the_link_takes_the_mean_of_the_devices_gradients(mesh, check_vma):
    want = jax.tree.map(jnp.negative, jax.grad(mlp_loss)(*mlp()))
    step = data_parallel_step(collectives.reduce_gradients(codecs=EXACT), mesh, check_vma)
    assert_close(step(*mlp()), want)


def test_the_link_sends_12_4_bits_and_all_devices_get_the_same():
    params, x = mlp()
    compiled = data_parallel_step(collectives.reduce_gradients(), "2x4").lower(params, x).compile()
    bits = hlo.bits_per_parameter(hlo.collectives(compiled, 4), 2 * 256**2, 2)
    flag_bits = (256 + 256) / (256**2 / 8)  # Each piece comes with the whole matrix's flags.
    assert bits == pytest.approx(4.25 + flag_bits + 8.125 + GAIN_BITS, abs=0.01)
    got, want = compiled(params, x), jax.grad(mlp_loss)(params, x)
    assert_close(-got["gain"], want["gain"])
    assert 0.01 < relative_error(-got["layers"][0], want["layers"][0]) < 0.15
    assert len({np.asarray(s.data).tobytes() for s in got["layers"][0].addressable_shards}) == 1


def test_the_link_refuses_gradients_that_autodiff_has_summed():
    with pytest.raises(ValueError, match=r"summed them already.*pcast"):
        data_parallel_step(collectives.reduce_gradients(), "2x4", varying=False)(*mlp())


def program(f):
    x = jax.ShapeDtypeStruct((8 * 128, 128), jnp.float32)
    return per_device(lambda x: f(x), P(AXES), P(AXES)).lower(x).as_text()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("spelling", "codec"),
    [(True, Codec(8, 256)), (np.int64(4), Codec(4, 256)), (2, Codec(2, 64)), (False, None)],
)
def test_a_weight_codecs_spellings_give_the_same_program(spelling, codec):
    def gather(codec):
        return program(lambda x: collectives.all_gather(x, codec=codec))

    assert gather(spelling) == gather(codec) != gather(Codec(8, 32))


INT8, INT4 = Codec(8, 128, hadamard=True), Codec(4, 128, hadamard=True)


def gradient_of_gather(x, codecs):
    gather = functools.partial(collectives.all_gather, codec=None, gradient_codecs=codecs)
    return jax.grad(lambda x: jnp.sin(gather(x)).sum())(x)


def scatter(x, codecs):
    return collectives.reduce_scatter(x, axis=np.int64(1), codecs=codecs)


def mean(x, codecs):
    return collectives.reduce_gradients(codecs=codecs).update(x, optax.EmptyState())[0]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("f", "spelling", "pair"),
    [
        (scatter, True, (INT8, INT4)),
        (scatter, 8, (INT8, INT8)),
        (scatter, (False, True), (None, INT4)),
        (gradient_of_gather, [4, None], (INT4, None)),
        (mean, "paper", (Codec(4, 2048), Codec(4, 2048))),
    ],
)
def test_gradient_codecs_spellings_give_the_same_program(f, spelling, pair):
    spelled, given, exact = (
        program(functools.partial(f, codecs=x)) for x in (spelling, pair, EXACT)
    )
    assert spelled == given != exact


@pytest.mark.quick
@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: collectives.all_gather(x, "data"), "must name axes of an enclosing shard_map"),
        (lambda x: collectives.all_gather(x, node_axis="dcn"), "one axis inside the node"),
        (lambda x: collectives.all_gather(x, axis=2), "axis=2 is not a dimension"),
        (lambda x: collectives.all_gather(x, axis=True), "axis=True is not a dimension"),
        (lambda x: collectives.reduce_gradients(min_size=-1), "min_size=-1 is not valid"),
        (lambda x: collectives.all_gather(x, gradient_codecs=5), "gradient_codecs=5"),
        (lambda x: collectives.all_gather(x, dtype="int8"), "dtype='int8'"),
        (lambda x: collectives.all_gather(x, codec=5), "codec=5"),
        (lambda x: collectives.all_gather(x.astype(int)), "int32 cannot be quantized"),
        (lambda x: collectives.reduce_scatter(x), "8 devices cannot share axis=0"),
        (lambda x: collectives.reduce_scatter(x, axis=1, codecs="best"), "codecs='best' .* pair"),
        (jax.grad(lambda x: collectives.reduce_scatter(x, axis=1).sum()), "has no derivative"),
    ],
)
def test_bad_arguments_are_refused(f, message):
    with pytest.raises(ValueError, match=message):
        per_device(f, P(AXES), P(AXES))(np.ones((8, 8), np.float32))
