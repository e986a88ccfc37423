"""The user's own splits under `jit`: equal plans agree on them, and queries change none."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import P

import zeropp_jax as zpp
from helpers import assert_close, jitted, normal, one_device_step, own_mesh

MESH = own_mesh(node=2, local=2, model=2)
BOTH = "local", "node"
COLUMNS, ROWS = P(None, "model"), P("model")
SHARDED = {COLUMNS: P(BOTH, "model"), ROWS: P("model", BOTH)}
W, X = normal({"w": (256, 256)}, scale=0.06), normal((8, 256), seed=1)
UNKNOWN = r"cannot tell how w is split .* Rule\(spec=\)"


def loss(params, x):
    return jnp.mean(jnp.tanh(x @ params["w"]) ** 2)


def split(spec):
    return jax.device_put(W, jax.NamedSharding(MESH, spec))


def gradient_spec(zero):
    return jitted(zero, loss).lower(W, X).compile().output_shardings[1]["w"].spec


def stating(spec, **options):
    return zpp.Zero(MESH, rules=[zpp.Rule("w", spec=spec)], **options)


def test_a_rule_states_a_split_to_a_plan_that_has_seen_nothing():
    value, grads = jitted(stating(COLUMNS), loss)(split(COLUMNS), X)
    assert grads["w"].sharding.spec == SHARDED[COLUMNS]
    assert_close((value, grads), one_device_step(loss, W, X))


def test_a_rule_wins_everywhere_and_leaves_the_plan_as_it_was():
    zero = stating(COLUMNS)
    made = zero.shard_params(W), zero.shard_params(split(ROWS)), zero.init(lambda: W)
    moment = zero.shard_optimizer(optax.adam(0.1)).init(made[0])[0].mu
    for tree in (*made, moment, zero.abstract(split(ROWS))):
        assert tree["w"].sharding.spec == SHARDED[COLUMNS]
    assert zero == stating(COLUMNS)
    assert stating(COLUMNS, stage=0).shard_params(W)["w"].sharding.spec == COLUMNS


def test_a_rule_passes_over_optimizer_state_of_another_shape():
    zero, tx = stating(COLUMNS), optax.adafactor(0.1)
    params = zero.shard_params(W)
    sharded = zero.shard_optimizer(tx)
    got = jax.jit(sharded.update)(params, sharded.init(params), params)[0]
    assert_close(got, tx.update(W, tx.init(W), W)[0])


def test_a_copy_knows_what_its_plan_has_learned_and_a_new_plan_is_unequal():
    zero, new = zpp.Zero(MESH), zpp.Zero(MESH)
    assert zero == new
    zero.shard_params(split(COLUMNS))
    copy = dataclasses.replace(zero)
    assert (copy, hash(copy)) == (zero, hash(zero))
    assert gradient_spec(copy) == SHARDED[COLUMNS]
    assert zero != new
    with pytest.raises(ValueError, match=UNKNOWN):
        gradient_spec(new)


def test_a_plan_does_not_learn_from_its_copy():
    zero = zpp.Zero(MESH)
    zero.shard_params(split(COLUMNS))
    copy = dataclasses.replace(zero)
    copy.shard_optimizer(optax.adam(0.1)).init(split(ROWS))
    assert (gradient_spec(zero), gradient_spec(copy)) == (SHARDED[COLUMNS], SHARDED[ROWS])


def test_parameters_that_the_user_splits_after_init_keep_that_split():
    zero = zpp.Zero(MESH)
    params = jax.device_put(zero.init(lambda: W), jax.NamedSharding(MESH, COLUMNS))
    moment = zero.shard_optimizer(optax.adam(0.1)).init(params)[0].mu
    assert moment["w"].sharding.spec == gradient_spec(zero) == SHARDED[COLUMNS]


def test_describing_bare_shapes_first_hides_no_split_from_a_restored_run():
    zero = zpp.Zero(MESH)
    zero.abstract(jax.eval_shape(lambda: W))
    zero.abstract(split(COLUMNS))
    assert gradient_spec(zero) == SHARDED[COLUMNS]


@pytest.mark.parametrize("first", ["shard_params", "abstract"])
def test_queries_on_other_parameters_change_no_split(first):
    zero = zpp.Zero(MESH)
    getattr(zero, first)(split(COLUMNS))
    assert zero.abstract(split(ROWS))["w"].sharding.spec == SHARDED[ROWS]
    assert zero.report(loss, split(ROWS), X).leaves[0].spec == SHARDED[ROWS]
    assert gradient_spec(zero) == SHARDED[COLUMNS]


def test_queries_change_nothing_about_parameters_that_are_made_later():
    zero = zpp.Zero(MESH)
    zero.report(loss, split(ROWS), X)
    assert zero == zpp.Zero(MESH)
    zero.abstract(split(ROWS))
    assert zero.shard_params(W)["w"].sharding.spec == P(BOTH)
    assert gradient_spec(zero) == P(BOTH)


def test_two_splits_that_jit_could_not_tell_apart_are_refused():
    zero = zpp.Zero(MESH)
    zero.shard_params(split(COLUMNS))
    with pytest.raises(ValueError, match=r"w is split as .* same path and shape .* another Zero"):
        zero.shard_params(split(ROWS))
    assert gradient_spec(zero) == SHARDED[COLUMNS]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (P("modle"), r"spec=P.*'modle'.* your own axes of the mesh are \['model'\]"),
        (P(("model", "local")), "name only those"),
        (P("model", "model"), "each once"),
        (P(P.UNCONSTRAINED), "name only those"),
        (P(None, None, "model"), r"spec=.* of w, but its shape \(3, 8\) has too few dimensions"),
        (P("model"), r"shape \(3, 8\) .* the mesh .* does not divide them"),
        (("model",), "spec=.* a PartitionSpec"),
    ],
    ids=str,
)
def test_a_spec_that_cannot_hold_is_refused(spec, message):
    with pytest.raises(ValueError, match=message):
        stating(spec).shard_params(normal({"w": (3, 8)}))
