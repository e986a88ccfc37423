"""The settings of a plan, checked, and what follows from them directly."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jax.typing import DTypeLike

from pallas_kernels import Implementation, check_implementation
from zeropp_jax._comm.codec import WEIGHT_RECIPE, Codec, CodecPair, gradient_codecs
from zeropp_jax._optim.gradient_notes import FrozenLeaves
from zeropp_jax._pytree.trainable import CAST, Role
from zeropp_jax._pytree.tree import PyTree, entries, named_arrays
from zeropp_jax._sharding.layout import Layout
from zeropp_jax._sharding.mesh_info import Grid, check_axes
from zeropp_jax._sharding.placement import Rule, check_rules, is_float, place, ruled, unsplit
from zeropp_jax._sharding.user_specs import UserSplits


@dataclasses.dataclass(frozen=True)
class Plan:
    """The fields of `Zero`, which documents them."""

    mesh: Mesh
    _: dataclasses.KW_ONLY
    stage: int = 3
    quantized_weights: bool | Codec = False
    secondary_partition: bool = False
    quantized_gradients: bool | str | CodecPair = False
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
    batch_dim: int = 0
    # Whether its optimizers skip non-finite gradients in any precision, as a DeepSpeed config's do.
    _always_skips: bool = dataclasses.field(default=False, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("rules", "quantized_gradients"):
            if isinstance(getattr(self, name), list):  # A plan is hashable.
                object.__setattr__(self, name, tuple(getattr(self, name)))
        self._check_mesh()
        _check_values(self)
        _check_combination(self)

    def _check_mesh(self) -> None:
        check_axes(self.mesh, self.node_axis, self.local_axis, self.replica_axis)

    @functools.cached_property
    def _grid(self) -> Grid:
        node = None if self.node_axis == self.replica_axis else self.node_axis
        return Grid(self.mesh, node, self.local_axis, self.replica_axis)

    @functools.cached_property
    def _splits(self) -> UserSplits:
        return UserSplits(self._grid)

    @functools.cached_property
    def _frozen(self) -> FrozenLeaves:
        return FrozenLeaves()

    @functools.cached_property
    def _warned(self) -> set[Any]:
        """The fallbacks that this plan has warned of."""
        return set()

    @property
    def _overlaps(self) -> bool:
        return self._grid.platform != "cpu" if self.overlap is None else self.overlap

    @property
    def _weight_codec(self) -> Codec | None:
        given = self.quantized_weights
        return self._implemented(WEIGHT_RECIPE if given is True else given or None)

    @property
    def _gradient_codecs(self) -> CodecPair:
        in_node, cross_node = gradient_codecs("quantized_gradients", self.quantized_gradients)
        return self._implemented(in_node), self._implemented(cross_node)

    def _implemented(self, codec: Codec | None) -> Codec | None:
        """`codec`, on this plan's kernels unless it names its own."""
        if codec is None or codec.implementation:
            return codec
        return dataclasses.replace(codec, implementation=self.implementation)

    def _quantizes(self, path: str, *, small: bool) -> bool:
        ruling = ruled(self.rules, path, "quantize")
        return not (small or self._stays_float32(path)) if ruling is None else ruling

    def _stays_float32(self, path: str) -> bool:
        ruling = ruled(self.rules, path, "dtype")
        return ruling is not None and jnp.dtype(ruling) == jnp.float32

    def _reduce_dtype_at(self, path: str) -> DTypeLike | None:
        return jnp.float32 if self._stays_float32(path) else self.reduce_dtype

    def _compute_dtype_at(self, path: str) -> DTypeLike | None:
        """What a floating-point parameter is cast to, if anything."""
        ruling = ruled(self.rules, path, "dtype")
        return self.compute_dtype if ruling is None else ruling

    def _compute_dtype_of(self, leaf: Any, role: Role, path: str) -> jnp.dtype:
        dtype: Any = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        casts = role in CAST and jnp.issubdtype(dtype, jnp.floating)
        wanted = self._compute_dtype_at(path)
        return jnp.dtype(wanted) if casts and wanted is not None else dtype

    def _skips_non_finite(self, params: PyTree) -> bool:
        """Whether an optimizer does so for these leaves. In float16, overflows are usual."""
        dtypes: list[Any] = [self.compute_dtype, self.reduce_dtype]
        dtypes += [self._compute_dtype_of(x, Role.TRAINED, p) for p, x in named_arrays(params)]
        return self._always_skips or any(jnp.dtype(x) == jnp.float16 for x in dtypes)

    def _whole(self, path: str, leaf: Any) -> Layout:
        return unsplit(self._grid, leaf.shape, self._splits.of(path, leaf.shape))

    def _layout(self, path: str, leaf: Any) -> Layout:
        if self.stage == 0 or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return self._whole(path, leaf)
        return place(self._whole(path, leaf), self.rules, path)

    def _specs(self, tree: PyTree) -> list[PartitionSpec]:
        """Where each array in a tree of parameters, gradients or optimizer state belongs."""
        return [self._layout(path, leaf).spec for path, leaf in named_arrays(tree)]

    def _accept(self, params: PyTree, *, in_use: bool = False) -> None:
        """Notes the user's own splits of some parameters, and checks the rules against them."""
        self._splits.note(params, required_size=self.min_shard_size if in_use else math.inf)
        wholes = {x.path: self._whole(x.path, x.array) for x in entries(params) if not x.is_scale}
        check_rules(self.rules, wholes)


