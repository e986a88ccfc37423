"""What counts as a PRNG key and as a batch dimension, and the helpers that take trees apart."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from zeropp_jax._pytree import tree

pytestmark = pytest.mark.quick


def of(shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize(("impl", "words", "others"), [("threefry2x32", 2, 4), ("rbg", 4, 2)])
def test_a_raw_key_has_the_shape_of_the_configured_prng(impl, words, others):
    with jax.default_prng_impl(impl):
        assert tree.is_typed_or_raw_key(of((words,), jnp.uint32))
        assert tree.batch_dim_of(of((words,), jnp.uint32), 0) is None
        assert tree.batch_dim_of(of((others,), jnp.uint32), 0) == 0
        assert tree.batch_dim_of(of((words,), jnp.int32), 0) == 0
        assert tree.may_be_raw_keys(of((8, words), jnp.uint32))
        assert tree.batch_dim_of(of((8, words), jnp.uint32), 0) == 0


@pytest.mark.parametrize(
    ("shape", "batch_dim", "want"), [((), 0, None), ((8, 3), 0, 0), ((3, 8), 1, 1), ((8,), 1, 0)]
)
def test_the_batch_dimension_of_data_and_of_typed_keys(shape, batch_dim, want):
    keys = of(shape, jax.eval_shape(jax.random.key, 0).dtype)
    assert tree.batch_dim_of(of(shape), batch_dim) == want
    assert tree.batch_dim_of(keys, batch_dim) is None
    assert tree.batch_dim_of(keys, batch_dim, keys=True) == want


def test_only_arrays_are_mapped():
    given = {"a": [np.ones(2), "text", None], "b": (0, np.zeros(3))}
    got = tree.map_arrays(lambda path, x: f"{path}:{x.size}", given)
    assert got == {"a": ["a/0:2", "text", None], "b": (0, "b/1:3")}


def test_aux_comes_from_the_last_trace():
    def trace_twice(f):
        return [jax.eval_shape(f, of((n,))).shape for n in (2, 3)]

    got = tree.trace_with_aux(lambda x: (x[1:], f"size {x.size}"), trace_twice)
    assert got == ([(1,), (2,)], "size 3")
