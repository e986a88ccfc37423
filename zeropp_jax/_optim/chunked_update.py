"""Splits an update of some state into sweeps that need only a piece of that state at a time.

A sweep reads a few leaves of the state once, does all the elementwise arithmetic that follows from
them, and writes their new values. Anything else, such as a norm, runs between sweeps on whole
arrays. So sweeps come in rounds: a leaf whose new value needs such a result waits for a later one.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax import lax
from jax.extend import core

from zeropp_jax._jaxpr.inline import Values, bind, flatten, read, variables
from zeropp_jax._jaxpr.primitives import ELEMENTWISE, IDENTITIES, shape_of

Var = core.Var
_ROUNDS = 4  # A leaf that is still waiting then is taken to wait for itself.


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Elementwise equations, on scalars and on arrays of one shape.

    Attributes:
      round: How many sweeps must run one after another before it.
      state: The leaves that it reads, and replaces.
      operands: What else it reads. The first ones are the least likely to be needed again.
      renewed: The new value of each leaf.
      results: What else it makes.
      eqns: How it does.
    """

    round: int
    state: list[Var]
    operands: list[Var]
    renewed: list[Var]
    results: list[Var]
    eqns: list[core.JaxprEqn]

    def __call__(self, state: Sequence[Any], operands: Sequence[Any]) -> tuple[list[Any], ...]:
        """Pieces of `renewed` and `results`, from the same pieces of `state` and `operands`."""
        values = dict(zip([*self.state, *self.operands], [*state, *operands], strict=True))
        for eqn in self.eqns:
            inputs, name = [read(values, x) for x in eqn.invars], eqn.primitive.name
            if name in IDENTITIES:
                result = inputs[0]
            elif name == "broadcast_in_dim":
                result = lax.broadcast(inputs[0], state[0].shape)
            else:
                (result,) = bind(eqn, inputs, **{x: None for x in eqn.params if x == "sharding"})
            values[eqn.outvars[0]] = result
        return [values[x] for x in self.renewed], [values[x] for x in self.results]


