"""The XLA back end has a form for CPUs and one for accelerators."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_kernels as pk
from helpers import mesh_of, normal, numpy_round_trip
from pallas_kernels import _xla

XLA = dict(implementation="xla")
SIZE = 2**20


@pytest.fixture(params=["cpu", "default"])
def either_form(request, monkeypatch):
    monkeypatch.setattr(lax, "platform_dependent", lambda *x, **forms: forms[request.param](*x))


@pytest.mark.parametrize(
    ("terms", "block_size", "bits"), [(1, 8, 2), (3, 64, 8), (8, 128, 4), (9, 2048, 2), (33, 32, 4)]
)
def test_both_forms_are_numpys(either_form, terms, block_size, bits):
    x = normal((terms, 5, block_size))
    codes, scales = jax.jit(jax.vmap(lambda x: _xla.quantize(x, bits=bits)))(x)
    want, want_scales = numpy_round_trip(x, bits, block_size)
    np.testing.assert_allclose(np.repeat(scales, block_size), want_scales, rtol=1e-6)
    total = jax.jit(lambda *q: _xla.dequantize_sum(q, bits=bits, dtype=jnp.float32))(codes, scales)
    np.testing.assert_allclose(total, want.reshape(x.shape).sum(0), atol=2e-5)


@pytest.mark.parametrize("size", [0, 50])
def test_a_long_sum_works_under_vmap_and_in_a_checked_shard_map(size):
    def total(x):
        return pk.dequantize_sum(jax.vmap(pk.quantize)(x))

    x, rows = normal((8, 11, size)), jax.P(("node", "local"))
    mapped = jax.shard_map(jax.vmap(total), mesh=mesh_of(), in_specs=rows, out_specs=rows)
    np.testing.assert_allclose(jax.jit(mapped)(x), x.sum(1), atol=0.1)


def compile_for(device, f, argument):
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], "x"), jax.P())
    return jax.jit(f, in_shardings=sharding).lower(argument).compile()


def stack_of(terms, bits):
    codes = jax.ShapeDtypeStruct((terms, SIZE // terms // 128, 16 * bits), jnp.int8)
    scales = jax.ShapeDtypeStruct(codes.shape[:2], jnp.float32)
    return pk.Quantized(codes, scales, (SIZE // terms,), bits)


# Each handles `SIZE` elements, with at most this many kernels on a GPU.
OPERATIONS = {
    "quantize": (lambda x: pk.quantize(x, **XLA), jax.ShapeDtypeStruct((SIZE,), jnp.bfloat16), 3),
    "dequantize": (lambda q: pk.dequantize(q, **XLA), stack_of(1, 4), 1),
    "long sum": (lambda q: pk.dequantize_sum(q, **XLA), stack_of(32, 4), 1),
    "fused sum": (lambda q: pk.requantize_sum(q, bits=4, **XLA), stack_of(8, 8), 3),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_cpu_stores_no_wide_copy(name):
    f, argument, _ = OPERATIONS[name]
    assert compile_for(jax.devices()[0], f, argument).memory_analysis().temp_size_in_bytes < SIZE


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_gpu_launches_few_kernels(h100s, name):
    f, argument, most = OPERATIONS[name]
    _, entry = compile_for(h100s[0], f, argument).as_text().split("\nENTRY")
    assert 1 <= len(re.findall(r" (?:fusion|while|conditional)\(", entry)) <= most
