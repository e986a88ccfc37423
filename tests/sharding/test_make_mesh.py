"""How `make_mesh` arranges devices in nodes."""

import dataclasses

import jax
import pytest
from jax.sharding import AxisType

import zeropp_jax as zpp

pytestmark = pytest.mark.quick


def test_a_mesh_has_auto_axes_and_a_cpu_process_is_one_node():
    mesh = zpp.make_mesh()
    assert dict(mesh.shape) == {"node": 1, "local": 8}
    assert mesh.axis_types == (AxisType.Auto,) * 2
    assert zpp.make_mesh(2).device_ids.tolist() == [[0, 1], [2, 3], [4, 5], [6, 7]]


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    platform: str
    process_index: int
    slice_index: int
    partition_index: int | None = None


@pytest.mark.parametrize(
    ("platform", "processes", "slices", "want"),
    [
        ("gpu", [0, 1, 2, 3], [0, 1, 0, 1], [[0, 2], [1, 3]]),  # A process for each GPU.
        ("gpu", [0, 0, 1, 1], [0, 0, 1, 1], [[0, 1], [2, 3]]),
        ("tpu", [0, 0, 1, 1], [0, 0, 0, 0], [[0, 1, 2, 3]]),
        ("tpu", [0, 1, 2, 3], [0, 0, 1, 1], [[0, 1], [2, 3]]),
        ("cpu", [0, 0, 1, 1], [0, 0, 0, 0], [[0, 1], [2, 3]]),
    ],
)
def test_what_a_node_is_on_each_platform(monkeypatch, platform, processes, slices, want):
    monkeypatch.setattr("zeropp_jax._distributed.mesh.Mesh", lambda devices, *_, **__: devices)
    devices = [
        Device(i, platform, *pair) for i, pair in enumerate(zip(processes, slices, strict=True))
    ]
    assert [[device.id for device in node] for node in zpp.make_mesh(devices=devices)] == want


def test_the_partition_index_comes_before_the_slice_index(monkeypatch):
    monkeypatch.setattr("zeropp_jax._distributed.mesh.Mesh", lambda devices, *_, **__: devices)
    devices = [Device(i, "gpu", i, slice_index=0, partition_index=i % 2) for i in range(4)]
    assert [[x.id for x in node] for node in zpp.make_mesh(devices=devices)] == [[0, 2], [1, 3]]


def test_bad_devices_are_refused():
    for size in (3, 0, -2, 2.0, True):
        with pytest.raises(ValueError, match=rf"local_size={size} .* 8 devices.* \[1, 2, 4, 8\]"):
            zpp.make_mesh(size)
    with pytest.raises(ValueError, match="0 entries"):
        zpp.make_mesh(devices=[])
    with pytest.raises(ValueError, match="2 entries, 1 of them distinct"):
        zpp.make_mesh(devices=jax.devices()[:1] * 2)
    with pytest.raises(ValueError, match=r"nodes have \[2, 1\] devices"):
        zpp.make_mesh(devices=[Device(i, "gpu", i, i // 2) for i in range(3)])
