"""`Zero` as a value: its options, their spellings, and the errors for bad ones."""

import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import zeropp_jax as zpp
from helpers import assert_close, mesh_of, mlp, mlp_loss, normal, one_device_step, sharded_step
from zeropp_jax._plan import Plan


@pytest.mark.quick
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


@pytest.mark.quick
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
        (dict(quantized_weights=5), "quantized_weights=5 .* a Codec"),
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


@pytest.mark.quick
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: zpp.Codec(5, 128), "bits=5 .* use 1, 2, 3, 4 or 8"),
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


@pytest.mark.quick
def test_a_plan_is_frozen_and_hashable_and_keeps_its_arguments():
    def make():
        return zpp.Zero.plus_plus(mesh_of(), rules=[zpp.Rule("w", dim=0)], strict=True)

    zero = make()
    assert len({zero, make(), dataclasses.replace(zero, strict=False)}) == 2
    assert (zero.stage, zero.quantized_weights, zero.secondary_partition) == (3, True, True)
    with pytest.raises(dataclasses.FrozenInstanceError):
        zero.stage = 2


@pytest.mark.quick
def test_a_subclass_may_add_fields():
    @dataclasses.dataclass(frozen=True)
    class Named(zpp.Zero):
        name: str = ""

    assert Named(mesh_of(), name="run", stage=2).report(mlp_loss, *mlp(layers=1)).stage == 2


def options_of(**options):
    return zpp.Zero(mesh_of(), **options).report(mlp_loss, *mlp(layers=1)).options


INT8, INT4 = (zpp.Codec(bits, 128, hadamard=True) for bits in (8, 4))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "meaning", "spellings"),
    [
        ("quantized_weights", zpp.Codec(8, 256), [True, 8, np.int64(8), np.True_]),
        ("quantized_weights", zpp.Codec(4, 256), [4]),
        ("quantized_weights", False, [None]),
        ("quantized_gradients", (INT8, INT4), [True, "hadamard", (8, 4), [True, True]]),
        ("quantized_gradients", (INT4, INT4), [4, INT4]),
        ("quantized_gradients", (None, INT4), [(False, True)]),
    ],
    ids=str,
)
def test_the_spellings_of_a_codec(name, meaning, spellings):
    want = options_of(**{name: meaning})
    assert [options_of(**{name: x}) for x in spellings] == [want] * len(spellings)


@pytest.mark.quick
def test_a_refresh_takes_the_same_spellings():
    zero, (params, x) = zpp.Zero.plus_plus(mesh_of()), mlp(layers=1)
    copy = jax.eval_shape(zero.init_weight_copy, params)

    def refresh(**codec):
        return jax.make_jaxpr(lambda *args: zero.refresh_weight_copy(*args, **codec))(copy, params)

    def sent(codec):
        return zero.report(mlp_loss, params, x, weight_copy=copy, refresh=codec).cross_node_bytes

    int4, int2 = zpp.Codec(4, 256), zpp.Codec(2, 64)
    assert str(refresh(codec=True)) == str(refresh(bits=int4)) != str(refresh(codec=2))
    assert sent(None) == sent(True) == sent(int4) > sent(2) == sent(int2)
    with pytest.raises(ValueError, match=r"refresh=False .* 8, 4, 3, 2 or 1 bits"):
        sent(False)


@pytest.mark.quick
def test_numpys_scalars_count_as_pythons():
    zero = zpp.Zero(mesh_of(), stage=np.int64(2), min_shard_size=np.int32(8), strict=np.True_)
    assert zero in {zpp.Zero(mesh_of(), stage=2, min_shard_size=8, strict=True)}
    assert repr(zpp.Codec(np.int64(4), np.int32(64))) == repr(zpp.Codec(4, 64))
    assert type(zero.report(mlp_loss, *mlp(layers=1)).stage) is int


@pytest.mark.quick
def test_report_takes_the_options_of_value_and_grad():
    def loss(params, x, count):
        return mlp_loss(params, x), count + 1

    options = dict(
        has_aux=True,
        trainable={"gain": False, "layers": True},
        microbatches=3,
        microbatch_weight=len,
        microbatch_carry=lambda aux, count: (aux,),
    )
    zero, arguments = zpp.Zero(mesh_of()), (*mlp(layers=1), np.int32(0))
    assert {*options, "loss_fn"} == set(inspect.signature(zero.value_and_grad).parameters)
    one = zero.report(loss, *arguments, trainable=options["trainable"]).cross_node_bytes
    assert zero.report(loss, *arguments, **options).cross_node_bytes == pytest.approx(3 * one, 0.01)
    with pytest.raises(ValueError, match="needs has_aux=True"):
        zero.report(loss, *arguments, **options | dict(has_aux=False))


@pytest.mark.quick
def test_the_plan_has_zeros_defaults():
    ours, theirs = (inspect.signature(x).parameters for x in (Plan, zpp.Zero))
    shared = ours.keys() & theirs.keys()
    assert {x: ours[x].default for x in shared} == {x: theirs[x].default for x in shared}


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
