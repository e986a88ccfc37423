"""`rounded` gives what a cast gives in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from zeropp_jax._params.rounding import rounded

DTYPES = jnp.float32, jnp.bfloat16, jnp.float16


@pytest.mark.parametrize("source", DTYPES)
@np.errstate(over="ignore")
def test_subnormal_numbers_ties_and_overflows_round_as_in_numpy(source):
    rng = np.random.default_rng(0)
    spread = rng.standard_normal(4096) * 2.0 ** rng.integers(-30, 18, 4096)
    ties = [1 + 2.0**-8, 1 + 2.0**-11, 2.0**-25, 3 * 2.0**-25, 65520]
    x = np.array([*spread, *ties, 65504, 0, np.inf, np.nan]).astype(source)
    got = jax.jit(lambda x: [rounded(x, dtype) for dtype in DTYPES])(x)
    for dtype, values in zip(DTYPES, got, strict=True):
        np.testing.assert_array_equal(values, x.astype(np.float32).astype(dtype).astype(np.float32))
