"""Chooses how each leaf is split, from its shape and its path alone."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from zeropp_jax._errors import warn
from zeropp_jax._sharding.layout import Layout
from zeropp_jax._sharding.mesh_info import Axes, MeshInfo, axes_of
from zeropp_jax._sharding.rules import Rule, matches, ruled

# Parameters are placed before the loss is seen. A dimension this long hardly numbers layers.
_LONG = 256


def unsplit(mesh_info: MeshInfo, shape: tuple[int, ...], user_spec: tuple[Axes, ...]) -> Layout:
    """The layout of a leaf that only the user's own axes split."""
    part = tuple(size // mesh_info.count(axes) for size, axes in zip(shape, user_spec, strict=True))
    return Layout(mesh_info, part, user_spec)


def place(whole: Layout, rules: Sequence[Rule], path: str) -> Layout:
    """Chooses the layout of a parameter, or of optimizer state whose path ends in a parameter's.

    A rule that cannot apply is passed over, since state may have another shape than its parameter.
    `check_rules` makes sure that this never happens to a parameter.
    """
    dim, shape = ruled(rules, path, "dim"), whole.shape
    if dim is not None and _can_split(whole, dim):
        return _best_layout(whole, [dim % len(shape)])
    # The first of the long dimensions: the earlier it is, the less an all-gather has to interleave.
    return _best_layout(whole, sorted(range(len(shape)), key=lambda d: -min(shape[d], _LONG)))


def check_rules(rules: Sequence[Rule], wholes: dict[str, Layout]) -> None:
    """Raises if a rule would do nothing for the parameters with these paths."""
    for rule in rules:
        if not any(matches(rule, path) for path in wholes):
            raise ValueError(
                f"rules has the pattern {rule.pattern!r}, which matches no parameter: correct or "
                f"remove it. The paths look like {list(wholes)[-3:]}."
            )
    for path, whole in wholes.items():
        spec, mesh_info = ruled(rules, path, "spec"), whole.mesh_info
        if (
            spec is not None
            and axes_of(spec, len(whole.shape), mesh_info.user_axes) != whole.user_spec
        ):
            raise ValueError(
                f"rules asks for spec={spec} of {path}, but its shape {whole.shape} has too few "
                f"dimensions, or the mesh {dict(mesh_info.user_mesh.shape)} does not divide them: "
                "choose another spec, or narrow the pattern."
            )
        dim = ruled(rules, path, "dim")
        if dim is not None and not _can_split(whole, dim):
            local_size, nodes = _sharers(whole.mesh_info)
            raise ValueError(
                f"rules asks for dim={dim} of {path}, but its shape {whole.shape} has no such "
                f"dimension that {nodes} nodes or {local_size} devices a node divide: choose "
                "another, or narrow the pattern."
            )


def warn_if_unsharded(mesh_info: MeshInfo, layouts: dict[str, Layout]) -> None:
    """Warns if the devices divide so few of these leaves that each would hold most of the state."""
    local_size, nodes = _sharers(mesh_info)
    whole = {path: math.prod(x.shape) for path, x in layouts.items()}
    held = {path: math.prod(x.shard_shape) for path, x in layouts.items()}
    share, devices = sum(held.values()) / max(sum(whole.values()), 1), local_size * nodes
    if share > max(0.5, 1.5 / devices):
        path = max(held, key=held.__getitem__)
        warn(
            f"Each device holds {share:.0%} of the parameters and of their optimizer state, and "
            f"not 1/{devices}: {nodes} x {local_size} devices divide no dimension of leaves such "
            f"as {path or 'the only one'}, of shape {layouts[path].shape}. Use a number of devices "
            "that divides the model's width, or a width that they divide."
        )


def _sharers(mesh_info: MeshInfo) -> tuple[int, int]:
    """How many devices of a node, and how many nodes, share one copy of the state."""
    return mesh_info.local_size, mesh_info.nodes // mesh_info.replicas


def _can_split(whole: Layout, dim: int) -> bool:
    ndim = len(whole.shape)
    if not -ndim <= dim < ndim:
        return False
    return _sharers(whole.mesh_info) == (1, 1) or _best_layout(whole, [dim % ndim]).parts != (1, 1)


def _best_layout(whole: Layout, dims: Sequence[int]) -> Layout:
    """Picks the dimensions for the in-node and the cross-node split. Earlier `dims` win ties."""
    shape, sharers = whole.shape, _sharers(whole.mesh_info)

    def divided_by(parts: int) -> list[int | None]:
        return [*(d for d in dims if parts > 1 and 0 not in shape and shape[d] % parts == 0), None]

    def cost(pair: tuple[int | None, int | None]) -> tuple[bool, ...]:
        may_be_layers = (d == 0 and len(shape) > 1 and shape[0] < _LONG for d in pair)
        taken = any(d is not None and whole.user_spec[d] for d in pair)
        return (*(d is None for d in pair), *may_be_layers, taken, pair[0] != pair[1])

    pairs = [
        (local, node)
        for local, node in itertools.product(*map(divided_by, sharers))
        if local is None or local != node or shape[local] % math.prod(sharers) == 0
    ]
    if whole.mesh_info.data_axis:  # The user's mesh can split a dimension only over all of it.
        pairs = [(local, node) for local, node in pairs if local == node]
    local_dim, node_dim = min(pairs, key=cost)
    return dataclasses.replace(whole, local_dim=local_dim, node_dim=node_dim)
