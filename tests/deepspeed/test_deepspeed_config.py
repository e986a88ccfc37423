"""What a DeepSpeed config's keys mean, and what is wrong with a bad one."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import zeropp_jax as zpp
from helpers import assert_close, mesh_of, own_mesh

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ZERO = "zero_optimization"
TOTAL, ROWS, PARTS = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
)
PLAIN = """{
  "train_batch_size": 64,
  "gradient_accumulation_steps": 2,
  "bf16": {"enabled": true},
  "tensorboard": {"enabled": true, "job_name": "Grüße // #1"},
  "zero_optimization": {
    "stage": 3,
    "reduce_bucket_size": 500000000,
    "stage3_param_persistence_threshold": 15099494,
    "zero_quantized_weights": true,
    "zero_hpz_partition_size": 4,
    "zero_quantized_gradients": true
  }
}"""
# As the Hugging Face trainer's users write it.
OPEN = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "hysteresis": 2},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}},
    ZERO: {"stage": 3, "reduce_bucket_size": "auto", "param_persistence_threshold": "auto"},
    "gradient_clipping": "auto",
    **dict.fromkeys([TOTAL, ROWS, PARTS], "auto"),
}
FILLED = {
    "optimizer.params.lr": 0.5,
    "optimizer.params.betas": (0.9, 0.95),
    "gradient_clipping": 1,
    TOTAL: 64,
    ROWS: 2,
}


def skipping(mesh, **options):
    """A plan that skips non-finite gradients in any dtype, as one from a config does."""
    return zpp.Zero(mesh, **options, _always_skips=True)


def load(content, **options):
    return zpp.load_deepspeed_config(content, mesh_of(), **options)


def nested(**keys):
    """`a__b=1` is `{"a": {"b": 1}}`, and `z` is short for `zero_optimization`."""
    content = {}
    for name, value in keys.items():
        *sections, last = (ZERO if x == "z" else x for x in name.split("__"))
        place = content
        for section in sections:
            place = place.setdefault(section, {})
        place[last] = value
    return content


@pytest.mark.quick
@pytest.mark.parametrize(
    "data",
    [
        PLAIN.encode(),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.encode("utf-16-le"),
        PLAIN.encode("utf-32"),
        PLAIN.replace("\n", " # Why.\r").encode(),
        PLAIN.replace("\n", "\r\n").encode(),
        ("// Ours.\n" + PLAIN.replace(",\n", ", # Why.\n /* More. */") + " // End.").encode(),
        PLAIN.replace("true}", "true,}").replace("true\n  }", "true,\n  },").encode(),
        PLAIN.replace("500000000", "5e8").replace("15099494", "15099494.4").encode(),
        PLAIN.replace("64", "6.4e1").replace("\n", "").encode(),
    ],
    ids=range(11),
)
def test_how_a_file_is_written_changes_nothing(tmp_path, data):
    (tmp_path / "ds.json").write_bytes(data)
    config = load(tmp_path / "ds.json")
    want = zpp.Zero.plus_plus(
        mesh_of(), compute_dtype=jnp.bfloat16, min_shard_size=15099494, _always_skips=True
    )
    assert (config.zero, config.microbatches, config.batch_size) == (want, 2, 64)
    assert (config.optimizer, config.learning_rate, config.loss_scale(None)) == (None, None, None)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            PLAIN.replace('e": 3', 'e": 3, "stage": 2'),
            "duplicate key zero_optimization.stage, with the values [3, 2]",
        ),
        (PLAIN.replace('"job_name"', '"enabled"'), "duplicate key tensorboard.enabled"),
        (PLAIN.replace('"stage": 3,', '"stage" 3,'), "line 7, column 13"),
        (PLAIN + PLAIN, "line 14, column 2. Extra data"),
        (PLAIN + " /* open", "truncated"),
        (PLAIN.replace("64", "1e999"), "number that is too large"),
        (PLAIN.replace("64", "9" * 5000), "number that is too large"),
        (PLAIN + " " * 10**5, "too large, above 100 kB"),
        ('{"wandb": ' + "[" * 10**4, "nested too deep"),
        ('{"wandb": ' * 5000 + "1" + "}" * 5000, "nested too deep"),
        ("{a: n" + "," * 900_000, "too large"),
        ("{a: n" + "," * 90_000, "ends too early"),
        ("{a: '''open", "truncated"),
        ("// Nothing.", "is empty"),
        ("[1]", "not an object"),
        ("\0", "not an object"),
        (PLAIN.replace("ü", "\udcfc"), "not UTF-8 text"),
        (PLAIN.replace("true}", "True}"), "A value without quotes, such as True for true"),
        ('// a: b}\n{"a": "c: d}", "e": [0.9, .999],\n"f": 1}', "line 3, column 4"),
        ('{"lr": auto}', "A value without quotes"),
        ('{"a": "' + '\\"' * 40_000, "truncated"),
    ],
    ids=range(21),
)
def test_a_broken_file(tmp_path, text, message):
    (tmp_path / "ds.json").write_text(text, "utf-8", "surrogateescape")
    with pytest.raises(ValueError, match=f"ds.json .*{re.escape(message)}"):
        load(str(tmp_path / "ds.json"))


def test_a_file_that_is_cut_anywhere_is_called_truncated(tmp_path):
    for text in PLAIN, json.dumps(json.loads(PLAIN)):
        for end in range(1, len(text)):
            (tmp_path / "ds.json").write_text(text[:end], "utf-8")
            with pytest.raises(ValueError, match=r"json .* truncated"):
                load(tmp_path / "ds.json")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("content", "options"),
    [
        ({}, dict(stage=0)),
        (nested(z=True, allgather_size=5e8), dict(stage=1)),
        (nested(z=False, communication_data_type=None), dict(stage=0)),
        (nested(z__stage=2.0, bfloat16__enabled=True), dict(stage=2, compute_dtype=jnp.bfloat16)),
        (nested(z__stage=3, fp16__enabled=True), dict(compute_dtype=jnp.float16)),
        (nested(z__stage=3, communication_data_type="FP32"), dict(reduce_dtype=jnp.float32)),
        (nested(z__stage=3, z__param_persistence_threshold=0), dict(min_shard_size=0)),
        (nested(z__stage=3, z__mics_shard_size=4), dict(replica_axis="node")),
        (nested(z__stage=3, z__mics_shard_size=8, z__zero_hpz_partition_size=1), {}),
        (nested(z__stage=2, z__zero_quantized_weights=True), dict(stage=2, quantized_weights=True)),
        (
            nested(
                z__stage=3,
                z__stage3_gather_fp16_weights_on_model_save=True,
                z__max_live_parameters=0,
                z__offload_param={"device": "none", "pin_memory": True},
                z__cpu_offload_param=False,
                z__zenflow=None,
                amp={"enabled": "auto", "opt_level": "O1"},
                compression_training__weight_quantization__shared_parameters__enabled=False,
                tensor_parallel__autotp_size=1,
                activation_checkpointing__partition_activations=True,
            ),
            {},
        ),
    ],
)
def test_the_plan(content, options):
    zero = load(content, optimizer=optax.sgd(1)).zero
    assert zero == skipping(mesh_of(), **(dict(min_shard_size=10**5) | options))


@pytest.mark.quick
def test_the_callers_options_win_and_other_axes_get_no_rows():
    mesh, rules = own_mesh(pod=2, local=2, model=2), [zpp.Rule("w", dim=0)]
    options = dict(node_axis="pod", quantized_gradients="paper", rules=rules)
    content = nested(z__stage=3, z__zero_quantized_gradients=True, z__mics_shard_size=2)
    config = zpp.load_deepspeed_config(content | {ROWS: 3}, mesh, **options)
    assert config.zero == skipping(mesh, min_shard_size=10**5, replica_axis="pod", **options)
    assert config.batch_size == 12


@pytest.mark.quick
@pytest.mark.parametrize(
    ("content", "batch_size", "microbatches"),
    [
        ({TOTAL: 48}, 48, 1),
        ({ROWS: 3}, 24, 1),
        ({PARTS: 2}, None, 2),
        ({TOTAL: 48, ROWS: 3}, 48, 2),
        ({TOTAL: 48, PARTS: 2, ROWS: "auto"}, 48, 2),
        ({ROWS: 3, PARTS: 2}, 48, 2),
        ({TOTAL: 48, ROWS: 3, PARTS: 2}, 48, 2),
    ],
)
def test_the_batch(content, batch_size, microbatches):
    config = load(content)
    assert (config.batch_size, config.microbatches) == (batch_size, microbatches)


@pytest.mark.parametrize(
    ("content", "scale"),
    [
        (nested(fp16__enabled=True), 2**16),
        (nested(fp16__enabled=True, fp16__loss_scale=128), 128),
        (nested(fp16__enabled=True, fp16__hysteresis=1), 2**15),
        (nested(fp16={"enabled": True, "hysteresis": 0, "min_loss_scale": 4e4}), 4e4),
        (nested(bf16__enabled=True, bf16__check_overflow=True), None),
    ],
)
def test_an_overflow_is_skipped(content, scale):
    config = zpp.load_deepspeed_config(content, mesh_of("1x1"), optimizer=optax.sgd(1))
    tx = config.optimizer
    update, state = tx.update(jnp.full(1, jnp.inf), tx.init(jnp.ones(1)))
    assert (update[0], config.loss_scale(state)) == (0, scale)


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize(
    "content", [{}, nested(bf16={"enabled": True, "check_grad_overflow": False})], ids=len
)
def test_any_precision_skips_a_non_finite_gradient_and_keeps_its_state_tree(content, own):
    adam, params = optax.adamw(0.1), jnp.ones(8)
    if own:
        tx, plain = load(content).zero.shard_optimizer(adam), adam
    else:
        tx = load(content, optimizer=adam).optimizer
        plain = optax.chain(optax.clip_by_global_norm(1.0), adam)
    update, state = jax.jit(tx.update)(params.at[7].set(jnp.nan), tx.init(params), params)
    assert_close((update, state), (0 * params, plain.init(params)), 0)


@pytest.mark.quick
def test_numpys_scalars_count_as_pythons():
    content = nested(z__stage=np.int64(2), z__zero_quantized_weights=np.True_) | {PARTS: "auto"}
    config = load(content, auto={PARTS: np.int32(2)}, min_shard_size=np.int64(8))
    assert config.zero == skipping(mesh_of(), stage=2, quantized_weights=True, min_shard_size=8)
    assert (type(config.microbatches), config.microbatches) == (int, 2)


def test_float16_as_an_option_is_scaled_too():
    config = load(nested(bf16__enabled=True), optimizer=optax.sgd(1), compute_dtype="float16")
    assert config.loss_scale(config.optimizer.init(jnp.ones(1))) == 2**16


def test_frozen_leaves_get_no_state_and_no_decay():
    adamw = {"type": "AdamW", "params": {"lr": 0.5, "weight_decay": 0.5}}
    tx = load(nested(optimizer=adamw, z__cpu_offload=True), trainable=[False, True]).optimizer
    params = [jnp.ones(1), jnp.ones(1)]
    updates, state = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
    assert (updates, optax.tree.get(state, "mu")[0]) == ([0, -0.25], None)


@pytest.mark.quick
def test_missing_auto_values_come_in_one_error():
    with pytest.raises(ValueError, match='"auto" needs a value for') as caught:
        load(OPEN)
    needed, optional = str(caught.value).split("keep their defaults")
    assert all(name in needed for name in (*FILLED, PARTS, "bf16.enabled", "fp16.enabled"))
    assert f"{ZERO}.reduce_bucket_size" in optional


@pytest.mark.quick
def test_the_precision_is_never_left_open():
    with pytest.raises(ValueError, match=r"a value for fp16\.enabled, bf16\.enabled: pass auto"):
        load(OPEN, auto=FILLED)
    with pytest.raises(ValueError, match=r"a value for fp16\.enabled: pass auto"):
        load(OPEN, auto=FILLED | {"bf16.enabled": False})
    assert load(OPEN, auto=FILLED, compute_dtype="bfloat16").zero.compute_dtype == "bfloat16"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("content", "options", "lost"),
    [
        (nested(gradient_clipping=0.5), {}, "gradient_clipping"),
        (nested(fp16__enabled=True), {}, "loss scaling"),
        ({}, dict(compute_dtype=jnp.float16), "loss scaling"),
        (nested(z__offload_optimizer__device="cpu"), {}, "offload"),
        (nested(scheduler__type="WarmupLR"), dict(auto={"optimizer.params.lr": 1}), "scheduler"),
    ],
)
def test_what_needs_an_optimizer_asks_for_one(content, options, lost):
    with pytest.raises(ValueError, match=f"{lost}: pass optimizer="):
        load(content, **options)


@pytest.mark.quick
def test_what_is_switched_off_needs_no_optimizer():
    content = nested(gradient_clipping=0, fp16__enabled=False, z__offload_optimizer__device="none")
    assert load(content).optimizer is None


@pytest.mark.quick
def test_auto_values_are_filled_in():
    config = load(OPEN, auto=FILLED | {"bf16.enabled": False, "fp16.enabled": False})
    assert (config.zero.compute_dtype, config.zero.min_shard_size) == (None, 10**5)
    more = {"bfloat16.enabled": True, f"{ZERO}.stage3_param_persistence_threshold": 40960}
    config = load(OPEN, auto=FILLED | more | {f"{ZERO}.stage": 1, "wandb.project": "unused"})
    assert config.zero == skipping(mesh_of(), compute_dtype=jnp.bfloat16, min_shard_size=40960)
    assert (config.microbatches, config.learning_rate(7)) == (4, 0.5)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("content", "key", "feature"),
    [
        (nested(z__zeropp_loco_param={}), f"{ZERO}.zeropp_loco_param", "LoCo"),
        (nested(amp__enabled=True), "amp", "Apex"),
        (nested(pipeline__stages=2), "pipeline", "pipeline parallelism"),
        (nested(tensor_parallel__autotp_size=2), "tensor_parallel.autotp_size", "tensor"),
        (nested(compression_training__a__b__enabled=True), "compression_training", "compression"),
        (nested(bfloat16__bf16_optimizer_states=True), "bfloat16.bf16_optimizer_states", "16-bit"),
        (nested(optimizer={"params": {"x": 1}, "type": "OneBitAdam"}), "optimizer", "OneBitAdam"),
        (nested(scheduler__type="OneCycle"), "scheduler", "OneCycle"),
        (nested(sparse_attention__mode="fixed"), "sparse_attention", "sparse attention"),
        (
            nested(data_efficiency={"enabled": True, "data_routing": {"enabled": True}}),
            "data_efficiency",
            "token dropping",
        ),
        (nested(gradient_clip=1), "gradient_clip", "not a key"),
    ],
)
def test_what_we_lack_is_refused_unless_it_is_ignored(content, key, feature):
    with pytest.raises(ValueError, match=f'{feature}.*list "{key}" in ignore'):
        load(content)
    assert load(content, ignore=[key]) == load({})


@pytest.mark.quick
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (nested(zero_optimisation__stage=3), f"Did you mean {ZERO}?"),
        (nested(z__zero_quantised_weights=True), f"Did you mean {ZERO}.zero_quantized_weights?"),
        (nested(z__offload_param__devcie="cpu"), f"Did you mean {ZERO}.offload_param.device?"),
        (nested(amp__enable=True), "Did you mean amp.enabled?"),
        (nested(stage=3), f"Did you mean {ZERO}.stage?"),
        (nested(optimizer__type="adam", optimizer__params__beta=1), "optimizer.params.betas?"),
        (nested(optimizer__type="adam", optimizer__params__momentum=1), "not a parameter of Adam"),
        (nested(optimizer__params__lr=1), "optimizer.type is missing"),
        ({f"{ZERO}.stage": 3}, "Nest one object"),
        (nested(bf16={}, bfloat16={}), "bfloat16 is a duplicate of bf16"),
        (nested(z__stage="3"), f"{ZERO}.stage='3' is not valid: use a whole number from 0 to 3"),
        (nested(z__stage=True), "stage=True is not valid"),
        (nested(z__stage=None), "stage=None is not valid"),
        (nested(z__overlap_comm="yes"), "overlap_comm='yes' is not valid: use true or false"),
        (nested(z__sub_group_size=[1]), "sub_group_size=[1] is not valid"),
        (nested(fp16=True), "fp16=True is not valid: use an object"),
        (nested(gradient_clipping=float("nan")), "gradient_clipping=nan is not valid"),
        ({PARTS: 2.5, TOTAL: 0}, f"2147483647.\n  {TOTAL}=0 is not valid"),
        ({TOTAL: 48, ROWS: 2, PARTS: 2}, f"{TOTAL}=48 must be {ROWS}=2 x {PARTS}=2 x 8 devices"),
        ({TOTAL: 12}, f"{TOTAL}=12 must be"),
        ({TOTAL: 8, ROWS: 2}, f"{TOTAL}=8 must be"),
        ({TOTAL: 8, PARTS: 2}, f"{TOTAL}=8 must be"),
        (nested(fp16__enabled=True, bf16__enabled=True), "both true"),
        (nested(z__cpu_offload=True, z__offload_optimizer__device="none"), "contradicts"),
        (nested(scheduler__type="WarmupDecayLR"), "needs scheduler.params.total_num_steps"),
        (nested(scheduler__type="WarmupLR"), "WarmupLR needs optimizer.params.lr"),
        (nested(z=dict.fromkeys(map(str, range(10**4)), 1)), "There may be more"),
        (nested(BF16__enabled=True), "Did you mean bf16?"),
        (nested(offload_optimizer__device="cpu"), f"Did you mean {ZERO}.offload_optimizer?"),
        (nested(zero_quantised_weights=True), "zero_quantised_weights is not a key"),
        (nested(z__gradient_clipping=1), "Did you mean gradient_clipping?"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_config(content, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load(content)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("absent.json", {}, "cannot read the DeepSpeed config absent.json"),
        (3, {}, "path_or_dict=3"),
        ({}, dict(auto={"lr": 1}), "Did you mean optimizer.params.lr?"),
        ({PARTS: "auto"}, dict(auto={PARTS: "2"}), "(from auto) is not valid"),
        ({}, dict(rulez=[]), "rulez= is no argument"),
        (nested(scheduler__type="WarmupLR"), dict(optimizer=optax.sgd(1)), "of a finished"),
        ({}, dict(ignore="amp"), "ignore='amp' is not valid"),
        ({}, dict(optimizer="adam"), "optimizer='adam' is not an Optax"),
        (nested(z__mics_shard_size=8), dict(replica_axis="node"), "drop one of them"),
    ],
)
def test_a_bad_argument(content, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load(content, **options)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (nested(z__stage=3, z__zero_hpz_partition_size=16), "always a node, here of 4 devices"),
        (nested(z__stage=2, z__zero_hpz_partition_size=4), "no effect at stage 2"),
        (nested(z__zero_quantized_gradients=True), "no effect at stage 0"),
        (nested(z__zero_quantized_nontrainable_weights=True), "quantize_frozen"),
        (nested(z__offload_optimizer={"device": "cpu", "ratio": 0.3}), "all of the optimizer's"),
        (nested(z__stage=3, z__mics_shard_size=64), "does not suit a mesh of 2 x 4 devices"),
    ],
)
def test_a_warning_says_what_is_done_otherwise(content, message):
    with pytest.warns(UserWarning, match=message) as caught:
        config = load(content, optimizer=optax.sgd(1))
    assert config.zero.secondary_partition == ("always" in message)
    assert [x.filename for x in caught] == [__file__]


@pytest.mark.parametrize(
    "offload", [{"offload_param": {"device": "nvme"}}, {"cpu_offload_param": 1}]
)
def test_what_changes_only_memory_or_speed_loads_with_one_warning(offload):
    zero = {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": "/fast"}} | offload
    content = nested(
        autotuning__enabled=True, compile__deepcompile=True, hybrid_engine__enabled=True
    )
    content |= {ZERO: zero, "_comment": "Ours.", "comment": "", "log": {"every": 5}, "seed": 1}
    with pytest.warns(UserWarning, match="passed over: _comment, comment, log, seed.") as caught:
        config = load(content, optimizer=optax.adam(1))
    [lines] = [str(x.message).splitlines() for x in caught]
    for word in "autotuning", "compile", "hybrid_engine", "stay sharded", "goes to host memory":
        assert sum(word in line for line in lines) == 1
    assert config.zero == skipping(mesh_of(), min_shard_size=10**5)
    state = config.optimizer.init(config.zero.shard_params(np.ones(8, np.float32)))
    assert optax.tree.get(state, "mu").sharding.memory_kind == "pinned_host"


@pytest.mark.quick
@pytest.mark.parametrize(
    "content",
    [
        nested(steps_per_print=float("inf")),
        nested(steps_per_print="inf"),
        nested(z={"stage": 2, "offload_param": {"device": "cpu"}, "cpu_offload_param": True}),
        nested(
            z={"stage": 2, "overlap_comm": "true", "sub_group_size": "1e9", "reduce_scatter": 0}
        ),
        nested(fp16={"enabled": "false", "opt_level": "O2"}),
        nested(autotuning={"enabled": False, "fast": True}, compile={"deepcompile": False}),
        nested(pipeline={"stages": "auto", "partition": "best"}, sparse_attention={}),
        nested(data_efficiency={"enabled": True, "data_sampling": {"enabled": False}}),
        nested(weight_quantization={"enabled": False, "bits": 8}),
    ],
)
def test_what_does_nothing_loads_in_silence(tmp_path, content):
    (tmp_path / "ds.json").write_text(json.dumps(nested(z__stage=2) | content | {PARTS: 2}))
    for source in tmp_path / "ds.json", nested(z__stage=2) | content | {PARTS: 2}:
        assert load(source) == load(nested(z__stage=2) | {PARTS: 2})
