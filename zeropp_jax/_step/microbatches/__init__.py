"""Turns a loss into a function of one micro-batch, whose results add up to the whole batch's.

The loss is traced at both sizes. `rows` finds the arguments to split, and `matching` lays the two
traces side by side. `analysis` then works out what each value of a micro-batch is to the whole
batch's, and `rewrite` divides each sum over rows by the whole batch's counts instead of its own.
"""

from zeropp_jax._step.microbatches.keys import fold
from zeropp_jax._step.microbatches.split import Microbatches
from zeropp_jax._step.microbatches.tracing import Count, Microbatch

__all__ = ["Count", "Microbatch", "Microbatches", "fold"]
