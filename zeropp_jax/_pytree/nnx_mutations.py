"""What a traced function has set in NNX objects, on its way back to the user's own."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from zeropp_jax._pytree.nnx_graph import Graph, Path, name_of
from zeropp_jax._pytree.tree import is_array, leaf_types, split_arrays


class Changes:
    """The Variables that have been set in `copies`, as lists of arrays.

    Args:
      copies: The objects that the function was given.
      uncast: By id, for each weight that may have been rounded: whether it has its master's dtype.

    Attributes:
      arrays: Their new arrays.
      replaced: For each, the old one, or `None`.
      owners: For each, its Variable.
    """

    def __init__(self, copies: Graph, uncast: Mapping[int, bool]) -> None:
        self.arrays: list[Any] = []
        self.replaced: list[Any] = []
        self.owners: list[Any] = []
        self._origins: list[tuple[str, list[Any], list[Any], int]] = []
        self._variables, self._weights = {}, {}
        for path, leaves, variable in copies.changes():
            old, (new, rebuild) = list(filter(is_array, leaves)), split_arrays(variable)
            self._variables[path] = len(new), rebuild
            if same_dtype := [uncast[id(x)] for x in old if id(x) in uncast]:
                self._weights[len(self.arrays)] = name_of(path), all(same_dtype)
            # A Variable with several arrays is written back whole.
            self.replaced += old if len(old) == len(new) == 1 else [None] * len(new)
            self._origins += [(name_of(path), old, new, i) for i in range(len(new))]
            self.arrays += new
            self.owners += [variable] * len(new)

    def refuse_rounded(self, is_new: Sequence[bool], exact: Sequence[bool]) -> None:
        """Raises if a parameter is set to something made from a rounded copy of it."""
        for i, (name, uncast) in self._weights.items():
            if is_new[i] and not (uncast and exact[i]):
                raise ValueError(
                    f"The wrapped function changed the parameter {name}, of which it has only a "
                    "rounded copy, so that would round the master. Change it outside the function, "
                    "or use compute_dtype=None and, if that is not enough, quantized_weights=False."
                )

    def to_hand_on(self, is_new: Sequence[bool], trained: Collection[int]) -> list[Any]:
        """For each new array, the old one whose place it takes in the next micro-batch, if any.

        `trained` has the ids of those that must not change.
        """

        def predecessor(name: str, old: list[Any], new: list[Any], i: int) -> Any:
            if any(id(x) in trained for x in old):
                raise ValueError(
                    f"The function changes the trained parameter {name}, but all microbatches must "
                    "see the same one: change it outside the function, or use microbatches=1."
                )
            if old and leaf_types(old) != leaf_types(new):
                raise ValueError(
                    f"The function changes {name} from {leaf_types(old)} to {leaf_types(new)}, so "
                    "microbatches cannot hand it on: keep its shape and dtype, or remove it first."
                )
            return old[i] if old else None

        pairs = zip(self._origins, is_new, strict=True)
        return [predecessor(*origin) if new else None for origin, new in pairs]

    def variables(self, arrays: Sequence[Any]) -> Iterator[tuple[Path, Any]]:
        """The Variables with these arrays, less those with `None`, which were only handed on."""
        remaining = iter(arrays)
        for path, (count, rebuild) in self._variables.items():
            own = [next(remaining) for _ in range(count)]
            if all(x is not None for x in own):
                yield path, rebuild(own)
