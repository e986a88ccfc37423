"""Runs a traced function with weights that are fetched where they are used.

`analysis` decides what to do with each equation, without tracing anything. The plan turns the
resulting `Usage` of each leaf into a route, and `execution` then carries the decisions out.
"""

from zeropp_jax._interpreter.casts import Casts
from zeropp_jax._interpreter.program import Program
from zeropp_jax._interpreter.trace import Trace
from zeropp_jax._interpreter.usage import Fallback, Usage

__all__ = [
    "Casts",
    "Fallback",
    "Program",
    "Trace",
    "Usage",
]
