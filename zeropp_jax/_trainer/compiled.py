"""Compiles a trainer's step for one kind of arguments, with its donation and its shardings."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from zeropp_jax._pytree.nnx_graph import Graph, name_of, without_variables
from zeropp_jax._pytree.trainable import Role
from zeropp_jax._pytree.tree import PyTree, leaf_types, named_arrays
from zeropp_jax._trainer.flat import Flat, Structure, changes_of, flatten, flatten_arguments
from zeropp_jax._trainer.state import TrainState
from zeropp_jax._trainer.step import Step


def frozen_positions(step: Step, params: PyTree) -> set[int]:
    """Returns where the frozen weights are among the arrays of `flatten(params)`."""
    roles, leaves = step.roles(params), enumerate(named_arrays(Graph(params).pure))
    return {i for i, (path, _) in leaves if roles.get(path) in (Role.FROZEN, Role.FROZEN_RAW)}


def strongly_typed(x: Any) -> Any:
    """Drops a weak type. One that a step drops or adds would make the next compile again."""
    return lax.convert_element_type(x, x.dtype) if jax.typeof(x).weak_type else x


def on_devices(state: TrainState) -> Flat:
    """Flattens a state without its step, which stays on the host. Its parameters come first."""
    return flatten(state.replace(step=None))


class CompiledStep:
    """The step under `jit`, for states and arguments of one structure.

    Every array of the state is donated, and comes back with the sharding and the type that it had,
    so that the next call finds the same program. Frozen weights are only read.

    Attributes:
      jitted: The function. `inputs` gives its arguments.
    """

    def __init__(self, step: Step, state: TrainState, options: dict[str, Any]) -> None:
        flat, self._frozen = on_devices(state), frozen_positions(step, state.params)
        mesh = step.plan.mesh_info.user_mesh

        def sharding(x: Any) -> NamedSharding | None:
            found = getattr(x, "sharding", None)
            return found if isinstance(found, NamedSharding) and found.mesh == mesh else None

        donated = self._split(flat.arrays)[0]
        self.jitted = jax.jit(
            functools.partial(self._run, step, flat.structure),
            donate_argnums=0,
            out_shardings=(list(map(sharding, donated)), NamedSharding(mesh, jax.P()), None),
            compiler_options=options,
        )

    def inputs(self, state: Flat, arguments: Flat) -> tuple[Any, ...]:
        return *self._split(state.arrays), arguments

    def __call__(self, state: Flat, arguments: Flat) -> tuple[TrainState, dict[str, Any], Any]:
        """Returns the new state, the metrics, and the changes to the arguments' NNX objects."""
        donated, frozen, arguments = self.inputs(state, arguments)
        given = set(map(id, donated))  # An argument may be part of the state, such as an average.
        arrays = [jnp.copy(x) if id(x) in given else x for x in arguments.arrays]
        donated, scalars, others = self.jitted(donated, frozen, Flat(arrays, arguments.structure))
        written, metrics, changes = others.build()
        frozen = [old if new is None else new for old, new in zip(frozen, written, strict=True)]
        return state.structure.build(self._join(donated, frozen)), scalars | metrics, changes

    def _split(self, arrays: list[Any]) -> tuple[list[Any], list[Any]]:
        donated = [x for i, x in enumerate(arrays) if i not in self._frozen]
        return donated, [x for i, x in enumerate(arrays) if i in self._frozen]

    def _join(self, donated: list[Any], frozen: list[Any]) -> list[Any]:
        sources = {False: iter(donated), True: iter(frozen)}
        return [next(sources[i in self._frozen]) for i in range(len(donated) + len(frozen))]

    def _run(
        self, step: Step, structure: Structure, donated: Any, frozen: Any, arguments: Flat
    ) -> tuple[Any, ...]:
        olds = self._join(donated, frozen)
        state, given = structure.build(olds), arguments.build()
        before, objects = Graph(structure.build(olds).params), Graph(given)
        new, metrics = step(state, *given)
        pure, added = _without_added(before, Graph(new.params))
        news = on_devices(new.replace(params=before.merge(pure))).arrays
        if leaf_types(news) != leaf_types(olds):
            raise ValueError(_difference(state, new))
        news, written = self._split(list(map(strongly_typed, news)))
        written = [None if x is old else x for x, old in zip(written, frozen, strict=True)]
        others = {"aux": metrics.pop("aux")} if "aux" in metrics else {}
        others |= {"sown": added} if added else {}
        scalars = metrics | {"skipped_in_a_row": new._skips.in_a_row}
        return news, scalars, flatten_arguments(Graph((written, others, changes_of(objects))))


def _without_added(before: Graph, after: Graph) -> tuple[PyTree, dict[str, Any]]:
    """Takes out the NNX Variables that a loss has sown, which would else pile up step by step."""
    added = {path: x for path, x in after.variables.items() if path not in before.variables}
    if not added:
        return after.pure, {}
    ours = set(map(id, added.values()))
    values = {name_of(path): x.get_raw_value() for path, x in added.items()}
    return without_variables(after.pure, lambda x: id(x) in ours), values


def _difference(old: TrainState, new: TrainState) -> str:
    trees = (Graph({"params": x.params, "opt_state": x.opt_state}).pure for x in (old, new))
    before, after = ({path: leaf_types([x])[0] for path, x in named_arrays(x)} for x in trees)
    path = min((path for path, _ in before.items() ^ after.items()), default="the state")
    return (
        f"A step changes {path} from {before.get(path, 'nothing')} to "
        f"{after.get(path, 'nothing')}, so the next one would be compiled again: make it with the "
        "shape and the dtype that it will keep."
    )
