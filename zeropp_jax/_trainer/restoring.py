"""Fits a checkpoint's arrays to a run that may have another mesh, recipe or precision.

Only the precision changes the trees. It wraps the optimizer's state in a loss scale or in float32
masters, so leaves are matched by their paths without those wrappers.
"""

import re
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from zeropp_jax._optim.loss_scale import LossScaleState
from zeropp_jax._optim.masters import reset_changed
from zeropp_jax._params.shard import abstract, put
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.nnx_graph import Graph
from zeropp_jax._pytree.tree import PyTree, is_array, is_key, is_on_host, path_name
from zeropp_jax._trainer.checkpoints import Item

_MASTER = re.compile(r"masters/b?float16(?:/(.*))?")
_SCALE = "loss scale: "


def restored_params(
    plan: Plan, like: PyTree, params: Item, opt_state: Item
) -> tuple[PyTree, dict[str, jax.Array]]:
    """Reads parameters into the types of `like`.

    Returns:
      The parameters, and by path the float32 values of those that have been rounded to 16 bits.
    """
    graph = Graph(abstract(plan, like))
    wanted = _arrays(graph.pure, bare="value")
    _check_fit("params", wanted, params.types, "the same model")
    read, masters = (
        params.read({p: x.sharding for p, x in wanted.items()}),
        _masters(opt_state.types),
    )
    recast = [path for path, x in read.items() if x.dtype != wanted[path].dtype]
    saved = opt_state.read({masters[p]: wanted[p].sharding for p in recast if p in masters})
    precise = {}
    for path in recast:
        x = read[path]
        x = reset_changed(x, saved.pop(masters[path])) if path in masters else x
        read[path] = x.astype(wanted[path].dtype)
        if not (jnp.isfinite(read[path]) == jnp.isfinite(x)).all():
            raise ValueError(f"params/{path} is too large for {read[path].dtype}: keep its dtype.")
        if read[path].dtype.itemsize == 2:
            precise[path] = x.astype(jnp.float32)
    return graph.merge(_filled(plan, graph.pure, read, bare="value")), precise


def restored_opt_state(
    plan: Plan, fresh: PyTree, item: Item, precise: dict[str, jax.Array]
) -> PyTree:
    """Reads optimizer state, and frees the arrays of `fresh` that it replaces.

    Args:
      fresh: What the optimizer makes of the restored parameters. A loss scale or a master that the
        checkpoint lacks is taken from there.
      precise: From `restored_params`.
    """
    arrays = _arrays(fresh)
    names, stored = (
        _unwrapped(arrays),
        {name: path for path, name in _unwrapped(item.types).items()},
    )
    needed = lambda name: not name.startswith((_SCALE, "master: "))  # noqa: E731
    _check_fit(
        "opt_state",
        {name: arrays[path] for path, name in names.items() if needed(name)},
        {name: item.types[path] for name, path in stored.items() if needed(name)},
        "the same kind of optimizer, and the same trainable=",
    )
    new = {path: precise[leaf] for leaf, path in _masters(arrays).items() if leaf in precise}
    sources = {p: stored[name] for p, name in names.items() if name in stored and p not in new}
    types = {path: (x.dtype, x.sharding) for path, x in arrays.items()}
    for path in [*new, *sources]:
        arrays[path].delete()
    read = item.read({source: types[path][1] for path, source in sources.items()})
    new |= {path: read.pop(source) for path, source in sources.items()}
    return _filled(plan, fresh, {path: _as(x, *types[path]) for path, x in new.items()})


def _as(x: jax.Array, dtype: Any, sharding: Any) -> jax.Array:
    if x.dtype != dtype:
        x = jax.device_put(x, sharding.with_memory_kind("device")) if is_on_host(x) else x
        x = x.astype(dtype)
    return jax.device_put(x, sharding)


def _arrays(tree: PyTree, bare: str = "") -> dict[str, Any]:
    """Names a tree's stored arrays as Orbax does. `bare` is the name of a tree that is an array."""
    leaves = jax.tree.leaves_with_path(tree)
    return {path_name(path) or bare: x for path, x in leaves if is_array(x) and x.size}


def _filled(plan: Plan, tree: PyTree, arrays: dict[str, jax.Array], bare: str = "") -> PyTree:
    def fill(path: Any, x: Any) -> Any:
        if isinstance(x, jax.ShapeDtypeStruct) and not x.size:
            return put(plan, path_name(path), jnp.zeros(x.shape, x.dtype))
        return arrays.get(path_name(path) or bare, x)

    return jax.tree.map_with_path(fill, tree)


def _masters(paths: Iterable[str]) -> dict[str, str]:
    """Returns the paths of the float32 masters, by those of their parameters."""
    return {found[1] or "value": path for path in paths if (found := _MASTER.fullmatch(path))}


def _unwrapped(paths: Iterable[str]) -> dict[str, str]:
    """Names each leaf of an optimizer's state in a way that the precision does not change."""
    names = {path: path for path in paths}
    if masters := _masters(names):
        names = {path: path.removeprefix("tx_state").lstrip("/") for path in names}
        names |= {path: f"master: {leaf}" for leaf, path in masters.items()}
    for start in [x.removesuffix("clean_steps") for x in names.values() if _is_scale(x, names)]:
        for path, name in names.items():
            field, _, inner = name.removeprefix(start).partition("/")
            if name.startswith(start) and field in LossScaleState._fields:
                names[path] = (
                    (start + inner).rstrip("/") if field == "inner_state" else _SCALE + field
                )
    return names


def _is_scale(name: str, names: dict[str, str]) -> bool:
    start, found, end = name.rpartition("clean_steps")
    return bool(found) and not end and f"{start}loss_scale" in names.values()


def _check_fit(item: str, wanted: dict[str, Any], stored: dict[str, Any], remedy: str) -> None:
    """Raises unless both have the same paths and shapes, and only floating-point dtypes differ."""

    def described(x: Any) -> str:
        if x is None:
            return "missing"
        if is_key(x):  # It is stored as its data.
            x = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(x.shape, x.dtype))
        kind = "floats" if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype
        return f"{kind} of shape {tuple(x.shape)}"

    for path in [*wanted, *stored]:
        saved, now = described(stored.get(path)), described(wanted.get(path))
        if saved != now:
            raise ValueError(
                f"{item}/{path} is {saved} in the checkpoint, but {now} in this run: resume with "
                f"{remedy}, or name another folder."
            )
