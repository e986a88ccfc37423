"""Chooses how each leaf is split, from its shape and its path alone."""

import dataclasses
import fnmatch
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from zeropp_jax._sharding.layout import Layout
from zeropp_jax._sharding.mesh_info import Axes, Grid

# Parameters are placed before the loss is seen. A dimension this long hardly numbers layers.
_LONG = 256


@dataclasses.dataclass(frozen=True)
class Rule:
    """An exception for the leaves whose path matches. For each setting, the first match wins.

    Attributes:
      pattern: A shell-style pattern for consecutive parts of a path, as `Zero.report` prints it.
        `"router"` and `"block_*/router/kernel"` both match `params/block_3/router/kernel`.
      dim: The dimension to split. `None` leaves the choice open.
      quantize: `False` sends the leaf and its gradient uncompressed. `True` applies the plan's
        codecs even below `min_shard_size`. `None` leaves the choice open.
      dtype: The leaf's compute dtype, in place of the plan's. With float32 nothing rounds it: it
        is not quantized unless a rule says so, and its gradient travels in float32 too.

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

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str) or not self.pattern:
            raise ValueError(f"pattern={self.pattern!r} is no pattern: use one like 'mlp/kernel'.")
        if self.dim is not None and type(self.dim) is not int:
            raise ValueError(f"dim={self.dim!r} is no dimension: use an integer or None.")
        if self.quantize is not None and not isinstance(self.quantize, bool):
            raise ValueError(f"quantize={self.quantize!r} is not valid: use True, False or None.")
        if self.dtype is not None and not is_float(self.dtype):
            raise ValueError(
                f"dtype={self.dtype!r} is not valid: use None, float32, bfloat16 or float16."
            )
        if self.dim is None and self.quantize is None and self.dtype is None:
            raise ValueError(
                f"The rule for {self.pattern!r} does nothing: set dim, quantize or dtype."
            )


def is_float(dtype: DTypeLike) -> bool:
    try:
        return jnp.dtype(dtype) in (jnp.float32, jnp.bfloat16, jnp.float16)
    except TypeError:
        return False


def _matches(rule: Rule, path: str) -> bool:
    return fnmatch.fnmatchcase(f"/{path}/", f"*/{rule.pattern}/*")


def ruled(rules: Sequence[Rule], path: str, setting: str) -> Any:
    """What the rules say about one setting of one leaf."""
    values = (getattr(rule, setting) for rule in rules if _matches(rule, path))
    return next((value for value in values if value is not None), None)


def unsplit(grid: Grid, shape: tuple[int, ...], kept: tuple[Axes, ...]) -> Layout:
    """The layout of a leaf that only the user's own axes split."""
    part = tuple(size // grid.count(axes) for size, axes in zip(shape, kept, strict=True))
    return Layout(grid, part, kept)


def place(whole: Layout, rules: Sequence[Rule], path: str) -> Layout:
    """The layout of a parameter, or of optimizer state whose path ends in a parameter's.

    A rule that cannot apply is passed over, since state may have another shape than its parameter.
    `check_rules` makes sure that this never happens to a parameter.
    """
    dim, shape = ruled(rules, path, "dim"), whole.shape
    if dim is not None and _can_split(whole, dim):
        return _best_layout(whole, [dim % len(shape)])
    # The first of the long dimensions: the earlier it is, the less a gather has to interleave.
    return _best_layout(whole, sorted(range(len(shape)), key=lambda d: -min(shape[d], _LONG)))


def check_rules(rules: Sequence[Rule], wholes: dict[str, Layout]) -> None:
    """Raises if a rule would do nothing for the parameters with these paths."""
    for rule in rules:
        if not any(_matches(rule, path) for path in wholes):
            raise ValueError(
                f"rules has the pattern {rule.pattern!r}, which matches no parameter: correct or "
                f"remove it. The paths look like {list(wholes)[-3:]}."
            )
    for path, whole in wholes.items():
        dim = ruled(rules, path, "dim")
        if dim is not None and not _can_split(whole, dim):
            local_size, nodes = _sharers(whole.grid)
            raise ValueError(
                f"rules asks for dim={dim} of {path}, but its shape {whole.shape} has no such "
                f"dimension that {nodes} nodes or {local_size} devices a node divide: choose "
                "another, or narrow the pattern."
            )


def _sharers(grid: Grid) -> tuple[int, int]:
    """How many devices of a node, and how many nodes, share one copy of the state."""
    return grid.local_size, grid.nodes // grid.replicas


def _can_split(whole: Layout, dim: int) -> bool:
    ndim = len(whole.shape)
    if not -ndim <= dim < ndim:
        return False
    return _sharers(whole.grid) == (1, 1) or _best_layout(whole, [dim % ndim]).parts != (1, 1)


def _best_layout(whole: Layout, dims: Sequence[int]) -> Layout:
    shape, sharers = whole.shape, _sharers(whole.grid)

    def divided_by(parts: int) -> list[int | None]:
        return [*(d for d in dims if parts > 1 and 0 not in shape and shape[d] % parts == 0), None]

    def cost(pair: tuple[int | None, int | None]) -> tuple[bool, ...]:
        may_be_layers = (d == 0 and len(shape) > 1 and shape[0] < _LONG for d in pair)
        taken = any(d is not None and whole.kept[d] for d in pair)
        return (*(d is None for d in pair), *may_be_layers, taken, pair[0] != pair[1])

    pairs = [
        (local, node)
        for local, node in itertools.product(*map(divided_by, sharers))
        if local is None or local != node or shape[local] % math.prod(sharers) == 0
    ]
    local_dim, node_dim = min(pairs, key=cost)
    return dataclasses.replace(whole, local_dim=local_dim, node_dim=node_dim)
