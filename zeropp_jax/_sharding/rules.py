"""Rules: a user's exceptions to a plan, for the leaves whose paths match a pattern."""

import dataclasses
import fnmatch
from collections.abc import Sequence
from typing import Any

from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from zeropp_jax import _checks


@dataclasses.dataclass(frozen=True)
class Rule:
    """An exception for the leaves whose path matches. For each setting, the first match wins.

    Attributes:
      pattern: A shell-style pattern for consecutive parts of a path, as `Zero.report` prints it.
        `"router"` and `"block_*/router/kernel"` both match `params/block_3/router/kernel`.
      dim: The dimension that the plan shards. `None` leaves the choice open.
      quantize: `False` sends the leaf and its gradient uncompressed. `True` applies the plan's
        codecs even below `min_shard_size`. `None` leaves the choice open.
      dtype: The leaf's compute dtype, in place of the plan's. With float32 nothing rounds it: it
        is not quantized unless a rule says so, and its gradient is sent in float32 too.
      spec: How the leaf is split along your own mesh axes, such as `P(None, "model")`. It wins
        over the array's sharding and Flax's metadata, and holds under `jit`. `P()` is no split.

    Example:
      >>> import zeropp_jax as zpp
      >>> rules = [zpp.Rule("router", quantize=False), zpp.Rule("embedding", dim=1)]
      >>> zero = zpp.Zero.plus_plus(zpp.make_mesh(), rules=rules)
    """

    pattern: str
    _: dataclasses.KW_ONLY
    dim: int | None = None
    quantize: bool | None = None
    dtype: DTypeLike | None = None
    spec: PartitionSpec | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str) or not self.pattern:
            raise _checks.invalid("pattern", self.pattern, "one like 'mlp/kernel'")
        if self.dim is not None and not _checks.is_integer(self.dim):
            raise _checks.invalid("dim", self.dim, "an integer or None")
        if not isinstance(self.spec, PartitionSpec | None):
            raise _checks.invalid("spec", self.spec, "a PartitionSpec such as P(None, 'model')")
        _checks.optional_flag("quantize", self.quantize)
        _checks.optional_float_dtype("dtype", self.dtype)
        if all(x is None for x in (self.dim, self.quantize, self.dtype, self.spec)):
            raise ValueError(
                f"The rule for {self.pattern!r} does nothing: set dim, quantize, dtype or spec."
            )


def matches(rule: Rule, path: str) -> bool:
    return fnmatch.fnmatchcase(f"/{path}/", f"*/{rule.pattern}/*")


def ruled(rules: Sequence[Rule], path: str, setting: str) -> Any:
    """Returns what the first matching rule says about one setting of one leaf, or `None`."""
    values = (getattr(rule, setting) for rule in rules if matches(rule, path))
    return next((value for value in values if value is not None), None)
