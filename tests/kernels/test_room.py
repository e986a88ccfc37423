"""The room that rows of numbers and of codes leave for flags, on each back end."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import emulated
from codec_cases import bound, wire
from helpers import normal
from pallas_kernels._rows import Rows

PLAIN, ROOMY = Rows.last_axis((3, 384)), Rows.last_axis((3, 384), room=128)
ENCODING = wire(8, 128, True)  # Three blocks end in padding.


@pytest.fixture(params=["xla", "mosaic_gpu"])
def call(request):
    """Runs an operation. The emulator starts with zeros in the results."""

    def on_back_end(operation, *operands, **options):
        f = bound(operation, request.param, **options)
        if request.param == "xla":
            return jax.tree.leaves(f(*operands))[0]
        card = request.getfixturevalue("h100s")[0]
        kernel, [programs], results = emulated.compile_kernel(card, f, *operands)
        room = emulated.room_of(operation, options)
        return emulated.emulate(kernel, range(programs), operands, results, room=room)[0]

    return on_back_end


def test_room_changes_only_where_rows_start(call):
    roomy = dataclasses.replace(ENCODING, room=32)
    x = normal(PLAIN.shape)
    codes = call("quantize", x, rows=PLAIN, encoding=ENCODING)
    beside_nan = np.pad(x, [(0, 0), (0, ROOMY.room)], constant_values=np.nan)
    got = call("quantize", beside_nan, rows=ROOMY, encoding=roomy)
    np.testing.assert_array_equal(got, np.pad(codes, [(0, 0), (0, 32)]))

    stack = np.stack([codes, codes[::-1]])
    marked = np.pad(stack, [(0, 0), (0, 0), (0, 32)], constant_values=-1)
    want = call("dequantize_sum", (stack,), rows=PLAIN, encoding=ENCODING, dtype=jnp.float32)
    got = call("dequantize_sum", (marked,), rows=ROOMY, encoding=roomy, dtype=jnp.float32)
    np.testing.assert_array_equal(got, np.pad(want, [(0, 0), (0, ROOMY.room)]))

    want = call("requantize_sum", (stack,), rows=PLAIN, encoding=ENCODING, bits=4)
    got = call("requantize_sum", (marked,), rows=PLAIN, encoding=roomy, bits=4)
    np.testing.assert_array_equal(got, np.pad(want, [(0, 0), (0, 32)]))
