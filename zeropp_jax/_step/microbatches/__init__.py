"""Turns a loss into a function of one micro-batch, whose results add up to the whole batch's.

The loss is traced at both sizes. `batched_arguments` finds the arguments to split, and `matching`
pairs the equations of the two traces. `analysis` then works out how each value of a micro-batch
relates to the whole batch's, and `rewrite` divides each sum over rows by the whole batch's counts
instead of the micro-batch's. `tracing` runs these stages. A *row* is one example of the batch.
"""

from zeropp_jax._step.microbatches.keys import fold_key
from zeropp_jax._step.microbatches.split import MicrobatchOptions
from zeropp_jax._step.microbatches.tracing import CountingPass, MicrobatchLoss

__all__ = ["CountingPass", "MicrobatchLoss", "MicrobatchOptions", "fold_key"]
