"""The plan as users see it."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from zeropp_jax import _compat, _optimizer, _report, _state, _wrap
from zeropp_jax._plan import Plan
from zeropp_jax._tree import PyTree


class Zero(Plan):
    """A plan for sharded training: frozen, hashable, and checked when it is made.

    Its arguments are its attributes. All but `mesh` are keywords.

    Attributes:
      mesh: The devices, usually from `make_mesh`.
      stage: 0 is plain data parallelism. From 1 on, masters and optimizer state are sharded. From 2
        on, a gradient is sharded as soon as it is computed. At 3, weights are gathered only for the
        operation that uses them.
      quantized_weights: qwZ. A `Codec` for weight gathers; `True` is `Codec(8, 256)`.
      secondary_partition: hpZ, for stage 3. Each node keeps the weights that it has received, split
        over its devices, so that none crosses nodes in the backward pass.
      quantized_gradients: qgZ. A pair of codecs (in-node, cross-node), where `None` leaves that hop
        uncompressed; `True` is `(Codec(8, 128), Codec(4, 128))`.
      compute_dtype: What floating-point parameters are cast to for the loss. `None` keeps theirs.
      reduce_dtype: What uncompressed gradients travel in, by default the compute dtype. They are
        always summed in float32.
      min_shard_size: A leaf with fewer elements (in a layer, if it is stacked) is gathered once a
        step and not quantized.
      rules: `Rule`s that set the split dimension or the quantization of some leaves.
      strict: Whether a fallback that costs traffic raises `FallbackError` instead of warning.
      force_codecs: Whether to quantize on hops that have no peers too, to try out on one device or
        one node what the codecs cost in time and accuracy.
      node_axis: The mesh axis that runs across nodes.
      local_axis: The mesh axis that runs inside a node.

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

    @classmethod
    def plus_plus(cls, mesh: Mesh, **overrides: Any) -> "Zero":
        """ZeRO++: stage 3 with qwZ, hpZ and qgZ, on any mesh. `report` shows what is inactive."""
        options: dict[str, Any] = dict(
            quantized_weights=True, secondary_partition=True, quantized_gradients=True
        )
        return cls(mesh, **(options | overrides))

    def init(self, init_fn: Callable[..., PyTree], /, *args: Any, **kwargs: Any) -> PyTree:
        """The result of `init_fn(*args, **kwargs)`, made in shards and never whole on a device."""
        return _state.init(self, init_fn, args, kwargs)

    def shard_params(self, params: PyTree) -> PyTree:
        """Existing parameters, with the same tree, shapes and values, as sharded masters."""
        return _state.shard_params(self, params)

    def shard_batch(self, batch: PyTree) -> PyTree:
        """This process's rows as part of a global batch, split over all devices.

        The first dimension of each array must be a multiple of this process's device count.
        All processes pass the same shapes. Scalars are replicated, so they pass the same ones.
        """
        return _state.shard_batch(self._grid, batch)

    def shard_optimizer(
        self, tx: optax.GradientTransformation, *, replicate_updates: bool = False
    ) -> optax.GradientTransformationExtraArgs:
        """`tx`, with the same state tree and results, and with its state sharded from `init` on.

        Args:
          tx: Any Optax transformation: a whole chain, or one link of one.
          replicate_updates: Whether every device gets the whole update. That alone is ZeRO-1 for a
            loop that keeps replicated parameters.
        """
        return _optimizer.shard_optimizer(self, tx, replicate_updates)

    def wrap(self, loss_fn: Callable[..., Any]) -> Callable[..., Any]:
        """The same function of `(params, batch, *rest)`, fetching weights as this plan says.

        It keeps its single-device meaning, and may return any pytree. Use it for evaluation, or
        under `jax.grad`.
        """
        return _wrap.wrap(self, loss_fn)

    def value_and_grad(
        self, loss_fn: Callable[..., Any], *, has_aux: bool = False
    ) -> Callable[..., tuple[Any, PyTree]]:
        """As `jax.value_and_grad` of `wrap(loss_fn)`. Gradients are sharded like the parameters."""
        return _wrap.value_and_grad(self, loss_fn, has_aux)

    def report(
        self, loss_fn: Callable[..., Any], params: PyTree, /, *args: Any, **kwargs: Any
    ) -> _report.Report:
        """What a step on `loss_fn(params, batch, *rest)` holds and sends. Arrays may be abstract.

        Nothing is compiled or run. If `loss_fn` returns several values, the first is the loss.
        """
        return _report.report(self, loss_fn, params, *args, **kwargs)

    def abstract(self, tree: PyTree) -> PyTree:
        """Parameters or optimizer state as `ShapeDtypeStruct`s with this plan's shardings."""
        return _state.map_placed(
            self, lambda x, to: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=to), tree
        )

    @property
    def compiler_options(self) -> dict[str, Any]:
        """XLA options for the outermost `jax.jit` of a step. Results do not depend on them."""
        return _compat.compiler_options(self._grid.platform)
