"""Turns what a user has put into a state, such as a learning rate, into arrays on the mesh."""

from typing import Any

import jax
import numpy as np

from zeropp_jax._params.shard import put
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.flax_boxes import is_variable
from zeropp_jax._pytree.nnx_graph import Graph
from zeropp_jax._pytree.tree import PyTree, is_equinox, map_arrays
from zeropp_jax._trainer.state import TrainState


def with_numbers_as_arrays(tree: PyTree, *, integers: bool = False) -> PyTree:
    """Converts Python's floats, and its integers if asked or if they are in an NNX Variable.

    Other integers may be shapes, and stay static. So does everything in Equinox.
    """

    def convert(x: Any, kinds: tuple[type, ...]) -> Any:
        if type(x) in kinds:
            return np.asarray(x, jax.dtypes.canonicalize_dtype(type(x)))
        return jax.tree.map(lambda x: convert(x, (int, float)), x) if is_variable(x) else x

    graph, kinds = Graph(tree), (int, float) if integers else (float,)
    is_whole = lambda x: is_variable(x) or is_equinox(x)  # noqa: E731
    return graph.merge(jax.tree.map(lambda x: convert(x, kinds), graph.pure, is_leaf=is_whole))


def placed(plan: Plan, state: TrainState) -> TrainState:
    """Returns the state with all its arrays sharded, as a step has left them and expects them."""
    if all(map(_is_settled, jax.tree.leaves((state.params, state.opt_state)))):
        return state

    def place(tree: PyTree, **options: bool) -> PyTree:
        graph = Graph(with_numbers_as_arrays(tree, **options))
        shard = lambda path, x: x if _is_settled(x) else put(plan, path, _strong(x))  # noqa: E731
        return graph.merge(map_arrays(shard, graph.pure))

    return state.replace(
        params=place(state.params), opt_state=place(state.opt_state, integers=True)
    )


def _is_settled(x: Any) -> bool:
    if isinstance(x, jax.Array):
        return isinstance(x.sharding, jax.NamedSharding)
    return not isinstance(x, np.ndarray | np.generic | int | float)


def _strong(x: Any) -> Any:
    return np.asarray(x) if jax.typeof(x).weak_type else x
