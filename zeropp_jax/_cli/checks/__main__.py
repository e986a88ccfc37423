"""Runs the stages on one host, and tells the launcher where it is and what it has found.

Usage: python -m zeropp_jax._cli.checks [--no_overlap]
"""

import collections
import json
import os
import socket
import sys
from typing import Any

from zeropp_jax._cli.agent.protocol import MARK
from zeropp_jax._cli.checks import software
from zeropp_jax._distributed import env


class Findings:
    """All that this host has found so far. It is sent to the launcher whenever it changes."""

    def __init__(self) -> None:
        # Libraries print too, and must not land in the middle of a message.
        self._channel = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._own: dict[str, Any] = dict(rank=int(os.environ["RANK"]), name=socket.gethostname())

    def add(self, **found: Any) -> None:
        self._own |= found
        self._send(self._own)

    def share(self) -> list[dict[str, Any]]:
        """All-gathers the hosts' findings, and returns them.

        Under `--no_ssh` a launcher sees only its own host, so it is sent the others' findings too.
        """
        import numpy as np
        from jax.experimental.multihost_utils import process_allgather

        text = json.dumps(self._own).encode()
        longest = process_allgather(np.int32(len(text))).max()
        rows = process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
        everyone = [json.loads(row.tobytes()) for row in rows]
        if env.HEARTBEAT in os.environ:
            for found in everyone:
                self._send(found)
        return everyone

    def _send(self, found: dict[str, Any]) -> None:
        self._channel.write(MARK + json.dumps(found).encode() + b"\n")
        self._channel.flush()


def main() -> None:
    findings = Findings()
    findings.add(stage="versions")
    drivers = env.gpu_drivers()
    findings.add(stage="join", versions=software.versions(), driver=next(iter(drivers), None))

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax  # Only now, so that the versions are known even if this fails.

    import zeropp_jax as zpp
    from zeropp_jax._cli.checks import kernels, links, training

    zpp.initialize()
    findings.add(stage="devices")
    devices = jax.local_devices()
    is_overlooked = devices[0].platform == "cpu" and os.environ.get("JAX_PLATFORMS") != "cpu"
    kinds = collections.Counter(device.device_kind for device in devices)
    findings.add(devices=kinds, unused_gpus=len(drivers) if is_overlooked else 0)
    mesh = zpp.make_mesh()
    nodes, local_size = mesh.devices.shape
    findings.add(stage="kernels", nodes=nodes, devices_per_node=local_size)
    findings.add(stage="cross-node link", kernels=kernels.check(devices[0]))
    findings.add(stage="in-node link", cross_node_bytes_per_second=links.cross_node(mesh))
    findings.add(stage="training", in_node_bytes_per_second=links.in_node(mesh))
    is_sound = not any(found["kernels"]["fault"] for found in findings.share())
    overlap = False if "--no_overlap" in sys.argv else None
    plans = []
    for plan in training.check(mesh, implementation=None if is_sound else "xla", overlap=overlap):
        plans.append(plan)
        findings.add(training=plans)
    findings.share()
    findings.add(stage="exit")


if __name__ == "__main__":
    main()
