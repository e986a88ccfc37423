"""Write a hostfile for Azure VMs, from the JSON that `az vm list -d` prints."""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

from zeropp_jax._cli import files
from zeropp_jax._cli.arguments import Parser, whole_number
from zeropp_jax._cli.remote import hosts

_REMEDY = "use the output of az vm list -d -o json"
_RUNNING = "VM running"
# The GPUs in each size of VM, by the size's name in lower case, after "standard_".
_GPUS = {
    r"nc6s_v3|nc(4|8|16)as_t4_v3|nc24ads_a100_v4|nc40ads_h100_v5|nv36adm?s_a10_v5": 1,
    r"nc12s_v3|nc48ads_a100_v4|nc80adis_h100_v5|nv72ads_a10_v5": 2,
    r"nc24r?s_v3|nc64as_t4_v3|nc96ads_a100_v4": 4,
    r"nd40r?s_v2|nd96am?sr?_(a100_)?v4|nd96isr?_h[12]00_v5": 8,
}


def configure(parser: Parser) -> None:
    add = parser.add_argument
    add("json", nargs="?", default="-", help="a file (default: standard input)")
    add("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    add("--force", action="store_true", help="replace the output file if it exists")
    slots = whole_number(1, hosts.MOST_SLOTS)
    add("--slots", type=slots, metavar="N", help="of each VM (default: the GPUs of its size)")
    add("--user", metavar="NAME", help="to log in as (default: each VM's administrator)")
    add("--public", action="store_true", help="use public addresses instead of private ones")


def run(args: argparse.Namespace) -> int:
    vms = sorted(_read(args.json), key=lambda vm: _natural(vm["name"]))
    running = [vm for vm in vms if vm["powerState"] == _RUNNING]
    if not running:
        raise ValueError(f"no VM is running, of the {len(vms)} listed: start some with az vm start")
    text = ""
    seen: dict[str, Any] = {}
    for vm in running:
        address = _address(vm, args.public)
        if (other := seen.setdefault(address, vm)) is not vm:
            raise ValueError(
                f"{other['name']} and {vm['name']} both have the address {address}: list the VMs "
                "of one network, with az vm list -d -g GROUP"
            )
        user = _field(vm, "osProfile", "adminUsername") if args.user is None else args.user
        hosts.check_destination(destination := f"{user}@{address}" if user else address)
        text += f"{destination} slots={args.slots or _gpus(vm)}  # {vm['name']}\n"
    if args.output:
        with files.new_file(args.output, args.force) as file:
            file.write(text.encode())
    else:
        print(text, end="")
    for vm in vms:
        if (state := vm["powerState"]) != _RUNNING:
            print(f"zeropp hostfile: left out {vm['name']}: {state or 'no state'}", file=sys.stderr)
    return 0


def _read(source: str) -> list[dict[str, Any]]:
    """Reads the list of VMs from a file, or from standard input for `-`."""
    if source != "-":
        data = Path(source).read_bytes()
    elif sys.stdin.isatty():
        raise ValueError(f"there is no input: {_REMEDY}, through a pipe or in a file")
    else:
        source, data = "standard input", sys.stdin.buffer.read()
    try:
        vms = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} is not JSON ({error}): {_REMEDY}") from None
    vms = vms if isinstance(vms, list) else [vms]  # As from az vm show -d.
    for number, vm in enumerate(vms, 1):
        for key in ("name", "powerState"):
            if not (isinstance(vm, dict) and isinstance(vm.get(key), str)):
                raise ValueError(f"entry {number} of {source} has no {key}: {_REMEDY}")
        if not vm["name"].isprintable():
            raise ValueError(f"entry {number} of {source} has the name {vm['name']!r}: {_REMEDY}")
    return vms


def _field(value: Any, *keys: str) -> str:
    """Returns the string under nested keys, or "" if there is none."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, str) else ""


def _address(vm: dict[str, Any], public: bool) -> str:
    """Returns the first of a VM's addresses, which the Azure CLI joins with commas."""
    key = "publicIps" if public else "privateIps"
    if address := _field(vm, key).split(",")[0].strip():
        return address
    remedy = "give it one, or drop --public" if public else _REMEDY
    raise ValueError(f"{vm['name']} has no address in {key}: {remedy}")


def _gpus(vm: dict[str, Any]) -> int:
    """Returns the number of GPUs in a VM of this one's size."""
    size = _field(vm, "hardwareProfile", "vmSize")
    for pattern, count in _GPUS.items():
        if re.fullmatch(f"standard_({pattern})", size.lower()):
            return count
    raise ValueError(
        f"{vm['name']} has the size {size!r}, whose GPUs are not known here: give --slots, or "
        "leave it out with az's --query"
    )


def _natural(name: str) -> list[Any]:
    """Returns a key that sorts worker-2 before worker-10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]
