"""Runs a jaxpr on the global batch, but leaves each sum over rows as one term for each device.

Such a value is like a DTensor with a `Partial` placement. Linear operations apply to each term, and
any other first adds the terms up. So the jaxpr keeps its meaning, whatever it does, and a weight's
gradient usually comes out as the terms that a gradient sink takes.
"""

from zeropp_jax._interpreter.partial_sums.analysis import Analysis, Value, analyze
from zeropp_jax._interpreter.partial_sums.execution import Terms, as_terms, run, summed

__all__ = ["Analysis", "Terms", "Value", "analyze", "as_terms", "run", "summed"]
