"""Keeps float32 masters for 16-bit parameters, whose own precision would lose most updates."""

import traceback
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from zeropp_jax import _checks
from zeropp_jax._params.rounding import rounded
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
      masters: For each 16-bit dtype, by its name: the parameters' tree with a master for each
        leaf of that dtype, and `None` for the others.
      tx_state: The state of the wrapped transformation, whose fields can be read here too.
    """

    masters: dict[str, PyTree]
    tx_state: optax.OptState

    def __getattr__(self, name: str) -> Any:
        if name not in getattr(self.tx_state, "_fields", ()):
            raise AttributeError(name)
        return getattr(self.tx_state, name)


def with_masters(tx: Any) -> optax.GradientTransformationExtraArgs:
    """Runs `tx` on float32 masters. A 16-bit leaf's update then takes it to its rounded master.

    Without such leaves, the state and the updates are those of `tx`.
    """

    def init(params: PyTree) -> optax.OptState:
        state, dtypes = tx.init(_widened(params)), sorted(set(_narrow(params).values()))
        masters = {x: _widened(_only(x, params)) for x in dtypes}
        return MasterState(masters, state) if masters else state

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any) -> Any:
        if params is not None:
            _check_dtypes(params, state.masters if isinstance(state, MasterState) else {})
        if not isinstance(state, MasterState):
            return tx.update(updates, state, params, **extra_args)
        _check_final(state.masters)
        masters = dict(state.masters)
        if params is not None:
            for dtype in masters:
                masters[dtype] = _map_masters(reset_changed, params, masters[dtype])
                params = _overlaid(params, masters[dtype])
        updates, tx_state = tx.update(_widened(updates), state.tx_state, params, **extra_args)
        for dtype in masters:
            updates, masters[dtype] = _apply(updates, masters[dtype], dtype)
        return updates, MasterState(masters, tx_state)

    return optax.GradientTransformationExtraArgs(init, update)


def upgrade_opt_state(opt_state: PyTree, restore: Callable[[PyTree], PyTree]) -> PyTree:
    """Restores optimizer state from a checkpoint that has no float32 masters for 16-bit leaves.

    Args:
      opt_state: `tx.init` of the restored parameters, or any tree that holds it. The result has its
        masters.
      restore: Is given that tree without masters, as the checkpoint has it, and restores it.

    Returns:
      A tree like `opt_state`, with everything but the masters from the checkpoint.
    """
    if not callable(restore):
        raise _checks.invalid("restore", restore, "a function that restores the tree it is given")

    def has_masters(x: Any) -> bool:
        """NNX's states have a mapping in place of each named tuple."""
        is_mapping = isinstance(x, Mapping) and set(x) == set(MasterState._fields)
        return is_mapping or isinstance(x, MasterState)

    def older(x: Any) -> Any:
        return x.tx_state if isinstance(x, MasterState) else x["tx_state"] if has_masters(x) else x

    def upgraded(x: Any, restored: Any) -> Any:
        if isinstance(x, MasterState):
            return x._replace(tx_state=restored)
        return type(x)({**x, "tx_state": restored}) if has_masters(x) else restored

    restored = restore(jax.tree.map(older, opt_state, is_leaf=has_masters))
    return jax.tree.map(upgraded, opt_state, restored, is_leaf=has_masters)


def is_narrow(x: Any) -> bool:
    """Returns whether a leaf is a 16-bit floating-point array, which needs a master to train."""
    return is_array(x) and x.dtype.name in _NARROW


def _narrow(tree: PyTree) -> dict[str, str]:
    """Returns the dtype of each 16-bit leaf, by its path."""
    return {path: x.dtype.name for path, x in named_arrays(tree) if is_narrow(x)}


def _only(dtype: str, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x if x.dtype == dtype else None, tree)


def _widened(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.astype(jnp.float32) if is_narrow(x) else x, tree)


def _map_masters(f: Callable[..., Any], tree: PyTree, masters: PyTree) -> PyTree:
    """Gives `f(leaf, master)` for each leaf that has a master, and `None` for the others."""
    return jax.tree.map(lambda x, master: None if master is None else f(x, master), tree, masters)


def _overlaid(tree: PyTree, some: PyTree) -> PyTree:
    return jax.tree.map(lambda x, new: x if new is None else new, tree, some)


def reset_changed(leaf: jax.Array, master: jax.Array) -> jax.Array:
    """Resets the elements of a master whose leaf the user has changed, as by pruning."""
    wide = leaf.astype(jnp.float32)
    return jnp.where(rounded(master, leaf.dtype) == wide, master, wide)


def _apply(updates: PyTree, masters: PyTree, dtype: str) -> tuple[PyTree, PyTree]:
    """Applies float32 updates. Returns those for the 16-bit leaves, and the new masters."""

    def step(update: jax.Array, master: jax.Array) -> jax.Array:
        return rounded(rounded(master + update, dtype) - rounded(master, dtype), dtype)

    def moved(update: jax.Array, master: jax.Array) -> jax.Array:
        # A step that is larger than the new leaf is too coarse to land it on its master.
        leaf = rounded(rounded(master, dtype) + step(update, master), dtype)
        return jnp.where(rounded(master + update, dtype) == leaf, master + update, leaf)

    steps = _map_masters(lambda *x: step(*x).astype(dtype), updates, masters)
    return _overlaid(updates, steps), _map_masters(moved, updates, masters)


def _check_dtypes(params: PyTree, masters: Mapping[str, PyTree]) -> None:
    """Raises unless exactly the 16-bit leaves of `params` have masters."""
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
    """Returns whether a frame is that of an Optax wrapper which may alter the inner updates."""
    module = frame.f_globals.get("__name__", "")
    if not module.startswith("optax."):
        return False
    if "chain" in frame.f_code.co_qualname:
        links = frame.f_locals.get("update_fns")
        return not links or frame.f_locals.get("fn") is not links[-1]
    return all(module != wrapper.__module__ for wrapper in _TRANSPARENT)