def _check_values(plan: Plan) -> None:
    def require(name: str, valid: bool, remedy: str) -> None:
        if not valid:
            raise ValueError(f"{name}={getattr(plan, name)!r} is not valid: use {remedy}.")

    require("stage", type(plan.stage) is int and 0 <= plan.stage <= 3, "0, 1, 2 or 3")
    for name in ("secondary_partition", "accumulate_in_node", "strict", "force_codecs"):
        require(name, isinstance(getattr(plan, name), bool), "True or False")
    require("overlap", isinstance(plan.overlap, bool | None), "None, True or False")
    require(
        "quantized_weights",
        isinstance(plan.quantized_weights, bool | Codec),
        "True, False or a Codec",
    )
    gradient_codecs("quantized_gradients", plan.quantized_gradients)
    check_implementation(plan.implementation)
    for name in ("compute_dtype", "reduce_dtype"):
        dtype = getattr(plan, name)
        require(name, dtype is None or is_float(dtype), "None, float32, bfloat16 or float16")
    require(
        "min_shard_size",
        type(plan.min_shard_size) is int and plan.min_shard_size >= 0,
        "a whole number of elements, 0 or more",
    )
    require("batch_dim", type(plan.batch_dim) is int and plan.batch_dim >= 0, "0 or more")
    require(
        "rules",
        isinstance(plan.rules, tuple) and all(isinstance(rule, Rule) for rule in plan.rules),
        "a list of Rule, such as [Rule('router', quantize=False)]",
    )


def _check_combination(plan: Plan) -> None:
    """Refuses options that could do nothing on any mesh."""
    if plan.secondary_partition and plan.stage < 3:
        raise ValueError(
            f"secondary_partition=True needs stage=3: at stage={plan.stage} every device holds the "
            "whole weights already. Use stage=3 or secondary_partition=False."
        )
    if plan.stage == 0:
        for name, value in dict(
            quantized_weights=plan.quantized_weights,
            quantized_gradients=plan.quantized_gradients,
            rules=tuple(x for x in plan.rules if x.dtype is None or x.dim is not None),
        ).items():
            if value:
                raise ValueError(
                    f"{name}={value!r} needs stage 1, 2 or 3: stage=0 is plain data "
                    f"parallelism, which shards and quantizes nothing. Raise stage or drop {name}."
                )
    if not (plan._weight_codec or any(plan._gradient_codecs)):
        remedy = "needs a codec: set quantized_weights or quantized_gradients, or drop it."
        if plan.force_codecs:
            raise ValueError(f"force_codecs=True {remedy}")
        for rule in plan.rules:
            if rule.quantize:
                raise ValueError(f"{rule} {remedy}")
