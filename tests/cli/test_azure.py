"""`zeropp hostfile`, on JSON with the fields that the Azure CLI's `get_vm_details` adds."""

import io
import json
import re
import sys

import pytest

from commands import refusal
from zeropp_jax._cli.main import main
from zeropp_jax._cli.remote.hosts import read_hostfile

pytestmark = pytest.mark.quick


def vm(name, address, size="Standard_ND96isr_H100_v5", **changes):
    return {
        "fqdns": "",
        "hardwareProfile": {"vmSize": size, "vmSizeProperties": None},
        "name": name,
        "osProfile": {"adminUsername": "azureuser", "computerName": name},
        "powerState": "VM running",
        "privateIps": address,
        "publicIps": "",
        "resourceGroup": "train",
    } | changes


VMS = [
    vm("worker-10", "10.0.0.4", publicIps="203.0.113.4"),
    vm("worker-2", "10.0.0.9,10.1.0.9", publicIps="203.0.113.9"),
    vm("worker-3", "10.0.0.5", powerState="VM deallocated"),
]


@pytest.fixture
def listing(tmp_path):
    def write(vms):
        (tmp_path / "vms.json").write_text(vms if isinstance(vms, str) else json.dumps(vms))
        return str(tmp_path / "vms.json")

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_running_vms_from_a_pipe(capfd, monkeypatch, encoding):
    data = json.dumps(VMS, indent=2).replace("\n", "\r\n").encode(encoding)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert main(["hostfile"]) == 0
    assert capfd.readouterr() == (
        "azureuser@10.0.0.9 slots=8  # worker-2\nazureuser@10.0.0.4 slots=8  # worker-10\n",
        "zeropp hostfile: left out worker-3: VM deallocated\n",
    )


def test_the_file_is_a_hostfile_and_is_not_replaced_unasked(tmp_path, capfd, listing):
    out = tmp_path / "hosts"
    words = ["hostfile", listing(VMS), "-o", str(out)]
    assert main([*words, "--public", "--user", "me", "--slots", "2"]) == 0
    assert "exists" in refusal(capfd, *words)
    found = [(host.destination, host.slots) for host in read_hostfile(out)]
    assert found == [("me@203.0.113.9", (0, 1)), ("me@203.0.113.4", (0, 1))]
    assert main([*words, "--force"]) == 0
    assert read_hostfile(out)[0].destination == "azureuser@10.0.0.9"


@pytest.mark.parametrize(
    ("size", "gpus"),
    [
        ("NC4as_T4_v3", 1),
        ("NC48ads_A100_v4", 2),
        ("NC24rs_v3", 4),
        ("ND96amsr_A100_v4", 8),
        ("ND96asr_v4", 8),
    ],
)
def test_slots_follow_the_size(capfd, listing, size, gpus):
    assert main(["hostfile", listing(vm("a", "10.0.0.4", f"Standard_{size}", osProfile=None))]) == 0
    assert capfd.readouterr().out == f"10.0.0.4 slots={gpus}  # a\n"


@pytest.mark.parametrize(
    ("vms", "message"),
    [
        ([], "no VM is running, of the 0"),
        (VMS[2:], "no VM is running, of the 1"),
        ([{"name": "a"}], "entry 1 .* has no powerState: use the output of az vm list -d"),
        (["10.0.0.4"], "entry 1 .* has no name"),
        ([vm("a\nb slots=1", "10.0.0.4")], "has the name"),
        ([vm("a", "")], "a has no address in privateIps"),
        ([vm("a", "10.0.0.4", "Standard_D4s_v5")], "'Standard_D4s_v5'.* give --slots"),
        ([vm("a", "10.0.0.4"), vm("b", "10.0.0.4")], "a and b both have the address"),
        ([vm("a", "-oProxyCommand=x")], "starts with '-'"),
        ("Name  PowerState\na  VM running", "is not JSON"),
        (json.dumps(VMS)[:-9], "is not JSON"),
        ("[" * 10**5, "is not JSON"),
    ],
    ids=range(12),
)
def test_bad_input_gets_one_line_and_no_file(tmp_path, capfd, listing, vms, message):
    assert re.search(message, refusal(capfd, "hostfile", listing(vms), "-o", tmp_path / "hosts"))
    assert not (tmp_path / "hosts").exists()
