"""Splits an optimizer's update into groups that need only a chunk of its state at a time.

A *fused group* reads a few leaves of the state once, does all the elementwise arithmetic that
follows from them, and writes their new values. Anything else, such as a norm, runs between groups,
on whole arrays. So groups run in *phases*: a leaf whose new value needs such a result waits for a
later phase. A value that a group computes is called *chunked*.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax import lax
from jax.extend import core

from zeropp_jax._jaxpr.inline import Values, read, variables
from zeropp_jax._jaxpr.interpret import bind
from zeropp_jax._jaxpr.primitives import Tag, has_tag, shape_of

Var = core.Var
_PHASES = 4  # A leaf that is still waiting then is taken to wait for itself.


@dataclasses.dataclass(frozen=True)
class FusedGroup:
    """Elementwise equations on scalars and on arrays of one shape, which can run chunk by chunk.

    Attributes:
      phase: How many groups must run one after another before this one.
      state: The leaves of the state that it reads, and updates in place.
      operands: What else it reads. The first ones are the least likely to be needed again.
      new_state: The new value of each leaf.
      results: What else it computes, such as the updates.
      eqns: Its equations.
    """

    phase: int
    state: list[Var]
    operands: list[Var]
    new_state: list[Var]
    results: list[Var]
    eqns: list[core.JaxprEqn]

    def __call__(self, state: Sequence[Any], operands: Sequence[Any]) -> tuple[list[Any], ...]:
        """Computes a chunk of `new_state` and `results` from that of `state` and `operands`."""
        values = dict(zip([*self.state, *self.operands], [*state, *operands], strict=True))
        for eqn in self.eqns:
            inputs, name = [read(values, x) for x in eqn.invars], eqn.primitive.name
            if has_tag(eqn, Tag.IDENTITY):
                result = inputs[0]
            elif name == "broadcast_in_dim":
                result = lax.broadcast(inputs[0], state[0].shape)
            else:
                (result,) = bind(eqn, inputs, **{x: None for x in eqn.params if x == "sharding"})
            values[eqn.outvars[0]] = result
        return [values[x] for x in self.new_state], [values[x] for x in self.results]


class ChunkedUpdate:
    """A flat jaxpr, split into fused groups and the equations between them.

    Args:
      jaxpr: It takes `consts`, and then its arguments.
      consts: Its constants.
      in_place: For the position of each leaf of state among the arguments, that of its new value
        among the outputs.

    Attributes:
      whole: The positions of those leaves that a device has to hold whole all the same.
    """

    def __init__(self, jaxpr: core.Jaxpr, consts: list[Any], in_place: dict[int, int]) -> None:
        self._jaxpr, self._consts, self._arguments = jaxpr, consts, jaxpr.invars[len(consts) :]
        olds = {out: self._arguments[i] for i, out in in_place.items()}
        self._old, phases = _find_phases(jaxpr, olds)
        self._groups = _find_groups(jaxpr, self._old, phases)
        chunked = set(self._old.values()) - {x for group in self._groups for x in group.results}
        self.whole = [i for i in in_place if self._arguments[i] not in chunked]

    def run(self, args: Sequence[Any], fetch: Callable[..., Any], run_group: Any) -> list[Any]:
        """Evaluates the jaxpr.

        Args:
          args: Its arguments.
          fetch: Brings an argument that no group updates to the device.
          run_group: Takes a group, the positions of its state among `args`, and its operands.
            Returns its new state and its results.
        """
        positions = {var: i for i, var in enumerate(self._arguments)}
        state = {old: args[positions[old]] for old in self._old.values()}
        values = dict(zip(self._jaxpr.invars, self._consts, strict=False))
        values |= {var: fetch(args[i]) for var, i in positions.items() if var not in state}
        waiting = _run_ready(self._jaxpr.eqns, values)
        for current in range(_PHASES + 1):
            for x in (x for x in self._groups if x.phase == current):
                operands = [values[var] for var in x.operands]
                new_state, results = run_group(x, [positions[var] for var in x.state], operands)
                state.update(zip(x.state, new_state, strict=True))
                values.update(zip(x.results, results, strict=True))
            waiting = _run_ready(waiting, values)
        return [
            state[self._old[i]] if i in self._old else read(values, x)
            for i, x in enumerate(self._jaxpr.outvars)
        ]


def _find_phases(jaxpr: core.Jaxpr, olds: dict[int, Var]) -> tuple[dict[int, Var], dict[Var, int]]:
    """Puts each leaf in the first phase that can compute its new value.

    Args:
      olds: By the position of an output, the leaf of state that it replaces.

    Returns:
      `olds` less the leaves that no phase can update, and the phase of each chunked value.
    """
    starts = dict.fromkeys(olds.values(), 0)
    for _ in range(_PHASES + 1):
        phases, ready = _schedule(jaxpr.eqns, starts)
        new: Any = ((old, jaxpr.outvars[i]) for i, old in olds.items())
        needed = {old: phases.get(x, ready.get(x, 0)) for old, x in new}
        if not (later := {old: n for old, n in needed.items() if n > starts[old]}):
            return olds, phases
        starts |= later
    return _find_phases(jaxpr, {i: old for i, old in olds.items() if old not in later})


def _find_groups(
    jaxpr: core.Jaxpr, olds: dict[int, Var], phases: dict[Var, int]
) -> list[FusedGroup]:
    """Fuses the leaves of one phase whose new values or results depend on each other."""
    producers = {
        eqn.outvars[0]: (i, eqn) for i, eqn in enumerate(jaxpr.eqns) if _is_elementwise(eqn)
    }
    new: dict[Var, Any] = {old: jaxpr.outvars[i] for i, old in olds.items()}
    results = _find_results(jaxpr, olds, phases)

    def ancestors(targets: Iterable[Var], phase: int) -> dict[Var, bool]:
        """Says of each whether the group computes it. Recomputing saves holding it whole."""
        found, pending = {}, list(targets)
        while pending:
            if (x := pending.pop()) not in found:
                found[x] = x in producers and phases.get(x, phase) == phase
                pending += variables(producers[x][1].invars) if found[x] else []
        return found

    def leaves(target: Var, phase: int) -> list[Var]:
        return [x for x in ancestors([target], phase) if x in new and phases[x] == phase]

    def fuse(members: list[Var]) -> FusedGroup:
        state, made = [x for x in members if x in new], [x for x in members if x in results]
        new_state, phase = [new[x] for x in state], phases[state[0]]
        found = ancestors([*new_state, *made], phase)
        operands = [x for x, inside in found.items() if not inside and x not in state]
        operands.sort(key=lambda x: order.get(x, -1))
        eqns = [eqn for _, eqn in sorted(producers[x] for x, inside in found.items() if inside)]
        return FusedGroup(phase, state, operands, new_state, made, eqns)

    order = {var: i for i, var in enumerate(jaxpr.invars)}
    links = [[old, *leaves(x, phases[old])] for old, x in new.items() if x is not old]
    links += [[x, *leaves(x, phases[x])] for x in results]
    return list(map(fuse, _connected(links)))


def _find_results(
    jaxpr: core.Jaxpr, olds: dict[int, Var], phases: dict[Var, int]
) -> dict[Var, None]:
    """Finds the chunked values that are needed outside their group, less those that others give."""
    uses = [(x, eqn.outvars[:1]) for eqn in jaxpr.eqns for x in variables(eqn.invars)]
    for i, output in enumerate(jaxpr.outvars):
        uses += [(x, [olds[i]] if i in olds else []) for x in variables([output])]
    needed = [x for x, by in uses if x in phases and [phases[x]] != list(map(phases.get, by))]
    available, derived = set(needed), set()
    for eqn in jaxpr.eqns:
        if all(x in available for x in variables(eqn.invars) if x in phases):
            available.update(eqn.outvars)
            derived.update(eqn.outvars)
    return dict.fromkeys(x for x in needed if x not in derived)


def _is_elementwise(eqn: core.JaxprEqn) -> bool:
    """Returns whether each element is made from scalars and the same element of other arrays."""
    if len(eqn.outvars) != 1 or not (shape := shape_of(eqn.outvars[0])):
        return False
    if not (has_tag(eqn, Tag.ELEMENTWISE) or eqn.primitive.name == "broadcast_in_dim"):
        return False
    return all(shape_of(x) in ((), shape) for x in eqn.invars)


def _schedule(eqns: Sequence[core.JaxprEqn], leaves: dict[Var, int]) -> tuple[dict[Var, int], ...]:
    """Returns the phase of each chunked value, and the first phase that can read each other one."""
    phases, ready = dict(leaves), dict[Var, int]()
    for eqn in eqns:
        chunked = max((phases.get(x, -1) for x in variables(eqn.invars)), default=-1)
        whole = max((ready.get(x, 0) for x in variables(eqn.invars)), default=0)
        if whole <= chunked and _is_elementwise(eqn):
            phases[eqn.outvars[0]] = chunked
        else:
            ready |= dict.fromkeys(eqn.outvars, max(whole, chunked + 1))
    return phases, ready


def _run_ready(eqns: Sequence[core.JaxprEqn], values: Values) -> list[core.JaxprEqn]:
    """Runs each equation whose operands are there, and returns the others. XLA drops the unused."""
    waiting = []
    for eqn in eqns:
        if any(x not in values for x in variables(eqn.invars)):
            waiting.append(eqn)
        elif not any(x in values for x in eqn.outvars):
            with eqn.ctx.manager:
                results = bind(eqn, [read(values, x) for x in eqn.invars])
            values.update(zip(eqn.outvars, results, strict=True))
    return waiting


def _connected(links: Sequence[Sequence[Var]]) -> list[list[Var]]:
    """Merges lists that overlap, in an order that is the same in every process."""
    groups: dict[Var, list[Var]] = {}
    for link in links:
        merged = list(dict.fromkeys(y for x in link for y in groups.get(x, [x])))
        groups.update(dict.fromkeys(merged, merged))
    return list({id(group): group for group in groups.values()}.values())
