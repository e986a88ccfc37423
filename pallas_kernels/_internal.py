"""All that `zeropp_jax` uses beyond the public names. It may import no other private module.

The five operations are those of `_interface.Backend`, on the back end that `encoding` names.
Unlike the public functions, they check nothing, and use the rows of an array where they lie.
"""

# ruff: noqa: F401
from pallas_kernels._backend import dispatched
from pallas_kernels._cards import obstacle, unsupported
from pallas_kernels._difference import add_to_base, subtract_base
from pallas_kernels._format import ALIGNMENT, DTYPES, Encoding, is_mid_rise
from pallas_kernels._hadamard import inverse as inverse_hadamard
from pallas_kernels._rows import Cut, Rows, pad_to
from pallas_kernels._self_test import PEERS, BuildError, mismatches, trials

quantize = dispatched(lambda backend: backend.quantize)
dequantize_sum = dispatched(lambda backend: backend.dequantize_sum)
requantize_sum = dispatched(lambda backend: backend.requantize_sum)
quantize_difference = dispatched(lambda backend: backend.quantize_difference)
add_difference = dispatched(lambda backend: backend.add_difference)
