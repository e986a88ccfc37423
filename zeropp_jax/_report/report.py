"""The result of `Zero.report`: how each leaf is treated, and the memory and traffic of a step."""

import dataclasses
import math

from jax.sharding import PartitionSpec

from zeropp_jax._tables import as_bytes, as_table


@dataclasses.dataclass(frozen=True, kw_only=True)
class LeafReport:
    """One parameter.

    Attributes:
      path: Its keys, joined by `/`.
      shape: Its shape.
      spec: How its master, gradient and optimizer state are split over the mesh.
      shards: Into how many different parts. 1 means that every device holds all of it.
      status: `"compressed"` or `"uncompressed"` if the plan's hops carry it, with or without a
        codec; `"fallback"` if some use is left to XLA; `"local"` if it never has to be sent.
      fallbacks: The operations at which it falls back.
      note: Why it is treated differently from most, if it is.
      outside: Whether it is no part of the first argument, as a teacher after the batch is not.
    """

    path: str
    shape: tuple[int, ...]
    spec: PartitionSpec
    shards: int
    status: str
    fallbacks: tuple[str, ...]
    note: str
    outside: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """What `Zero.report` returns. It prints as a table.

    Traffic is that of the plan's hops in one step, with its micro-batches and its refresh of a
    weight copy. What XLA sends by itself comes on top, and `Zero.audit` counts that too.
    Memory leaves out activations and the layer being computed.

    Attributes:
      stage: The plan's stage.
      nodes: The number of nodes.
      local_size: The number of devices in a node that share the batch.
      replicas: The number of copies of the state, along `replica_axis`.
      other_axes: The sizes of the user's own mesh axes, which count as inside a node.
      microbatches: The number of parts that a step's batch is split into.
      backend: The kernels that the codecs run on: `"mosaic_gpu"`, `"mosaic_tpu"` or `"xla"`. If
        codecs name different ones, all of those, with commas.
      options: For each ZeRO++ option, `"off"`, its setting, or `"inactive"` and the reason.
      leaves: Each parameter, and then each sharded weight outside the first argument.
      parameter_bytes: One device's masters.
      trained_bytes: Those that are trained. Gradients take the same.
      moment_bytes: Each optimizer moment, which is float32 for a 16-bit leaf too.
      weight_copy_bytes: One device's compute weights, kept from the forward to the backward pass.
      gradient_buffer_bytes: One device's partial gradients, kept until all uses are summed.
      cross_node_bytes: What enters one node from the others in a step.
      in_node_bytes: What the devices of one node, together, receive from each other in a step.
    """

    stage: int
    nodes: int
    local_size: int
    replicas: int
    other_axes: dict[str, int]
    microbatches: int
    backend: str
    options: dict[str, str]
    leaves: tuple[LeafReport, ...]
    parameter_bytes: int
    trained_bytes: int
    moment_bytes: int
    weight_copy_bytes: int
    gradient_buffer_bytes: int
    cross_node_bytes: int
    in_node_bytes: int

    @property
    def parameters(self) -> int:
        """The number of parameters in the first argument."""
        return sum(math.prod(leaf.shape) for leaf in self.leaves if not leaf.outside)

    @property
    def cross_node_bits_per_parameter(self) -> float:
        """`cross_node_bytes` in bits, over P (N - 1) / N. ZeRO-3 in bfloat16 sends 48."""
        remote = self.parameters * (self.nodes - 1) / self.nodes
        return 8 * self.cross_node_bytes / remote if remote else 0.0

    def __str__(self) -> str:
        leaves = [("parameter", "shape", "shards", "split", "traffic", "")] + [
            (x.path, _times(x.shape), str(x.shards), _split(x.spec), x.status, x.note)
            for x in self.leaves
        ]
        bound = "at least " if any(leaf.fallbacks for leaf in self.leaves) else ""
        across = as_bytes(self.cross_node_bytes)
        if self.nodes > 1:
            across += f" ({self.cross_node_bits_per_parameter:.2f} bits a parameter)"
        totals = [
            *self.options.items(),
            ("kernels", self.backend),
            ("masters, per device", as_bytes(self.parameter_bytes)),
            ("gradients, per device", as_bytes(self.trained_bytes)),
            ("each optimizer moment, per device", as_bytes(self.moment_bytes)),
            ("weight copies, per device", as_bytes(self.weight_copy_bytes)),
            ("gradient buffers, per device", as_bytes(self.gradient_buffer_bytes)),
            ("in-node traffic, per node and step", bound + as_bytes(self.in_node_bytes)),
            ("cross-node traffic, per node and step", bound + across),
        ]
        axes = {"nodes": self.nodes, "local": self.local_size} | self.other_axes
        devices = f"{_times(tuple(axes.values()))} devices ({' x '.join(axes)})"
        replicas = f"{self.replicas} replicas, " if self.replicas > 1 else ""
        title = f"ZeRO stage {self.stage} on {devices}, {replicas}{self.parameters:,} parameters"
        return "\n\n".join([title, as_table(leaves), as_table(totals)])

    __repr__ = __str__


def _times(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape)) or "scalar"


def _split(spec: PartitionSpec) -> str:
    named = ((dim, (axes,) if isinstance(axes, str) else axes) for dim, axes in enumerate(spec))
    return ", ".join(f"{dim}: {'+'.join(axes)}" for dim, axes in named if axes) or "-"
