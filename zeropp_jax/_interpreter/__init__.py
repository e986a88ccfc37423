"""Runs a traced function with weights that are fetched where they are used.

`analysis` decides what to do with each equation, without tracing anything. The plan turns the
resulting `Usage` of each leaf into a route, and `execution` then carries the decisions out.
"""

from zeropp_jax._interpreter.batch import row_dim
from zeropp_jax._interpreter.casts import Casts
from zeropp_jax._interpreter.ledger import Ledger, weighted
from zeropp_jax._interpreter.program import Program
from zeropp_jax._interpreter.streaming import Stream, Sweep
from zeropp_jax._interpreter.trace import Trace
from zeropp_jax._interpreter.traffic import received_bytes
from zeropp_jax._interpreter.usage import Fallback, Usage
from zeropp_jax._interpreter.weight import Timing, Weight

__all__ = [
    "Casts",
    "Fallback",
    "Ledger",
    "Program",
    "Stream",
    "Sweep",
    "Timing",
    "Trace",
    "Usage",
    "Weight",
    "received_bytes",
    "row_dim",
    "weighted",
]
