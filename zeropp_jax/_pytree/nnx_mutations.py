"""Describes what a traced function writes to NNX Variables, for replay on the user's objects."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from zeropp_jax._pytree.nnx_graph import Graph, Path, name_of
from zeropp_jax._pytree.tree import is_array, split_arrays


class Mutation(NamedTuple):
    """One Variable that a function has set or added. It holds no tracers.

    Attributes:
      path: Where the Variable is in the function's arguments.
      variable: The Variable afterwards, with abstract arrays.
      old: For each array that it held before: its position among the function's flat inputs, and
        the type in which the function saw it.
      new: Where its new arrays are among the function's flat outputs.
    """

    path: Path
    variable: Any
    old: dict[int, jax.ShapeDtypeStruct]
    new: slice

    @property
    def name(self) -> str:
        return name_of(self.path)


def find_mutations(
    graph: Graph, positions: Mapping[int, int], results: list[Any]
) -> tuple[list[Any], list[Any], list[Mutation]]:
    """Appends the arrays that a function has written to NNX Variables to its results.

    Args:
      graph: The function's arguments, wrapped before it ran.
      positions: The position of each of its flat inputs, by `id`.
      results: The arrays that it returned.

    Returns:
      The flat outputs; for each, the input array that it replaces, or `None`; and the mutations.
    """
    outputs, replaced, mutations = list(results), [None] * len(results), []
    for path, leaves, variable in graph.changes():
        old, (new, rebuild) = list(filter(is_array, leaves)), split_arrays(variable)
        types = {positions[id(x)]: _abstract(x) for x in old}
        where = slice(len(outputs), len(outputs) + len(new))
        mutations.append(Mutation(path, rebuild(map(_abstract, new)), types, where))
        outputs += new
        # A Variable with several arrays is written back whole.
        replaced += old if len(old) == len(new) == 1 else [None] * len(new)
    return outputs, replaced, mutations


def _abstract(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)
