"""How zero flags are laid out on the wire, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from zeropp_jax import Codec
from zeropp_jax._comm import zero_flags
from zeropp_jax._comm.wire import Packed, Plain

COUNT = 131  # Two units of 16 bytes, of which the second is mostly padding.


@pytest.mark.quick
@pytest.mark.parametrize(
    ("shape", "spans"),
    [
        ((), ()),
        ((1, 512), ()),
        ((512, 64), (0, 1)),
        ((16, 512, 64), (1, 2)),  # Each expert has flags of its own.
        ((512, 8, 64), (0, 1, 2)),
        ((3, 3, 64, 128), (2, 3)),
    ],
)
def test_flags_span_the_long_dimensions(shape, spans):
    assert zero_flags.rows_and_columns(shape) == spans


@pytest.mark.parametrize("platform", ["cpu", "default"])
@pytest.mark.parametrize(
    ("form", "dtype"),
    [(Packed(Codec(), COUNT), np.int8), (Plain(jnp.dtype(jnp.bfloat16), flags=COUNT), np.uint16)],
)
def test_flags_end_a_row_as_bits_and_are_joined_by_or(monkeypatch, form, dtype, platform):
    monkeypatch.setattr(lax, "platform_dependent", lambda **forms: forms[platform]())
    rng = np.random.default_rng(0)
    flags, wire = rng.random((3, 2, COUNT)) < 0.2, rng.integers(1, 100, (3, 2, 80), dtype)

    @jax.jit
    def send(wire, flags):
        sent = zero_flags.attach(wire, flags, form)
        return sent, zero_flags.unpack(zero_flags.received(sent, form), COUNT)

    sent, joined = send(wire, flags)
    want = wire.copy().view(np.uint8)
    want[..., -32:] = np.packbits(np.pad(flags, [(0, 0), (0, 0), (0, 256 - COUNT)]), axis=-1)
    np.testing.assert_array_equal(np.asarray(sent).view(np.uint8), want)
    np.testing.assert_array_equal(joined, flags.any(0))
