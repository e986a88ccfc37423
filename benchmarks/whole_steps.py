"""Counts what whole steps send with custom gradient rules, Muon, a teacher or a chunked loss."""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh

import zeropp_jax as zpp
from lib import h100, hlo, techniques
from lib.techniques import PLAIN, STEPS, Technique

WIDTH, ROWS, LOCAL_SIZE = 2048, 512, 4


@dataclasses.dataclass(frozen=True)
class Step:
    """A model, and what its step has beside that."""

    technique: Technique
    optimizer: optax.GradientTransformation = dataclasses.field(
        default_factory=lambda: optax.adamw(1e-3)
    )
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    has_teacher: bool = False


_MUON = optax.contrib.muon(1e-3)
CASES = {
    **{name: Step(technique) for name, technique in techniques.CUSTOM_RULES.items()},
    "Muon": Step(PLAIN, _MUON),
    'Muon, `replica_axis="node"`': Step(PLAIN, _MUON, {"replica_axis": "node"}),
    "A bfloat16 teacher": Step(Technique(PLAIN.init, techniques.distillation), has_teacher=True),
    "Chunks of the sequence": Step(techniques.chunked(techniques.by_sequence)),
    "Chunks of the flattened tokens": Step(techniques.chunked(techniques.by_tokens)),
    "One Explicit axis": Step(
        Technique(PLAIN.init, techniques.annotated),
        options={"data_axis": "fsdp", "local_size": LOCAL_SIZE},
    ),
}


def cross_node_bits(
    name: str, devices: Sequence[Any], microbatches: int, width: int = WIDTH
) -> tuple[float, float]:
    """Returns ZeRO++'s bits a parameter: as counted in the compiled step, and by `Zero.audit`."""
    case, mesh = CASES[name], zpp.make_mesh(LOCAL_SIZE, devices)
    if "data_axis" in case.options:
        mesh = Mesh(mesh.devices.ravel(), ("fsdp",), axis_types=(AxisType.Explicit,))
    zero = zpp.Zero.plus_plus(mesh, compute_dtype=jnp.bfloat16, strict=True, **case.options)
    tx = zero.shard_optimizer(case.optimizer)
    shapes = jax.eval_shape(lambda: case.technique.init(jax.random.key(0), width))
    params, state = zero.abstract((shapes, jax.eval_shape(case.optimizer.init, shapes)))
    rows = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
    rest = [jax.ShapeDtypeStruct((ROWS, STEPS, width), jnp.bfloat16, sharding=rows)]
    if case.has_teacher:
        rest.append(jax.tree.map(lambda x: x.update(dtype=jnp.bfloat16), params))

    @jax.jit(compiler_options=zero.compiler_options)
    def step(params: Any, state: Any, *rest: Any) -> Any:
        gradient = zero.value_and_grad(case.technique.loss, microbatches=microbatches)
        loss, grads = gradient(params, *rest)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        found = hlo.collectives(step.lower(params, state, *rest).compile(), LOCAL_SIZE, rings=True)
        audit = zero.audit(step, params, state, *rest)
    count = sum(x.size for x in jax.tree.leaves(params))
    return hlo.bits_per_parameter(found, count, 2), 8 * audit.cross_node_bytes / (count / 2)


def gradient_error(technique: Technique, mesh: Mesh) -> float:
    """Returns the largest relative L2 error of the loss or a leaf's gradient, with no codec."""
    zero = zpp.Zero(mesh, secondary_partition=True, min_shard_size=64, strict=True)
    params = technique.init(jax.random.key(0), 32)
    x = np.random.default_rng(0).normal(size=(16, STEPS, 32)).astype(np.float32)
    got = jax.jit(zero.value_and_grad(technique.loss))(
        zero.shard_params(params), zero.shard_batch(x)
    )
    want = jax.jit(jax.value_and_grad(technique.loss))(params, x)
    errors = jax.tree.map(
        lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b), *jax.device_get((got, want))
    )
    return float(np.max(jax.tree.leaves(errors)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=WIDTH, help="default: %(default)s")
    parser.add_argument("--h100", action="store_true", help="compile for H100s, not for the CPU")
    args = parser.parse_args()
    if args.h100 and (reason := h100.missing()):
        parser.error(reason)
    h100.compile_only()
    jax.config.update("jax_num_cpu_devices", 8)
    devices = h100.devices(2, LOCAL_SIZE) if args.h100 else jax.devices("cpu")
    print(f"Compiled for 2 x 4 {devices[0].device_kind}, JAX {jax.__version__}\n")
    print("| Step | Bits | With 8 micro-batches | By `audit` | Gradient error |")
    print("|---|---|---|---|---|")
    on_cpu = zpp.make_mesh(LOCAL_SIZE, jax.devices("cpu"))
    for name, case in CASES.items():
        (one, audited), (eight, _) = (cross_node_bits(name, devices, k, args.width) for k in (1, 8))
        error = ""
        if name in techniques.CUSTOM_RULES:
            error = f"{gradient_error(case.technique, on_cpu):.0e}"
        print(f"| {name} | {one:.2f} | {eight:.2f} | {audited:.2f} | {error} |", flush=True)


if __name__ == "__main__":
    main()
