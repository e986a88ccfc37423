"""Float32 masters for parameters of 16 bits, whose own precision would lose most updates."""

import traceback
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from zeropp_jax._pytree.tree import PyTree, is_array, named_arrays

_NARROW = "bfloat16", "float16"
# Optax's wrappers that hand on an update as it is, or else drop it along with its state.
_TRANSPARENT = (
    optax.MultiSteps,
    optax.apply_if_finite,
    optax.inject_hyperparams,
    optax.masked,
    optax.partition,
    optax.with_extra_args_support,
)


class MasterState(NamedTuple):
    """The state of `with_masters`. Its field names are in users' checkpoints.

    Attributes:
      masters: By the name of a dtype, the parameters' tree with a master for each leaf of that
        dtype, and `None` for the others.
      tx_state: The state of the wrapped transformation, whose fields can be read here too.
    """

    masters: dict[str, PyTree]
    tx_state: optax.OptState

    def __getattr__(self, name: str) -> Any:
        if name not in getattr(self.tx_state, "_fields", ()):
            raise AttributeError(name)
        return getattr(self.tx_state, name)


def with_masters(
    tx: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    """`tx`, run on masters. A leaf's update takes it to its rounded master."""

    def init(params: PyTree) -> optax.OptState:
        state, dtypes = tx.init(_widened(params)), sorted(set(_narrow(params).values()))
        masters = {x: _widened(_only(x, params)) for x in dtypes}
        return MasterState(masters, state) if masters else state

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        if params is not None:
            _check_dtypes(params, state.masters if isinstance(state, MasterState) else {})
        if not isinstance(state, MasterState):
            return tx.update(updates, state, params, **extra_args)
        _check_final(state.masters)
        masters = dict(state.masters)
        if params is not None:
            for dtype in masters:
                masters[dtype] = _map_masters(_following, params, masters[dtype])
                params = _overlaid(params, masters[dtype])
        updates, tx_state = tx.update(_widened(updates), state.tx_state, params, **extra_args)
        for dtype in masters:
            updates, masters[dtype] = _applied(updates, masters[dtype], dtype)
        return updates, MasterState(masters, tx_state)

    return optax.GradientTransformationExtraArgs(init, update)


def upgrade_opt_state(opt_state: PyTree, restore: Callable[[PyTree], PyTree]) -> PyTree:
    """The state in a checkpoint that has no float32 masters for its 16-bit parameters.

    Args:
      opt_state: `tx.init` of the restored parameters, or any tree that holds it. It lends the
        masters.
      restore: Given that tree as it is in the checkpoint, without masters, returns it restored.
    """

    def fields(x: Any) -> Any:
        """NNX's states have a mapping for each named tuple."""
        if isinstance(x, Mapping) and set(x) == set(MasterState._fields):
            return x
        return x._asdict() if isinstance(x, MasterState) else None

    def older(x: Any) -> Any:
        return fields(x)["tx_state"] if fields(x) else x

    def upgraded(x: Any, restored: Any) -> Any:
        if isinstance(x, MasterState):
            return x._replace(tx_state=restored)
        return type(x)({**x, "tx_state": restored}) if fields(x) else restored

    is_leaf = lambda x: bool(fields(x))  # noqa: E731
    restored = restore(jax.tree.map(older, opt_state, is_leaf=is_leaf))
    return jax.tree.map(upgraded, opt_state, restored, is_leaf=is_leaf)


def is_narrow(x: Any) -> bool:
    return is_array(x) and x.dtype.name in _NARROW


def _narrow(tree: PyTree) -> dict[str, str]:
    """The dtype of each 16-bit leaf, by its path."""
    return {path: x.dtype.name for path, x in named_arrays(tree) if is_narrow(x)}


def _only(dtype: str, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x if x.dtype == dtype else None, tree)


def _widened(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.astype(jnp.float32) if is_narrow(x) else x, tree)


def _map_masters(f: Callable[..., Any], tree: PyTree, masters: PyTree) -> PyTree:
    """`f(leaf, master)` for the leaves that have one, and `None` for the others."""
    return jax.tree.map(lambda x, master: None if master is None else f(x, master), tree, masters)


def _overlaid(tree: PyTree, some: PyTree) -> PyTree:
    return jax.tree.map(lambda x, new: x if new is None else new, tree, some)


def _rounded(x: jax.Array, dtype: Any) -> jax.Array:
    """The nearest value that `dtype` holds, in float32. XLA may drop a cast there and back."""
    info = jnp.finfo(dtype)
    normal = lax.reduce_precision(x, info.nexp, info.nmant)
    if dtype == jnp.bfloat16:
        return normal
    unit = float(info.smallest_subnormal)  # `reduce_precision` has no subnormal numbers.
    return jnp.where(jnp.abs(x) < float(info.tiny), jnp.round(x / unit) * unit, normal)


def _following(leaf: jax.Array, master: jax.Array) -> jax.Array:
    """The master, but for the elements of the leaf that the user has changed."""
    wide = leaf.astype(jnp.float32)
    return jnp.where(_rounded(master, leaf.dtype) == wide, master, wide)


def _applied(updates: PyTree, masters: PyTree, name: str) -> tuple[PyTree, PyTree]:
    """The updates for the leaves themselves, in their dtype, and the new masters."""
    dtype = jnp.dtype(name)

    def step(update: jax.Array, master: jax.Array) -> jax.Array:
        return _rounded(_rounded(master + update, dtype) - _rounded(master, dtype), dtype)

    def moved(update: jax.Array, master: jax.Array) -> jax.Array:
        # A step that is larger than the new leaf is too coarse to land it on its master.
        leaf = _rounded(_rounded(master, dtype) + step(update, master), dtype)
        return jnp.where(_rounded(master + update, dtype) == leaf, master + update, leaf)

    steps = _map_masters(lambda *x: step(*x).astype(dtype), updates, masters)
    return _overlaid(updates, steps), _map_masters(moved, updates, masters)


def _check_dtypes(params: PyTree, masters: Mapping[str, PyTree]) -> None:
    held = {path: dtype for dtype, tree in masters.items() for path, _ in named_arrays(tree)}
    if differing := sorted(path for path, _ in held.items() ^ _narrow(params).items()):
        raise ValueError(
            f"The optimizer's state was not made for {differing[0] or 'the parameter'} in its "
            "present dtype: a trained leaf has a float32 master there if it has 16 bits. Call "
            "tx.init after casting, and restore a checkpoint that lacks masters with "
            "upgrade_opt_state."
        )


def _check_final(masters: Mapping[str, PyTree]) -> None:
    """Raises if Optax goes on to change the updates. Only the call stack shows that."""
    if any(_changes_updates(frame) for frame, _ in traceback.walk_stack(None)):
        raise ValueError(
            f"Parameters in {' and '.join(masters)} are trained through float32 masters, which "
            "need the final update, but another transformation changes what shard_optimizer "
            "returns. Put shard_optimizer round the whole chain."
        )


def _changes_updates(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    if not module.startswith("optax."):
        return False
    if "chain" in frame.f_code.co_qualname:
        links = frame.f_locals.get("update_fns")
        return not links or frame.f_locals.get("fn") is not links[-1]
    return all(module != wrapper.__module__ for wrapper in _TRANSPARENT)
