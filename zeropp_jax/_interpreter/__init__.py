"""Runs a traced function with weights that are all-gathered where they are used.

`analysis` decides what to do with each equation, without tracing anything, and records how each
leaf is used. The step turns each leaf's `Usage` into a route. `execution` then carries the
decisions out.
"""

from zeropp_jax._interpreter.casts import Casts
from zeropp_jax._interpreter.program import Program, can_be_sent
from zeropp_jax._interpreter.trace import Trace
from zeropp_jax._interpreter.usage import Contact, Fallback, Usage

__all__ = ["Casts", "Contact", "Fallback", "Program", "Trace", "Usage", "can_be_sent"]
