"""The plans that the traffic and network benchmarks compare."""

from collections.abc import Mapping
from typing import Any

from zeropp_jax import RECIPES

PLANS: dict[str, Mapping[str, Any]] = {
    "ZeRO-3": {},
    "qwZ": dict(quantized_weights=True),
    "hpZ": RECIPES["unquantized"],
    "qgZ": dict(quantized_gradients=True),
    "ZeRO++": RECIPES["default"],
    "paper's recipe": RECIPES["paper"],
    "int4 differences": RECIPES["int4-differences"],
    "int2 differences": RECIPES["int2-differences"],
    "g3w1": RECIPES["g3w1"],
    "g2w1": RECIPES["g2w1"],
}
