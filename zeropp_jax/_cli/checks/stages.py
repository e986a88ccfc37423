"""The stages of a check, in order, and what to try if one fails or hangs."""

_INTERFACE = (
    "Set NCCL_SOCKET_IFNAME to the interface that joins the hosts, and open the firewall between "
    "them. NCCL_DEBUG=INFO shows what NCCL chose."
)

REMEDIES = {
    "start": "See that `zeropp ssh` reaches each host, and that each has this Python and folder.",
    "versions": "See that `nvidia-smi` answers on each host.",
    "join": "See that every host has JAX, and reaches --master_addr at --master_port.",
    "devices": "See that each host has as many free devices as slots, and a JAX that is for them.",
    "kernels": 'Train with implementation="xla".',
    "cross-node link": _INTERFACE,
    "in-node link": "Try NCCL_P2P_DISABLE=1, and give a container more shared memory.",
    "training": f"Try --no_overlap, and if that passes, train with overlap=False. {_INTERFACE}",
    "exit": "See that no host has lost its connection to the first one.",
}
