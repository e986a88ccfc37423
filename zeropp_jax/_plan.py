"""A `Zero`'s options, checked and resolved, for the layers below it."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from pallas_kernels import Implementation, check_implementation
from zeropp_jax import _checks
from zeropp_jax._comm import codec
from zeropp_jax._comm.codec import Codec, CodecLike, GradientCodecsLike
from zeropp_jax._pytree.trainable import CAST, Role, is_overwritten
from zeropp_jax._pytree.tree import PyTree, entries, named_arrays
from zeropp_jax._sharding.layout import Layout
from zeropp_jax._sharding.mesh_info import MeshInfo
from zeropp_jax._sharding.placement import check_rules, place, unsplit, warn_if_unsharded
from zeropp_jax._sharding.rules import Rule, ruled
from zeropp_jax._sharding.user_specs import Table, UserSpecs

Name = tuple[str, tuple[int, ...]]  # A leaf's path and shape.


@dataclasses.dataclass
class Memory:
    """All that a plan learns after it is made: facts that `jit` and Optax would hide from it.

    Attributes:
      used: The user's own splits of the parameters that it has made or run with.
      described: The same for those that only `Zero.abstract` has seen.
      frozen: The leaves that a loss has frozen.
      presumed_trained: Those that a compiled optimizer update takes to be trained.
    """

    used: Table = dataclasses.field(default_factory=dict)
    described: Table = dataclasses.field(default_factory=dict)
    frozen: set[Name] = dataclasses.field(default_factory=set)
    presumed_trained: set[Name] = dataclasses.field(default_factory=set, compare=False)

    def copy(self) -> "Memory":
        """Returns the same facts. What either learns from now on, the other does not."""
        used, described = ({k: dict(v) for k, v in x.items()} for x in (self.used, self.described))
        return Memory(used, described, set(self.frozen))


class Plan:
    """What the package works from. The arguments are `Zero`'s, which documents them.

    Attributes:
      weight_codec: qwZ's codec, if it is on.
      gradient_codecs: qgZ's, inside a node and across nodes.
      difference_codec: That of weight differences, if the plan asks for them.
      always_skips: Whether optimizers skip non-finite gradients in any dtype, as DeepSpeed's do.
      is_noop: Whether nothing is communicated or quantized, so that a function can run as it is.
      splits_copies: Whether a node's devices share one weight copy, instead of each having all.
      warned: The fallbacks that the user has been told of.
    """

    def __init__(
        self,
        mesh_info: MeshInfo,
        *,
        stage: int = 3,
        quantized_weights: CodecLike = False,
        secondary_partition: bool = False,
        quantized_gradients: GradientCodecsLike = False,
        weight_differences: CodecLike = None,
        accumulate_in_node: bool = True,
        overlap: bool | None = None,
        compute_dtype: DTypeLike | None = None,
        reduce_dtype: DTypeLike | None = None,
        min_shard_size: int = 2**14,
        rules: Sequence[Rule] = (),
        strict: bool = False,
        force_codecs: bool = False,
        implementation: Implementation | None = None,
        batch_dim: int = 0,
        always_skips: bool = False,
        memory: Memory | None = None,
    ) -> None:
        if not _checks.is_integer(stage) or stage not in range(4):
            raise _checks.invalid("stage", stage, "0, 1, 2 or 3")
        if not (isinstance(rules, tuple) and all(isinstance(rule, Rule) for rule in rules)):
            remedy = "a list of Rule, such as [Rule('router', quantize=False)]"
            raise _checks.invalid("rules", rules, remedy)
        check_implementation(implementation)
        self.mesh_info, self.stage, self.rules = mesh_info, int(stage), rules
        self.implementation, self.always_skips = implementation, always_skips
        weights = codec.weight_codec("quantized_weights", quantized_weights)
        in_node, cross_node = codec.gradient_codecs("quantized_gradients", quantized_gradients)
        self.weight_codec = self.implemented(weights)
        self.gradient_codecs = self.implemented(in_node), self.implemented(cross_node)
        self.difference_codec = codec.optional_difference_codec(
            "weight_differences", weight_differences
        )
        self.secondary_partition = _checks.flag("secondary_partition", secondary_partition)
        self.accumulate_in_node = _checks.flag("accumulate_in_node", accumulate_in_node)
        overlap = _checks.optional_flag("overlap", overlap)
        self.overlap = mesh_info.platform != "cpu" if overlap is None else overlap
        self.compute_dtype = _checks.optional_float_dtype("compute_dtype", compute_dtype)
        self.reduce_dtype = _checks.optional_float_dtype("reduce_dtype", reduce_dtype)
        self.min_shard_size = _checks.integer("min_shard_size", min_shard_size)
        self.batch_dim = _checks.integer("batch_dim", batch_dim)
        self.strict = _checks.flag("strict", strict)
        self.force_codecs = _checks.flag("force_codecs", force_codecs)
        self.is_noop = mesh_info.size == 1 and not force_codecs
        self.splits_copies = stage == 3 and mesh_info.data_axis is None
        self.memory, self.warned = memory or Memory(), set[str]()
        tables = self.memory.used, self.memory.described
        self.user_specs = UserSpecs(mesh_info, rules, self.min_shard_size, tables)
        self._check_combination(
            quantized_weights=weights and quantized_weights,
            quantized_gradients=(in_node or cross_node) and quantized_gradients,
            weight_differences=self.difference_codec and weight_differences,
            rules=tuple(x for x in rules if x.dim is not None or (x.dtype, x.spec) == (None, None)),
        )

    def _check_combination(self, **need_sharding: Any) -> None:
        """Refuses options that could do nothing on any mesh."""
        if self.secondary_partition and self.stage < 3:
            raise ValueError(
                f"secondary_partition=True needs stage=3: at stage={self.stage} every device holds "
                "the whole weights already. Use stage=3 or secondary_partition=False."
            )
        for name, value in need_sharding.items():
            if value and self.stage == 0:
                raise ValueError(
                    f"{name}={value!r} needs stage 1, 2 or 3: stage=0 is plain data "
                    f"parallelism, which shards and quantizes nothing. Raise stage or drop {name}."
                )
        need_codec = [str(rule) for rule in self.rules if rule.quantize]
        if (self.force_codecs or need_codec) and not (
            self.weight_codec or any(self.gradient_codecs)
        ):
            raise ValueError(
                f"{'force_codecs=True' if self.force_codecs else need_codec[0]} needs a codec: set "
                "quantized_weights or quantized_gradients, or drop it."
            )

    def implemented(self, codec: Codec | None) -> Codec | None:
        """Returns `codec` on this plan's kernels, unless it names its own."""
        if codec is None or codec.implementation:
            return codec
        return dataclasses.replace(codec, implementation=self.implementation)

    def quantizes(self, path: str, *, small: bool) -> bool:
        """Whether the plan's codecs apply to the leaf at `path`."""
        ruling = ruled(self.rules, path, "quantize")
        return not (small or self._stays_float32(path)) if ruling is None else ruling

    def _stays_float32(self, path: str) -> bool:
        ruling = ruled(self.rules, path, "dtype")
        return ruling is not None and jnp.dtype(ruling) == jnp.float32

    def reduce_dtype_at(self, path: str) -> DTypeLike | None:
        """The dtype in which a leaf's uncompressed gradient is sent, if not its compute dtype."""
        return jnp.float32 if self._stays_float32(path) else self.reduce_dtype

    def compute_dtype_at(self, path: str) -> DTypeLike | None:
        """What a floating-point parameter is cast to, if anything."""
        ruling = ruled(self.rules, path, "dtype")
        return self.compute_dtype if ruling is None and not is_overwritten(path) else ruling

    def compute_dtype_of(self, leaf: Any, role: Role, path: str) -> jnp.dtype:
        """The dtype in which the loss sees a leaf."""
        dtype: Any = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        wanted = self.compute_dtype_at(path)
        casts = role in CAST and jnp.issubdtype(dtype, jnp.floating)
        return jnp.dtype(wanted) if casts and wanted is not None else dtype

    def uses_float16(self, params: PyTree) -> bool:
        """Whether any of these trained leaves, or its gradient, is rounded to float16."""
        dtypes: list[Any] = [self.compute_dtype, self.reduce_dtype]
        dtypes += [self.compute_dtype_of(x, Role.TRAINED, p) for p, x in named_arrays(params)]
        return any(jnp.dtype(x) == jnp.float16 for x in dtypes)

    def whole(self, path: str, leaf: Any) -> Layout:
        """The layout of a leaf once it is all-gathered: split along the user's own axes alone."""
        return unsplit(self.mesh_info, leaf.shape, self.user_specs.of(path, leaf.shape))

    def layout(self, path: str, leaf: Any) -> Layout:
        """The layout of a master, or of its gradient or optimizer state."""
        if (
            self.stage == 0
            or is_overwritten(path)
            or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        ):
            return self.whole(path, leaf)
        return place(self.whole(path, leaf), self.rules, path)

    def specs(self, tree: PyTree) -> list[PartitionSpec]:
        """The spec of each array in a tree of parameters, gradients or optimizer state."""
        return [self.layout(path, leaf).spec for path, leaf in named_arrays(tree)]

    def accept(self, params: PyTree, *, new: bool = False, in_use: bool = False) -> None:
        """Checks the rules against some parameters, and learns the user's own splits of them.

        `new` and `in_use` are as for `UserSpecs.learn`.
        """
        self.user_specs.learn(params, new=new, in_use=in_use)
        wholes = {x.path: self.whole(x.path, x.array) for x in entries(params) if not x.is_scale}
        check_rules(self.rules, wholes)
        if new and self.stage > 0:
            layouts = {
                path: self.layout(path, x)
                for path, x in named_arrays(params)
                if x.size >= self.min_shard_size and not is_overwritten(path)
            }
            warn_if_unsharded(self.mesh_info, layouts)

    def without_codecs(self) -> Self:
        """Returns a copy that quantizes nothing. What either learns, the other does too."""
        plan = copy.copy(self)
        plan.weight_codec, plan.gradient_codecs, plan.difference_codec = None, (None, None), None
        return plan

    def for_query(self, tree: PyTree) -> Self:
        """Returns a copy that knows how `tree` is split. What it learns, this plan does not."""
        plan = copy.copy(self)
        plan.user_specs = self.user_specs.overlaid()
        plan.user_specs.learn(tree)
        return plan