class Stream:
    """A function from arrays to arrays, some of which are the new values of others.

    Args:
      f: The function.
      avals: Its arguments' types.
      renews: Once `f` is traced, gives the position of each swept argument's new value.

    Attributes:
      whole: The positions of those that a device has to hold whole all the same.
    """

    def __init__(
        self,
        f: Callable[..., Sequence[Any]],
        avals: Sequence[Any],
        renews: Callable[[], dict[int, int]],
    ) -> None:
        self._jaxpr, self._consts = jaxpr, consts = flatten(f, avals)
        self._arguments = jaxpr.invars[len(consts) :]
        pairs = renews()
        self._old = {out: self._arguments[i] for i, out in pairs.items()}
        while waiting := self._find_rounds():
            self._old = {out: old for out, old in self._old.items() if old not in waiting}
        self._sweeps = self._find_sweeps()
        fetched = {x for sweep in self._sweeps for x in sweep.results}
        swept = set(self._old.values()) - fetched
        self.whole = [i for i in pairs if self._arguments[i] not in swept]

    def run(
        self,
        args: Sequence[Any],
        fetch: Callable[[Any], Any],
        sweep: Callable[[Sweep, list[int], list[Any]], tuple[list[Any], list[Any]]],
    ) -> list[Any]:
        """`f(*args)`.

        Args:
          args: The arguments.
          fetch: Is applied to each one that is not swept.
          sweep: Runs a sweep over the arguments at these positions, with these operands.
        """
        positions = {var: i for i, var in enumerate(self._arguments)}
        state = {old: args[positions[old]] for old in self._old.values()}
        values = dict(zip(self._jaxpr.invars, self._consts, strict=False))
        values |= {var: fetch(args[i]) for var, i in positions.items() if var not in state}
        waiting = _run_ready(self._jaxpr.eqns, values)
        for current in range(_ROUNDS + 1):
            for x in (x for x in self._sweeps if x.round == current):
                operands = [values[var] for var in x.operands]
                renewed, results = sweep(x, [positions[var] for var in x.state], operands)
                state.update(zip(x.state, renewed, strict=True))
                values.update(zip(x.results, results, strict=True))
            waiting = _run_ready(waiting, values)
        return [
            state[self._old[i]] if i in self._old else read(values, x)
            for i, x in enumerate(self._jaxpr.outvars)
        ]

    def _find_rounds(self) -> set[Var]:
        """Notes the round in which each swept value is made. Returns the leaves that have none."""
        rounds = dict.fromkeys(self._old.values(), 0)
        for _ in range(_ROUNDS + 1):
            self._rounds, ready = _schedule(self._jaxpr.eqns, rounds)
            new: Any = ((old, self._jaxpr.outvars[i]) for i, old in self._old.items())
            needed = {old: self._rounds.get(x, ready.get(x, 0)) for old, x in new}
            if not (later := {old: n for old, n in needed.items() if n > rounds[old]}):
                break
            rounds |= later
        return set(later)

    def _find_sweeps(self) -> list[Sweep]:
        jaxpr, rounds = self._jaxpr, self._rounds
        makers = {eqn.outvars[0]: (i, eqn) for i, eqn in enumerate(jaxpr.eqns) if _is_simple(eqn)}
        new: dict[Var, Any] = {old: jaxpr.outvars[i] for i, old in self._old.items()}
        results = self._find_results()

        def ancestors(targets: Iterable[Var], current: int) -> dict[Var, bool]:
            """For each, whether the sweep makes it. Doing so again saves holding it whole."""
            found, pending = {}, list(targets)
            while pending:
                if (x := pending.pop()) not in found:
                    found[x] = x in makers and rounds.get(x, current) == current
                    pending += variables(makers[x][1].invars) if found[x] else []
            return found

        def leaves(target: Var, current: int) -> list[Var]:
            return [x for x in ancestors([target], current) if x in new and rounds[x] == current]

        links = [[old, *leaves(x, rounds[old])] for old, x in new.items() if x is not old]
        links += [[x, *leaves(x, rounds[x])] for x in results]
        order = {var: i for i, var in enumerate(jaxpr.invars)}
        sweeps = []
        for group in _connected(links):
            state, made = [x for x in group if x in new], [x for x in group if x in results]
            renewed, current = [new[x] for x in state], rounds[state[0]]
            found = ancestors([*renewed, *made], current)
            operands = [x for x, inside in found.items() if not inside and x not in state]
            operands.sort(key=lambda x: order.get(x, -1))
            eqns = dict(sorted(makers[x] for x, inside in found.items() if inside))
            sweeps.append(Sweep(current, state, operands, renewed, made, list(eqns.values())))
        return sweeps

    def _find_results(self) -> dict[Var, None]:
        """The swept values that are needed outside their sweep, less those that others give."""
        jaxpr, rounds = self._jaxpr, self._rounds
        uses = [(x, eqn.outvars[:1]) for eqn in jaxpr.eqns for x in variables(eqn.invars)]
        uses += [
            (x, [self._old[i]] if i in self._old else [])
            for i, output in enumerate(jaxpr.outvars)
            for x in variables([output])
        ]
        needed = [x for x, by in uses if x in rounds and [rounds[x]] != list(map(rounds.get, by))]
        at_hand, derived = set(needed), set()
        for eqn in jaxpr.eqns:
            if all(x in at_hand for x in variables(eqn.invars) if x in rounds):
                at_hand.update(eqn.outvars)
                derived.update(eqn.outvars)
        return dict.fromkeys(x for x in needed if x not in derived)


def _is_simple(eqn: core.JaxprEqn) -> bool:
    """Whether each element of an array is made from scalars and the same element of others."""
    if len(eqn.outvars) != 1 or not (shape := shape_of(eqn.outvars[0])):
        return False
    if eqn.primitive.name not in ELEMENTWISE | {"broadcast_in_dim"}:
        return False
    return all(shape_of(x) in ((), shape) for x in eqn.invars)


def _schedule(
    eqns: Sequence[core.JaxprEqn], leaves: dict[Var, int]
) -> tuple[dict[Var, int], dict[Var, int]]:
    """The round of each swept value, and the first round that can read each other one."""
    rounds, ready = dict(leaves), dict[Var, int]()
    for eqn in eqns:
        swept = max((rounds.get(x, -1) for x in variables(eqn.invars)), default=-1)
        whole = max((ready.get(x, 0) for x in variables(eqn.invars)), default=0)
        if whole <= swept and _is_simple(eqn):
            rounds[eqn.outvars[0]] = swept
        else:
            ready |= dict.fromkeys(eqn.outvars, max(whole, swept + 1))
    return rounds, ready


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
    """The groups that overlapping lists make, in an order that is the same in every process."""
    groups: dict[Var, list[Var]] = {}
    for link in links:
        merged = list(dict.fromkeys(y for x in link for y in groups.get(x, [x])))
        groups.update(dict.fromkeys(merged, merged))
    return list({id(group): group for group in groups.values()}.values())
