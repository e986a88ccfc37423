"""What `zeropp launch` and `initialize` share: variables, and checks of ports and GPUs.

It imports no JAX.
"""

import errno
import ipaddress
import re
import shutil
import socket
import subprocess
from collections.abc import Callable

DEFAULT_PORT = 29500
# Set in every process that `zeropp launch` starts: its slots, such as "0,1", or "" for all.
SLOTS = "ZEROPP_SLOTS"
# Set where no launcher watches all hosts: the seconds after which JAX gives a silent process up.
HEARTBEAT = "ZEROPP_HEARTBEAT_SECONDS"
# Set by `zeropp launch` for users' scripts: how often it has started the job again.
RESTART_COUNT = "ZEROPP_RESTART_COUNT"
# Set for a host's supervisor: what all attempts of a job have in common, and its cores, as "0-3,8".
JOB, CORES = "ZEROPP_JOB", "ZEROPP_CORES"
# Each is told why a thread is about to end the process, and prints that. `zeropp launch` adds one.
abort_listeners: list[Callable[[str], None]] = []


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def listed_gpus(visible_devices: str) -> list[str]:
    """Returns the entries of a `CUDA_VISIBLE_DEVICES`, where "" and "-1" hide every GPU."""
    return [x for x in visible_devices.replace(" ", "").split(",") if x not in ("", "-1")]


def gpu_drivers() -> list[str]:
    """Returns the NVIDIA driver's version once for each of this host's GPUs, without using JAX."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    listing = subprocess.run(command, capture_output=True, text=True).stdout
    return re.findall(r"^\d[\d.]+$", listing, re.M)


def check_free(host: str, port: int) -> None:
    """Raises if the coordinator's port is in use.

    JAX would not: two coordinators can listen on one port, and then each gets some of the callers.
    """
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        claim(probe, host.strip("[]"), port)


def claim(endpoint: socket.socket, host: str, port: int) -> None:
    """Binds a socket, and raises `ValueError` if the port is in use."""
    try:
        endpoint.bind((host, port))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:  # JAX reports any other fault.
            raise ValueError(
                f"The coordinator's port {port} is in use, perhaps by another job: choose another "
                "with --master_port or MASTER_PORT."
            ) from None
