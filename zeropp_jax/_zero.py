"""`Zero`, the public class. Each method hands its plan to the layer that does the work."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import optax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from pallas_kernels import Implementation
from zeropp_jax import _checks, _compat
from zeropp_jax._batch import peers
from zeropp_jax._batch.shard import shard_batch
from zeropp_jax._comm.codec import CodecLike, GradientCodecsLike
from zeropp_jax._optim.sharded import shard_optimizer
from zeropp_jax._params.init import init
from zeropp_jax._params.load import load
from zeropp_jax._params.quantize_frozen import quantize_frozen
from zeropp_jax._params.refresh import choose_codec, refresh
from zeropp_jax._params.save import save
from zeropp_jax._params.shard import abstract, shard_params
from zeropp_jax._params.weight_copy import WeightCopy, init_weight_copy
from zeropp_jax._plan import Memory, Plan
from zeropp_jax._pytree.tree import PyTree
from zeropp_jax._recipes import RECIPES
from zeropp_jax._report.audit import Audit, audit
from zeropp_jax._report.build import report
from zeropp_jax._report.report import Report
from zeropp_jax._sharding.axes import mesh_info_of
from zeropp_jax._sharding.rules import Rule
from zeropp_jax._step.microbatches import MicrobatchOptions
from zeropp_jax._step.wrap import value_and_grad, wrap
from zeropp_jax._trainer.step import make_step
from zeropp_jax._trainer.trainer import Trainer

AXES = "node_axis", "local_axis", "replica_axis", "data_axis", "local_size"


@dataclasses.dataclass(frozen=True)
class Zero:
    """A plan for sharded training: frozen, hashable, and checked when it is made.

    Its arguments are its attributes. All but `mesh` are keywords. Equal plans give the same
    results. A plan learns only what `jit` would hide from it: which leaves a loss has frozen, and
    splits along your own mesh axes that no `Rule` states. `==` compares those too.

    A codec is named alike everywhere: by a `Codec`, by its bits, or by `True` for the usual one.

    Attributes:
      mesh: The devices, usually from `make_mesh`.
      stage: 0 is plain data parallelism. From 1 on, masters and optimizer state are sharded. From 2
        on, a gradient is reduce-scattered as soon as it is computed. At 3, weights are all-gathered
        only for the operation that uses them.
      quantized_weights: qwZ. The codec of weight all-gathers. `True` is `Codec(8, 256)`.
      secondary_partition: hpZ, for stage 3. Each node keeps the weights that it has received, split
        over its devices, so that none crosses nodes in the backward pass.
      quantized_gradients: qgZ. The codec of gradient reduce-scatters, a pair (in-node, cross-node)
        in which `None` leaves a hop uncompressed, or a name. `True` is `"hadamard"`: int8 and int4
        in blocks of 128, after a Hadamard transform. `"paper"` is int4 in blocks of 2048.
      weight_differences: The codec that `refresh_weight_copy` and `report` use by default. With it
        a trainer keeps a weight copy. A step of your own that reads none is not affected.
      accumulate_in_node: Whether, with hpZ, a node sums the gradients of all micro-batches before
        they cross nodes. That takes 4P/L bytes a device, for P parameters and L devices a node.
      overlap: Whether to prefetch a layer's weights, and reduce its gradients, while its neighbour
        is computed. That holds one more layer in each node. `None` is `True`, except on the CPU.
      compute_dtype: What floating-point parameters are cast to for the loss. `None` keeps theirs.
      reduce_dtype: What uncompressed gradients are sent in, by default the compute dtype. They are
        always summed in float32.
      min_shard_size: A leaf with fewer elements (in a layer, if it is stacked) is still sharded,
        but all-gathered only once a step, and not quantized.
      rules: `Rule`s that set the sharding, the quantization or the dtype of some leaves.
      strict: Whether a costly fallback raises `FallbackError` instead of warning.
      force_codecs: Whether to quantize on hops that have no peers too, to try out on one device or
        one node what the codecs cost in time and accuracy.
      implementation: The kernels for every codec that names none, weight differences included:
        `"mosaic_gpu"`, `"mosaic_tpu"` or `"xla"`. `None` picks by the devices, but never the TPU
        kernels, which have yet to run on a TPU.
      node_axis: The mesh axis that runs across nodes, or `None` if there is none.
      local_axis: The same inside a node. Axes that the plan does not name are the user's, such as
        a tensor-parallel one: each leaf keeps its split along them.
      replica_axis: An axis across nodes along which state is copied instead of sharded (HSDP,
        MiCS). It may be `node_axis` itself.
      data_axis: One axis that spans the nodes and their devices, such as `"fsdp"`, in place of
        `node_axis` and `local_axis`.
      local_size: How many neighbours along `data_axis` form a node. By default, as in `make_mesh`.
      batch_dim: The dimension of a batch that has its rows: 1 for time-major input. An array with
        too few dimensions has them in its last.

    Example:
      >>> import jax, jax.numpy as jnp, zeropp_jax as zpp
      >>> zero = zpp.Zero(zpp.make_mesh(), stage=3)
      >>> params = zero.shard_params({"w": jnp.ones((256, 128))})
      >>> batch = zero.shard_batch(jnp.ones((jax.device_count(), 256)))
      >>> f = zero.value_and_grad(lambda params, x: (x @ params["w"]).mean())
      >>> loss, grads = jax.jit(f)(params, batch)
      >>> float(loss), grads["w"].shape
      (256.0, (256, 128))
    """

    mesh: Mesh
    _: dataclasses.KW_ONLY
    stage: int = 3
    quantized_weights: CodecLike = False
    secondary_partition: bool = False
    quantized_gradients: GradientCodecsLike = False
    weight_differences: CodecLike = None
    accumulate_in_node: bool = True
    overlap: bool | None = None
    compute_dtype: DTypeLike | None = None
    reduce_dtype: DTypeLike | None = None
    min_shard_size: int = 2**14
    rules: Sequence[Rule] = ()
    strict: bool = False
    force_codecs: bool = False
    implementation: Implementation | None = None
    node_axis: str | None = "node"
    local_axis: str | None = "local"
    replica_axis: str | None = None
    data_axis: str | None = None
    local_size: int | None = None
    batch_dim: int = 0
    # Fields, so that `dataclasses.replace` hands them on. A DeepSpeed config sets the first.
    _always_skips: bool = dataclasses.field(default=False, repr=False)
    _memory: Memory = dataclasses.field(default_factory=Memory, repr=False, hash=False)

    def __post_init__(self) -> None:
        for name in ("rules", "quantized_gradients"):
            if isinstance(getattr(self, name), list):  # A plan is hashable.
                object.__setattr__(self, name, tuple(getattr(self, name)))
        object.__setattr__(self, "_memory", self._memory.copy())
        peers.connect(self._plan.mesh_info)

    @functools.cached_property
    def _plan(self) -> Plan:
        options = {x.name.lstrip("_"): getattr(self, x.name) for x in dataclasses.fields(Zero)}
        mesh_info = mesh_info_of(*map(options.pop, ("mesh", *AXES)))
        return Plan(mesh_info, **options)

    @classmethod
    def plus_plus(cls, mesh: Mesh, **overrides: Any) -> "Zero":
        """ZeRO++: stage 3 with qwZ, hpZ and qgZ, on any mesh. `report` shows what is inactive."""
        return cls.from_recipe(mesh, "default", **overrides)

    @classmethod
    def from_recipe(cls, mesh: Mesh, name: str, **overrides: Any) -> "Zero":
        """The plan of one of `RECIPES`, with any of its options changed."""
        if not isinstance(name, str) or name not in RECIPES:
            raise _checks.invalid("name", name, f"one of {list(RECIPES)}")
        return cls(mesh, **{**RECIPES[name], **overrides})

    def init(self, init_fn: Callable[..., PyTree], /, *args: Any, **kwargs: Any) -> PyTree:
        """Runs `init_fn(*args, **kwargs)` so that each device makes only its shards of the result.

        The result may be any pytree, or an NNX module.
        """
        return init(self._plan, init_fn, args, kwargs)

    def shard_params(self, params: PyTree) -> PyTree:
        """Shards parameters that exist already. Their tree, shapes and values stay the same.

        An NNX module comes back as a new one.
        """
        return shard_params(self._plan, params)

    def load_safetensors(
        self,
        path: str | os.PathLike[str],
        like: PyTree,
        *,
        source: Callable[[str], Any] | None = None,
        ignore: Sequence[str] = (),
    ) -> PyTree:
        """Loads pretrained weights straight into shards. The host holds one tensor at a time.

        Args:
          path: A safetensors file, the JSON index of several, or a folder with either.
          like: A tree or an NNX module with the shapes and dtypes to load. It may be abstract.
          source: Says where the leaf with a given path comes from: a tensor's name; a pair of a
            name and a function to apply to that NumPy array, such as `np.transpose`; the same with
            a tuple of names; a list of those, or of such lists, to stack; or `None`, to keep the
            leaf of `like`. By default, the tensor that is named as the path is, with slashes or
            with dots. A PRNG key or count that the file lacks is then kept.
          ignore: Shell-style patterns for tensors that no leaf needs. Any other is an error.
        """
        return load(self._plan, path, like, source, ignore)

    def save_safetensors(
        self,
        folder: str | os.PathLike[str],
        params: PyTree,
        *,
        base: str | os.PathLike[str],
        source: Callable[[str], Any] | None = None,
        ignore: Sequence[str] = (),
        max_file_bytes: int = 5 * 10**9,
    ) -> None:
        """Undoes `load_safetensors(base, ...)`: writes `params` as a new folder in `base`'s form.

        All processes call it, and the first writes, one tensor at a time. The folder appears whole
        or not at all.

        Args:
          folder: One that does not exist yet, or is empty.
          params: A tree or an NNX module.
          base: What the weights were loaded from. It gives the tensors' names, shapes and dtypes,
            the values that no leaf takes, and if it is a folder, the other files.
          source: As for loading. Its functions may only rearrange: any other is refused.
          ignore: Shell-style patterns for the paths of leaves to leave out. Any other leaf that has
            no source is an error.
          max_file_bytes: The size from which a file is split into several, with an index.
        """
        save(self._plan, folder, params, base, source, ignore, max_file_bytes)

    def quantize_frozen(self, params: PyTree, trainable: Any) -> PyTree:
        """Replaces each large matrix that `trainable` does not select by an `Int8Weight`.

        Wrapped functions see those as ordinary arrays. They are all-gathered as they are stored.
        """
        return quantize_frozen(self._plan, params, trainable)

    def init_weight_copy(
        self, params: PyTree, *, trainable: Any = None, include_trained: bool = False
    ) -> WeightCopy:
        """Makes a persistent compute copy in each node, for `f(..., weight_copy=copy)`.

        Frozen leaves in it never cross nodes again, and trained ones only in `refresh_weight_copy`.
        If a master changes in any other way, `f` notices, and fetches it exactly.

        Args:
          params: The masters.
          trainable: A mask, as for `wrap`. With one, only the frozen leaves are copied, else all.
          include_trained: Whether a function that has frozen leaves reads its trained ones from the
            copy too. One that has none always does.
        """
        return init_weight_copy(self._plan, params, trainable, include_trained)

    def refresh_weight_copy(
        self,
        copy: WeightCopy,
        params: PyTree,
        bits: CodecLike = None,
        *,
        codec: CodecLike = None,
    ) -> WeightCopy:
        """Moves `copy` towards `params` by their quantized difference. Call it after each update.

        Args:
          copy: From `init_weight_copy`, or from the last refresh.
          params: The new masters.
          bits: 8, 4, 3, 2 or 1. By default the plan's `weight_differences`, or else 4.
          codec: Another name for `bits`. Either takes a `Codec`, for any other format.

        Example:
          >>> import jax.numpy as jnp, zeropp_jax as zpp
          >>> zero = zpp.Zero.plus_plus(zpp.make_mesh())
          >>> params = zero.shard_params({"w": jnp.ones((256, 128))})
          >>> copy = zero.init_weight_copy(params)
          >>> copy = zero.refresh_weight_copy(copy, {"w": params["w"] + 0.125}, bits=2)
          >>> float(copy.values["w"][0, 0]), bool(copy.stale)
          (1.125, False)
        """
        return refresh(self._plan, copy, params, choose_codec(self._plan, bits, codec))

    def shard_batch(self, batch: PyTree) -> PyTree:
        """Joins the rows of all processes into one global batch, split over all devices.

        Rows that this process's devices cannot share equally are copied to each of them, and so
        are scalars. All processes pass the same tree, shapes, dtypes and scalars. A thread compares
        those, and ends the job if they differ.
        """
        return shard_batch(self._plan.mesh_info, batch, self._plan.batch_dim)

    def shard_optimizer(
        self,
        tx: optax.GradientTransformation,
        *,
        replicate_updates: bool = False,
        trainable: Any = None,
        offload: bool = False,
    ) -> optax.GradientTransformationExtraArgs:
        """Shards the state of `tx`, from its `init` on. Its state tree and results stay the same.

        Trained leaves of 16 bits get float32 masters in that state, and then nothing may change the
        updates before they are applied. A leaf that the loss has frozen is not moved, even without
        `trainable`. In float16, a step whose gradients are not finite is skipped.

        Args:
          tx: Any Optax transformation: a whole chain, or one link of one.
          replicate_updates: Whether every device gets the whole update. That alone is ZeRO-1 for a
            loop that keeps replicated parameters.
          trainable: A mask, as for `wrap`. Frozen leaves, like integer ones, get no state and
            updates of zero.
          offload: Whether the state, but for its scalars, lives in pinned host memory. The update
            still runs on the device, which fetches a piece of the state at a time.
        """
        return shard_optimizer(self._plan, tx, replicate_updates, trainable, offload)

    def trainer(
        self,
        loss_fn: Callable[..., Any],
        tx: optax.GradientTransformation,
        *,
        has_aux: bool = False,
        trainable: Any = None,
        microbatches: int = 1,
        microbatch_weight: Callable[[Any], Any] | None = None,
        microbatch_carry: Callable[..., tuple[Any, ...]] | None = None,
        offload: bool = False,
        mutable: str | Sequence[str] | None = None,
        copy_frozen: bool = False,
        max_skipped_steps: int = 32,
    ) -> Trainer:
        """Makes a `Trainer`, whose one compiled step computes the gradients and applies them.

        Args:
          loss_fn: As for `value_and_grad`, whose options this takes too.
          tx: Plain Optax. In float16 it gets a `dynamic_loss_scale`, unless it has one.
          offload: As for `shard_optimizer`.
          mutable: The Linen collections among the parameters that are not trained, and whose new
            values the loss returns in `aux`. By default `"batch_stats"` and `"cache"`.
          copy_frozen: Whether each node keeps the frozen weights, so that they cross nodes only
            once. With `weight_differences` it keeps all weights anyway.
          max_skipped_steps: After how many non-finite steps in a row `step` raises. Those that
            lower the loss scale do not count.

        Example:
          >>> import jax, jax.numpy as jnp, optax, zeropp_jax as zpp
          >>> zero = zpp.Zero(zpp.make_mesh())
          >>> trainer = zero.trainer(lambda w, x: (x @ w).mean(), optax.sgd(1.0))
          >>> state, batch = trainer.init(jnp.ones((256, 128))), jnp.ones((jax.device_count(), 256))
          >>> state, metrics = trainer.step(state, batch)
          >>> float(metrics["loss"]), float(trainer.evaluate(state, batch))
          (256.0, 254.0)
        """
        parts = _microbatches(has_aux, microbatches, microbatch_weight, microbatch_carry)
        step = make_step(
            self._plan, loss_fn, tx, has_aux, trainable, parts, offload, mutable, copy_frozen
        )
        return Trainer(step, self.compiler_options, max_skipped_steps)

    def wrap(self, loss_fn: Callable[..., Any], trainable: Any = None) -> Callable[..., Any]:
        """Makes a function of `(params, batch, *rest)` all-gather its weights as this plan says.

        It keeps its single-device meaning, and may return any pytree. Use it for evaluation, or
        under `jax.grad` or `nnx.value_and_grad`. What it changes in NNX objects is kept.

        Args:
          loss_fn: Single-device code.
          trainable: The leaves that have gradients, by default all parameters: a tree of booleans
            or a function that makes one, as in `optax.masked`, or an NNX filter.
        """
        return wrap(self._plan, loss_fn, trainable)

    def value_and_grad(
        self,
        loss_fn: Callable[..., Any],
        *,
        has_aux: bool = False,
        trainable: Any = None,
        microbatches: int = 1,
        microbatch_weight: Callable[[Any], Any] | None = None,
        microbatch_carry: Callable[..., tuple[Any, ...]] | None = None,
    ) -> Callable[..., tuple[Any, PyTree]]:
        """Differentiates `wrap(loss_fn)`, and reduce-scatters the gradients to the masters' shards.

        A frozen leaf's gradient is zero, an integer or non-array leaf's `None`, and a trained
        float16 leaf's float32. An NNX module's are a state, as from `nnx.grad`.

        For float16, call it with `loss_scale=loss_scale(opt_state)`. The backward pass is
        multiplied by that, and the loss and the gradients come back unscaled.

        Args:
          loss_fn: Single-device code, of `(params, batch, *rest)`.
          has_aux: Whether it returns `(loss, aux)`.
          trainable: As for `wrap`.
          microbatches: Into how many parts each device's rows are split, to run one after another.
            Loss and gradients are the whole batch's, summed in float32, and `aux` is stacked. What
            mixes rows, as BatchNorm does, sees one part. Each part gets its own random numbers,
            and the NNX state that the one before has left.
          microbatch_weight: What a micro-batch counts for. With it, the result is a weighted mean
            of the parts' own losses, which suits a loss that is no sum over rows.
          microbatch_carry: `(aux, *rest)` to the next micro-batch's `rest`, for state that is
            passed by hand, such as Linen's `batch_stats`.
        """
        parts = _microbatches(has_aux, microbatches, microbatch_weight, microbatch_carry)
        return value_and_grad(self._plan, loss_fn, has_aux, trainable, parts)

    def report(
        self,
        loss_fn: Callable[..., Any],
        params: PyTree,
        /,
        *args: Any,
        has_aux: bool = False,
        trainable: Any = None,
        microbatches: int = 1,
        microbatch_weight: Callable[[Any], Any] | None = None,
        microbatch_carry: Callable[..., tuple[Any, ...]] | None = None,
        refresh: CodecLike = None,
        **kwargs: Any,
    ) -> Report:
        """Works out what a step on `loss_fn(params, batch, *rest)` holds and sends.

        Nothing is compiled or run, so arrays may be abstract. If `loss_fn` returns several values,
        the first is the loss.

        Args:
          loss_fn: As for `value_and_grad`, whose options this takes too.
          refresh: The bits or the codec of `refresh_weight_copy`, with its default. It is counted
            if trained leaves are read from `weight_copy`.
        """
        weight = microbatch_weight or (lambda _: 1)  # How parts add up changes no traffic.
        parts = _microbatches(has_aux, microbatches, weight, microbatch_carry)
        return report(self._plan, loss_fn, trainable, params, args, kwargs, parts, refresh)

    def audit(self, f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Audit:
        """Compiles `f(*args, **kwargs)`, and lists its collectives, XLA's own included.

        Nothing is run, so arrays may be abstract if they have their shardings. A jitted function is
        compiled as it is, and any other with `compiler_options`.
        """
        return audit(self._plan.mesh_info, self.compiler_options, f, args, kwargs)

    def abstract(self, tree: PyTree) -> PyTree:
        """Describes parameters or optimizer state as `ShapeDtypeStruct`s, sharded by this plan.

        Use it as the target of an Orbax restore. Offloaded state stays in host memory.
        """
        return abstract(self._plan, tree)

    @property
    def compiler_options(self) -> dict[str, Any]:
        """XLA options for the outermost `jax.jit` of a step. Results do not depend on them."""
        mesh_info = self._plan.mesh_info
        if self._plan.is_noop:
            return {}
        if mesh_info.platform == "cpu":
            return _compat.cpu_options()
        if mesh_info.platform != "gpu" or mesh_info.size == 1 or not self._plan.overlap:
            return {}
        gathers_once = self.stage < 3 or self.secondary_partition
        return _compat.overlap_options(start_early=mesh_info.nodes > 1 and gathers_once)


def _microbatches(has_aux: bool, count: int, weight: Any, carry: Any) -> MicrobatchOptions:
    if not _checks.flag("has_aux", has_aux) and carry:
        raise ValueError("microbatch_carry hands on auxiliary outputs, so it needs has_aux=True.")
    return MicrobatchOptions(count, weight, carry)
