"""The one table of recipes, for `Zero.from_recipe`, the estimate, the examples and benchmarks."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from zeropp_jax._comm.codec import Codec

_HPZ = dict(secondary_partition=True)
_DEFAULT = _HPZ | dict(quantized_weights=True, quantized_gradients=True)


def _low_bits(bits: int) -> dict[str, Any]:
    across = Codec(bits, 64, hadamard=True, mid_rise=True)
    return _DEFAULT | dict(quantized_gradients=(True, across), weight_differences=1)


# Users rely on these: a better recipe gets a name of its own.
_OPTIONS: dict[str, dict[str, Any]] = {
    "unquantized": _HPZ,
    "paper": _DEFAULT | dict(quantized_gradients="paper"),
    "default": _DEFAULT,
    "int4-differences": _DEFAULT | dict(weight_differences=4),
    "int2-differences": _DEFAULT | dict(weight_differences=2),
    "g3w1": _low_bits(3),
    "g2w1": _low_bits(2),
}
RECIPES: Mapping[str, Mapping[str, Any]] = MappingProxyType(
    {name: MappingProxyType(options) for name, options in _OPTIONS.items()}
)
