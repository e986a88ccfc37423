"""`Trainer`, the public class: what happens on the host round the compiled step."""

import collections
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zeropp_jax import _checks
from zeropp_jax._batch.shard import shard_batch
from zeropp_jax._params.shard import shard_params
from zeropp_jax._pytree.nnx_graph import Graph
from zeropp_jax._pytree.tree import PyTree, is_array, path_name, row_counts
from zeropp_jax._report.audit import Audit, audit
from zeropp_jax._report.build import report
from zeropp_jax._report.report import Report
from zeropp_jax._sharding import multihost
from zeropp_jax._trainer import first_step, flat, position, preemption, quantization_errors
from zeropp_jax._trainer.compiled import CompiledStep, frozen_positions, on_devices, strongly_typed
from zeropp_jax._trainer.evaluation import evaluator, shard_any_batch
from zeropp_jax._trainer.placing import placed, with_numbers_as_arrays
from zeropp_jax._trainer.quantization_errors import QuantizationErrors
from zeropp_jax._trainer.saving import Folder, Saver
from zeropp_jax._trainer.state import Skips, TrainState
from zeropp_jax._trainer.step import Step

# The host looks at a step's count of skips this many steps later, when it has long arrived.
_LAG = 8


class Trainer:
    """Trains with one compiled step, for `Zero.trainer`. All processes make the same calls."""

    def __init__(self, step: Step, options: dict[str, Any], max_skipped_steps: int) -> None:
        self._step, self._plan, self._options = step, step.plan, options
        self._max_skips = _checks.integer("max_skipped_steps", max_skipped_steps, 1)
        self._batch_size: int | None = None  # What a DeepSpeed config asks for.
        self._compiled: dict[Any, CompiledStep] = {}
        self._audited: set[CompiledStep] = set()
        self._skips: collections.deque[jax.Array] = collections.deque()
        self._evaluate, self._saver = evaluator(step, options), Saver(step.plan.mesh_info)

    def init(self, params: PyTree) -> TrainState:
        """Shards `params` if they are not yet, and makes the state for the first step.

        The state has its own copy of each leaf that steps change. Drop yours to free the memory.
        """
        params = flat.flatten(shard_params(self._plan, with_numbers_as_arrays(params)))
        frozen = frozen_positions(self._step, params.build())
        changing = {i: x for i, x in enumerate(params.arrays) if i not in frozen}
        shardings = {i: x.sharding for i, x in changing.items()}
        copy = lambda xs: {i: strongly_typed(jnp.copy(x)) for i, x in xs.items()}  # noqa: E731
        copies = jax.jit(copy, out_shardings=shardings)(changing)
        params = params.structure.build(copies.get(i, x) for i, x in enumerate(params.arrays))
        return self._state(params, self._new_opt_state(params), 0, 0)

    def step(
        self, state: TrainState, batch: PyTree, /, *rest: Any, **kwargs: Any
    ) -> tuple[TrainState, dict[str, Any]]:
        """Takes a step on `loss_fn(params, batch, *rest, **kwargs)`, and returns before it has run.

        Args:
          state: Its arrays are donated, so use only the state that is returned.
          batch: This process's rows, or a batch that is sharded already.

        Returns:
          The next state, and a dict of metrics that stay on the devices until they are read.

        Raises:
          FloatingPointError: If `max_skipped_steps` steps in a row were not finite. The state is
            then still whole.
        """
        compiled, arrays, arguments, objects = self._prepare(state, batch, rest, kwargs)
        if compiled not in self._audited:
            self._check_first_step(compiled, arrays, arguments)
        self._check_skips(state)
        new, metrics, changes = compiled(arrays, arguments)
        flat.apply_changes(objects, changes)
        self._skips.append(metrics.pop("skipped_in_a_row"))
        preemption.count(int(state.step) + 1)
        return new.replace(step=int(state.step) + 1), metrics

    def evaluate(
        self,
        state: TrainState,
        batch: PyTree,
        /,
        *rest: Any,
        fn: Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Returns what the loss, or `fn`, returns for the weights without any quantization.

        An NNX module is in its `eval` mode, and the state is not changed. The batch may have any
        number of rows, and the processes different numbers.
        """
        state = self._checked(state)
        given = shard_any_batch(self._plan, _checked_batch(batch)), rest, kwargs
        objects = Graph(given)
        inputs = flat.flatten(state.params), flat.flatten_arguments(objects)
        flat.key_of(*inputs)
        out, changes = self._evaluate(_hashable(fn or self._step.loss_fn), *inputs).build()
        flat.apply_changes(objects, changes)
        return out

    def save(
        self,
        folder: Folder,
        state: TrainState,
        *,
        data: Any = None,
        settings: Mapping[str, Any] | None = None,
        every: int | None = None,
        keep: int | None = None,
    ) -> None:
        """Saves an Orbax checkpoint as `folder/STEP`, and returns when it is whole.

        Args:
          folder: One that all hosts share, or a URL.
          state: The state to save. A weight copy is left out.
          data: What the batches come from, whose position is saved: a Grain iterator, a NumPy
            `Generator`, or anything with `get_state` and `set_state`.
          settings: JSON that `restore` compares, such as the name of the data set.
          every: For a call after each step. Only every so many steps are then saved, in the
            background. After a SIGTERM the step is saved, and `Preempted` is raised.
          keep: How many of the latest checkpoints stay in the folder. By default none is deleted.
        """
        self._saver.save(folder, self._checked(state), data, settings, every, keep)

    def restore(
        self,
        folder: Folder,
        like: PyTree,
        *,
        data: Any = None,
        settings: Mapping[str, Any] | None = None,
        step: int | None = None,
    ) -> TrainState:
        """Returns the latest state in `folder`, or if it has none, starts from `like`.

        The checkpoint may come from another mesh, recipe or precision.

        Args:
          folder: As for `save`.
          like: The parameters, as for `init`, or a state. They give the tree and its dtypes, and
            may be abstract if there is a checkpoint.
          data: As for `save`. It is moved to the saved position.
          settings: Each must equal the saved one.
          step: The checkpoint to take instead of the latest.
        """
        from zeropp_jax._trainer import checkpoints, restoring

        position.check_data(data)
        found = self._saver.find(folder, step, settings)
        params = with_numbers_as_arrays(like.params if isinstance(like, TrainState) else like)
        if found is None:
            if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(like)):
                raise ValueError(f"{folder} has no checkpoint, and `like` no values to start from.")
            return like if isinstance(like, TrainState) else self.init(like)
        number, path, run = found
        items = [checkpoints.Item(path, name) for name in ("params", "opt_state")]
        params, precise = restoring.restored_params(self._plan, params, *items)
        fresh = self._new_opt_state(params)
        opt_state = restoring.restored_opt_state(self._plan, fresh, items[1], precise)
        if data is not None:
            position.restore(self._plan.mesh_info, data, run)
        state = self._state(params, opt_state, number, run.get("skipped_steps", 0))
        self._saver.note(folder, state)
        preemption.count(state.step)  # Else JAX would agree on a step that has long passed.
        return state

    def report(self, state: TrainState, batch: PyTree, /, *rest: Any, **kwargs: Any) -> Report:
        """Returns `Zero.report` for this trainer's step."""
        state = self._checked(state)
        loss, parts, weights, args = self._step.call_of(state, self._sharded(batch), rest)
        kwargs = kwargs | {"weight_copy": state.weight_copy}
        mask = self._step.mask(state.params)
        return report(self._plan, loss, mask, weights, args, kwargs, parts, None)

    def audit(self, state: TrainState, batch: PyTree, /, *rest: Any, **kwargs: Any) -> Audit:
        """Returns `Zero.audit` for this trainer's step. The next `step` need not compile again."""
        return self._audit(*self._prepare(state, batch, rest, kwargs)[:3])

    def quantization_errors(
        self, state: TrainState, batch: PyTree, /, *rest: Any, **kwargs: Any
    ) -> QuantizationErrors:
        """Measures what the codecs do to each leaf's weight and gradient, on this batch.

        It compiles and runs two forward and backward passes, and leaves the state as it is.
        """
        _, arrays, arguments, _ = self._prepare(state, batch, rest, kwargs)
        return quantization_errors.measure(self._step, self._options, arrays, arguments)

    def _new_opt_state(self, params: PyTree) -> PyTree:
        optimized = self._step.optimized(params)
        try:
            return jax.tree.map(strongly_typed, self._step.optimizer(optimized).init(optimized))
        except ValueError as error:
            error.add_note(
                "A trainer gives tx the whole tree of parameters, with None for what is not "
                "trained. Of an NNX module it gives the state of the trained Variables."
            )
            raise

    def _state(self, params: PyTree, opt_state: PyTree, step: int, skipped: int) -> TrainState:
        everywhere = self._plan.mesh_info.sharding(jax.P())
        skips = Skips(*(multihost.from_whole(np.int32(x), everywhere) for x in (skipped, 0)))
        return TrainState(params, opt_state, step, self._step.weight_copy(params), skips)

    def _checked(self, state: Any) -> TrainState:
        if not isinstance(state, TrainState):
            raise ValueError(f"state is a {type(state).__name__}: pass what Trainer.init returned.")
        if isinstance(state._skips.total, jax.Array) and state._skips.total.is_deleted():
            raise ValueError("This state has been donated to a step: use the one that it returned.")
        return placed(self._plan, state)

    def _sharded(self, batch: PyTree) -> PyTree:
        return shard_batch(self._plan.mesh_info, _checked_batch(batch), self._plan.batch_dim)

    def _prepare(
        self, state: TrainState, batch: PyTree, rest: Any, kwargs: Any
    ) -> tuple[CompiledStep, flat.Flat, flat.Flat, Graph]:
        state = self._checked(state)
        given = self._sharded(batch), rest, kwargs
        objects = Graph(given)
        arrays, arguments = on_devices(state), flat.flatten_arguments(objects)
        if (compiled := self._compiled.get(key := flat.key_of(arrays, arguments))) is None:
            compiled = self._compiled[key] = CompiledStep(self._step, state, self._options)
        return compiled, arrays, arguments, objects

    def _audit(self, compiled: CompiledStep, arrays: flat.Flat, arguments: flat.Flat) -> Audit:
        inputs = compiled.inputs(arrays, arguments)
        return audit(self._plan.mesh_info, self._options, compiled.jitted, inputs, {})

    def _check_first_step(
        self, compiled: CompiledStep, arrays: flat.Flat, arguments: flat.Flat
    ) -> None:
        rows = next(iter(row_counts(arguments.build()[0], self._plan.batch_dim)), None)
        first_step.check_batch_size(rows, self._batch_size)
        if self._plan.mesh_info.nodes > 1:
            first_step.check_traffic(self._plan, self._audit(compiled, arrays, arguments), rows)
        self._audited.add(compiled)

    def _check_skips(self, state: TrainState) -> None:
        """Raises after a long run of skipped steps. All processes do so at the same step."""
        with jax.transfer_guard_device_to_host("allow"):
            if len(self._skips) < _LAG or int(self._skips.popleft()) < self._max_skips:
                return
            self._skips.clear()
            count = int(state._skips.in_a_row)  # This may be another run's state by now.
        if count >= self._max_skips:
            raise FloatingPointError(
                f"By step {state.step}, the loss or the gradients have not been finite for {count} "
                "steps in a row, so nothing is being learned. Look for NaNs in the data, lower "
                "the learning rate, or use bfloat16 in place of float16."
            )


def _hashable(f: Any) -> Any:
    """Returns `f`, or for a callable object that `jit` could not look up, its bound method."""
    try:
        hash(f)
    except TypeError:
        return f.__call__
    return f


def _checked_batch(batch: PyTree) -> PyTree:
    """Refuses what would be static, and so would compile each step anew."""
    for path, x in jax.tree.leaves_with_path(batch):
        is_text = isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "OSU"
        if is_text or not (is_array(x) or isinstance(x, numbers.Number)):
            raise ValueError(
                f"The batch's leaf {path_name(path)!r} is {type(x).__name__}, and holds no "
                "numbers: convert it to a NumPy array, or leave it out."
            )
    return batch
