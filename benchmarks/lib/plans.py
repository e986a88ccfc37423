"""The plans that the traffic and network benchmarks compare."""

from typing import Any

PLUS_PLUS = dict(quantized_weights=True, secondary_partition=True, quantized_gradients=True)
PLANS: dict[str, dict[str, Any]] = {
    "ZeRO-3": {},
    "qwZ": dict(quantized_weights=True),
    "hpZ": dict(secondary_partition=True),
    "qgZ": dict(quantized_gradients=True),
    "ZeRO++": PLUS_PLUS,
    "paper's recipe": PLUS_PLUS | dict(quantized_gradients="paper"),
    "int4 differences": PLUS_PLUS,
    "int2 differences": PLUS_PLUS,
}
DIFFERENCE_BITS = {"int4 differences": 4, "int2 differences": 2}
