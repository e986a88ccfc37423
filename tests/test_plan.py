"""Meshes, plans and batches, and the errors for bad ones."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

import zeropp_jax as zpp
from helpers import assert_close, mesh_of, mlp, mlp_loss, normal, one_device_step, sharded_step
from zeropp_jax._distributed import mesh as _mesh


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
    monkeypatch.setattr(_mesh, "Mesh", lambda grid, *_, **__: grid)
    devices = [
        Device(i, platform, *pair) for i, pair in enumerate(zip(processes, slices, strict=True))
    ]
    assert [[device.id for device in node] for node in zpp.make_mesh(devices=devices)] == want


def test_the_partition_index_comes_before_the_slice_index(monkeypatch):
    monkeypatch.setattr(_mesh, "Mesh", lambda grid, *_, **__: grid)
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


def test_bad_meshes_are_refused():
    devices = np.array(jax.devices())
    for mesh, message in [
        (8, "mesh=8 is not a jax.sharding.Mesh"),
        (Mesh(devices, "data"), r"\{'data': 8\}.* node_axis='node' .* make_mesh"),
    ]:
        with pytest.raises(ValueError, match=message):
            zpp.Zero(mesh)


def test_a_users_own_mesh_works_with_any_axis_names_and_order():
    mesh = Mesh(np.reshape(jax.devices(), (4, 1, 2)), ("fast", "spare", "slow"))
    zero = zpp.Zero(mesh, node_axis="slow", local_axis="fast", secondary_partition=True)
    with jax.set_mesh(mesh):
        got = sharded_step(zero, mlp_loss, *mlp())
    assert_close(got, one_device_step(mlp_loss, *mlp()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(stage=4), "stage=4 .* use 0, 1, 2 or 3"),
        (dict(stage="3"), "stage='3'"),
        (dict(stage=True), "stage=True"),
        (dict(stage=2, secondary_partition=True), "needs stage=3: at stage=2"),
        (dict(secondary_partition=4), "secondary_partition=4 .* True or False"),
        (dict(stage=0, quantized_weights=True), "quantized_weights=True needs stage 1, 2 or 3"),
        (dict(stage=0, quantized_gradients=True), "quantized_gradients=True needs stage 1"),
        (dict(stage=0, rules=[zpp.Rule("w", dim=0)]), "rules=.* needs stage 1"),
        (dict(quantized_weights=3), "quantized_weights=3 .* a Codec"),
        (dict(quantized_gradients=(8, 4, 4)), r"a pair \(in-node, cross-node\)"),
        (dict(quantized_gradients=(8, "4")), "quantized_gradients='4'"),
        (dict(compute_dtype=jnp.int8), "compute_dtype=.*int8.* bfloat16"),
        (dict(reduce_dtype="bf16"), "reduce_dtype='bf16'"),
        (dict(min_shard_size=-1), "min_shard_size=-1"),
        (dict(implementation="tpu"), "implementation='tpu' .* 'mosaic_tpu', or None"),
        (dict(overlap="on"), "overlap='on' .* None, True or False"),
        (dict(batch_dim=-1), "batch_dim=-1"),
        (dict(replica_axis="local"), "replica_axis='local' must name an axis"),
        (dict(replica_axis="pod"), "replica_axis='pod' must name an axis"),
        (dict(node_axis=None, local_axis=None), "one of them and None"),
        (dict(rules={"w": 0}), "a list of Rule"),
        (dict(force_codecs=True), "force_codecs=True needs a codec"),
        (dict(rules=[zpp.Rule("w", quantize=True)]), "quantize=True.* needs a codec"),
    ],
    ids=str,
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        zpp.Zero(mesh_of(), **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: zpp.Codec(3, 128), "bits=3 .* use 2, 4 or 8"),
        (lambda: zpp.Codec(8.0, 128), r"bits=8\.0"),
        (lambda: zpp.Codec(4, 129), "block_size=129 .* power of two from 8 to 4096"),
        (lambda: zpp.Codec(8, -256), "block_size=-256"),
        (lambda: zpp.Codec(implementation="gpu"), "implementation='gpu' .* use 'mosaic_gpu'"),
        (lambda: zpp.Rule("w"), "does nothing"),
        (lambda: zpp.Rule("w", dtype="int8"), "dtype=.int8. is not valid"),
        (lambda: zpp.Rule("", dim=0), "pattern=''"),
        (lambda: zpp.Rule("w", dim=1.0), r"dim=1\.0"),
        (lambda: zpp.Rule("w", quantize=4), "quantize=4"),
        (lambda: zpp.Zero(mesh_of()).shard_optimizer(print), "not an Optax transformation"),
        (
            lambda: zpp.Zero(mesh_of()).wrap(mlp_loss)(*mlp(), loss_scale=2),
            "loss_scale= is reserved",
        ),
    ],
)
def test_other_bad_arguments_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (zpp.Rule("kernal", dim=0), "'kernal', which matches no parameter.*'dense/kernel'"),
        (zpp.Rule("kernel", dim=2), r"dim=2 of dense/kernel.* \(7, 16\)"),
        (zpp.Rule("kernel", dim=0), "dim=0 of dense/kernel.* 2 nodes or 4 devices"),
    ],
)
def test_a_rule_that_cannot_apply_is_refused(rule, message):
    zero, params = zpp.Zero(mesh_of(), rules=[rule]), normal({"dense": {"kernel": (7, 16)}})
    for use in (zero.shard_params, zero.wrap(id), lambda p: zero.init(lambda: p)):
        with pytest.raises(ValueError, match=message):
            use(params)


def test_a_plan_is_frozen_and_hashable_and_keeps_its_arguments():
    def make():
        return zpp.Zero.plus_plus(mesh_of(), rules=[zpp.Rule("w", dim=0)], strict=True)

    zero = make()
    assert len({zero, make(), dataclasses.replace(zero, strict=False)}) == 2
    assert (zero.stage, zero.quantized_weights, zero.secondary_partition) == (3, True, True)
    with pytest.raises(dataclasses.FrozenInstanceError):
        zero.stage = 2


def test_a_batch_is_split_node_by_node():
    zero = zpp.Zero(mesh_of())
    batch = zero.shard_batch({"x": np.arange(16), "step": np.int32(3), "name": "train"})
    rows = {shard.device: shard.data.tolist() for shard in batch["x"].addressable_shards}
    assert [rows[device] for device in zero.mesh.devices.flat] == [
        [i, i + 1] for i in range(0, 16, 2)
    ]
    assert batch["step"].is_fully_replicated
    assert batch["name"] == "train"


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("1x1", {}),
        ("2x2", dict(stage=0)),
        ("2x2", dict(quantized_weights=True, quantized_gradients=True, reduce_dtype="bfloat16")),
    ],
)
def test_nothing_rounds_a_leaf_that_a_rule_keeps_in_float32(mesh, options):
    def loss(params, x):
        assert (params["router"].dtype, params["w"].dtype) == (jnp.float32, jnp.bfloat16)
        return jnp.sin(x @ params["router"]).mean() + (x @ params["w"]).mean()

    rules = [zpp.Rule("router", dtype=jnp.float32)]
    zero = zpp.Zero(mesh_of(mesh), compute_dtype=jnp.bfloat16, rules=rules, **options)
    params, x = normal({"router": (128, 128), "w": (128, 128)}), normal((8, 128), 1)
    want = jax.grad(lambda w: jnp.sin(x @ w).mean())(params["router"])
    assert_close(sharded_step(zero, loss, params, x)[1]["router"], want)


def test_a_rules_dtype_holds_for_int8_weights_and_weight_copies():
    rules = [zpp.Rule("a", dtype="float32", quantize=True), zpp.Rule("b", dtype="float32")]
    zero = zpp.Zero.plus_plus(mesh_of("2x2"), compute_dtype=jnp.bfloat16, rules=rules)
    params = zero.quantize_frozen(normal(dict.fromkeys("abc", (128, 128))), False)
    assert [isinstance(x, zpp.Int8Weight) for x in params.values()] == [True, False, True]
    copy = jax.eval_shape(functools.partial(zero.init_weight_copy, trainable=False), params)
    f = zero.wrap(lambda params, x: [x @ w for w in params.values()], False)
    out = jax.eval_shape(f, params, jnp.ones((4, 128), jnp.bfloat16), weight_copy=copy)
    assert [x.dtype for x in out] == [jnp.float32, jnp.float32, jnp.bfloat16]
