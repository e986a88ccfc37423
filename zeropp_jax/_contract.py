"""What `zeropp launch` and `initialize` agree on, beside `MASTER_ADDR`, `RANK` and the like."""

import ipaddress

DEFAULT_PORT = 29500
# Set in every process that `zeropp launch` starts: its slots, such as "0,1", or "" for all.
SLOTS = "ZEROPP_SLOTS"
# Set where no launcher watches all hosts: the seconds after which JAX gives a silent process up.
HEARTBEAT = "ZEROPP_HEARTBEAT_SECONDS"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def listed_gpus(visible_devices: str) -> list[str]:
    """The entries of a `CUDA_VISIBLE_DEVICES`, where "" and "-1" hide every GPU."""
    return [
        entry for entry in visible_devices.replace(" ", "").split(",") if entry not in ("", "-1")
    ]
