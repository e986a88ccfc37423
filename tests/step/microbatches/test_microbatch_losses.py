"""With no further argument, micro-batches give the whole batch's loss and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import zeropp_jax as zpp
from helpers import assert_close, jitted, mesh_of, normal, one_device_step, own_mesh

slow = pytest.mark.slow
ROWS, STEPS, WIDTH = 16, 4, 16  # As many classes as rows, so that no size tells them apart.
PARAMS = normal({"w": (WIDTH, WIDTH), "v": (WIDTH, WIDTH), "s": ()})
ONE_DEVICE = zpp.Zero(mesh_of("1x1"))


def make_batch():
    """Of every four rows the second is empty, and so is all of the last quarter."""
    rng = np.random.default_rng(0)
    mask = rng.random((ROWS, STEPS)) < np.linspace(0.3, 0.9, ROWS)[:, None]
    mask[1::4] = mask[12:] = False
    mask[0] = True
    x = normal((ROWS, STEPS, WIDTH), seed=1, scale=1)
    return {"x": x, "y": rng.integers(WIDTH, size=(ROWS, STEPS)), "m": mask, "n": np.int32(11)}


BATCH = make_batch()


def hidden(p, b):
    return jnp.tanh(b["x"] @ p["w"])


def entropies(h, v, y):
    return optax.softmax_cross_entropy_with_integer_labels(h @ v, y)


def losses(p, b):
    return entropies(hidden(p, b), p["v"], b["y"])


def masked_mean(p, b):
    return jnp.sum(losses(p, b) * b["m"]) / b["m"].sum()


def several_terms(p, b):
    z = jnp.mean(jax.nn.logsumexp(hidden(p, b), -1) ** 2, where=b["y"] > 7)
    penalty = jnp.sum(p["w"] ** 2) / len(b["x"])
    return masked_mean(p, b) + 0.1 * z + hidden(p, b).sum() / 100 + penalty + 3


def weighted_before_the_sum(p, b):
    return jnp.sum(losses(p, b) * (b["m"] / jnp.maximum(b["m"].sum(), 1)))


def balanced_classes(p, b):
    weights = 1 / (1 + jnp.bincount(b["y"].ravel(), length=WIDTH))
    return jnp.average(losses(p, b), weights=weights[b["y"]])


def mean_by_class(p, b):
    sums = jax.ops.segment_sum(losses(p, b).ravel(), b["y"].ravel(), WIDTH)
    return jnp.mean(sums / jnp.maximum(jax.nn.one_hot(b["y"], WIDTH).sum((0, 1)), 1))


def clipped_policy(p, b):
    reward = b["x"][..., 0]
    advantage, ratio = (reward - reward.mean()) / reward.std(), jnp.exp(3 - losses(p, b))
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage).mean()


def first_rows(arange):
    return lambda p, b: jnp.sum(losses(p, b).T * (arange(len(b["x"])) < b["n"])) / b["n"]


def flat_indices(p, b):
    logp = jax.nn.log_softmax(hidden(p, b)).reshape(-1, WIDTH)
    return -logp[jnp.arange(len(logp)), b["y"].ravel()] @ b["m"].ravel() / b["m"].sum()


def scanned(cut, wrapper=lambda f: f):
    def loss(p, b):
        def add(sums, chunk):
            h, y, m = chunk
            return (sums[0] + jnp.sum(entropies(h, p["v"], y) * m), sums[1] + m.sum()), None

        chunks = jax.tree.map(cut, (hidden(p, b), b["y"], b["m"]))
        (total, count), _ = lax.scan(wrapper(add), (0.0, 0), chunks)
        return total / count

    return loss


def by_step(x):
    return x.swapaxes(0, 1)


def by_pair(x):
    return x.reshape(-1, 2, *x.shape[2:])


def mean_at_each_step(p, b):
    def add(total, chunk):
        h, y, m = chunk
        return 0.9 * total + jnp.sum(entropies(h, p["v"], y) * m) / m.sum(), None

    return lax.scan(add, 1.0, jax.tree.map(by_step, (hidden(p, b), b["y"], b["m"])))[0]


def loop_over_rows(p, b):
    h, y, m = hidden(p, b), b["y"], b["m"]
    add = lambda i, total: total + entropies(h[i], p["v"], y[i]) @ m[i] / m.sum()  # noqa: E731
    return lax.fori_loop(0, len(h), add, 0.0)


def guarded(p, b):
    total, count = jnp.sum(losses(p, b) * b["m"]), b["m"].sum()
    return lax.cond(count > 0, lambda: total / count, lambda: 0.0)


def fused(reduce):
    def plain(h, y, m):
        return reduce(entropies(h, jnp.eye(WIDTH), y), m)

    f = jax.custom_vjp(plain)
    f.defvjp(lambda *a: (plain(*a), jax.grad(plain)(*a)), lambda d, g: (g * d, None, None))
    return lambda p, b: f(hidden(p, b), b["y"], b["m"])


def beside_a_metric(p, b):
    """The loss uses only one of the inner function's results."""
    total = jax.jit(lambda p, weights: (jnp.sum(losses(p, b) * weights), hidden(p, b).max()))
    return total(p, b["m"] / b["m"].sum())


def preference(p, b):
    both = {"x": jnp.concatenate([b["x"], -b["x"]]), "y": jnp.concatenate([b["y"]] * 2)}
    chosen, rejected = jnp.split(losses(p, both).sum(1), 2)
    return jax.nn.softplus(chosen - rejected).mean()


def compacted(p, b):
    (places,) = jnp.nonzero(b["m"].ravel(), size=b["m"].size)
    is_real = jnp.arange(b["m"].size) < b["m"].sum()
    return losses(p, b).ravel()[places] @ is_real / b["m"].sum()


def python_chunks(p, b):
    return sum(x.mean() for x in jnp.split(losses(p, b).ravel(), 2))


EXACT = {
    "masked mean": masked_mean,
    "mean": lambda p, b: losses(p, b).mean(),
    "sum": lambda p, b: losses(p, b).sum(),
    "several terms": several_terms,
    "weighted before the sum": weighted_before_the_sum,
    "learnt weight": lambda p, b: jnp.exp(-p["s"]) * masked_mean(p, b) + p["s"],
    "stacked terms": lambda p, b: jnp.stack([masked_mean(p, b), losses(p, b).sum()]).mean(),
    "mean of rows' means": lambda p, b: jnp.mean(
        jnp.sum(losses(p, b) * b["m"], 1) / jnp.maximum(b["m"].sum(1), 1), where=b["m"].any(1)
    ),
    "balanced classes": balanced_classes,
    "mean by class": mean_by_class,
    "clipped policy": clipped_policy,
    "scaled input": lambda p, b: masked_mean(p, b | {"x": b["x"] / jnp.abs(b["x"]).max()}),
    "first rows": first_rows(jnp.arange),
    "first rows in NumPy": first_rows(np.arange),
    "flat indices": flat_indices,
    "jit and remat": jax.jit(jax.checkpoint(masked_mean)),
    "scan over steps": scanned(by_step),
    "scan over tokens": scanned(by_pair, jax.checkpoint),
    "map over rows": lambda p, b: lax.map(lambda row: losses(p, b | row).sum(), {
        "x": b["x"], "y": b["y"]
    }).mean(),
    "mean at each step": mean_at_each_step,
    "loop over rows": loop_over_rows,
    "guarded": guarded,
    "preference": preference,
    "compacted": compacted,
    "chunks in Python": python_chunks,
    "without NaN": lambda p, b: jnp.nan_to_num(masked_mean(p, b)),
    "NumPy's weights": lambda p, b: losses(p, b).ravel() @ np.full(b["y"].size, 1 / b["y"].size),
    "branches": lambda p, b: lax.cond(b["n"] > 0, masked_mean, several_terms, p, b),
    "fused mean": fused(lambda x, m: x.mean()),
    "fused sum": lambda p, b: fused(lambda x, m: jnp.sum(x * m))(p, b) / b["m"].sum(),
}  # fmt: skip
FAST = ["masked mean", "sum", "several terms", "clipped policy", "scan over tokens", "fused mean"]


def check(zero, loss, *args, count=4, want=None):
    got = jitted(zero, loss, microbatches=count)(zero.shard_params(PARAMS), *args)
    assert_close(jax.device_get(got), want or one_device_step(loss, PARAMS, *args))


@pytest.mark.filterwarnings("ignore::zeropp_jax.FallbackWarning")  # Two tokens are too few.
@pytest.mark.parametrize("name", [x if x in FAST else pytest.param(x, marks=slow) for x in EXACT])
def test_a_loss_on_four_devices(name):
    zero = zpp.Zero(mesh_of("2x2"), secondary_partition=True, min_shard_size=64)
    check(zero, EXACT[name], zero.shard_batch(BATCH))


@slow
@pytest.mark.parametrize("name", EXACT)
def test_a_loss_with_one_row_in_a_micro_batch(name):
    """JAX traces other operations for a dimension of one."""
    check(ONE_DEVICE, EXACT[name], BATCH, count=ROWS)


@slow
@pytest.mark.parametrize("name", ["several terms", "first rows", "mean at each step"])
def test_a_loss_on_explicit_axes(name):
    zero = zpp.Zero(own_mesh(True, node=2, local=2), min_shard_size=64, overlap=True)
    want = one_device_step(EXACT[name], PARAMS, BATCH)
    with jax.set_mesh(zero.mesh):
        check(zero, EXACT[name], zero.shard_batch(BATCH), want=want)


@pytest.mark.parametrize("combine", [lax.reduce_or, lambda x, dims: ~lax.reduce_and(~x, dims)])
def test_a_bitwise_reduction_of_integers_over_the_rows(combine):
    def loss(p, b):
        return losses(p, b).mean() / combine(b["y"][:, 0], (0,))

    check(ONE_DEVICE, loss, BATCH)


def test_a_result_that_only_aux_uses_changes_nothing():
    (value, _), gradients = jitted(ONE_DEVICE, beside_a_metric, has_aux=True, microbatches=4)(
        PARAMS, BATCH
    )
    assert_close((value, gradients), one_device_step(masked_mean, PARAMS, BATCH))


def test_groups_of_rows_must_stay_in_one_micro_batch():
    def loss(p, b):
        groups = losses(p, b).sum(1).reshape(-1, 4)
        return jnp.mean((groups - groups.mean(1, keepdims=True)) ** 2)

    check(ONE_DEVICE, loss, BATCH)
    with pytest.raises(ValueError, match="goes through reshape"):
        check(zpp.Zero(mesh_of("2x2")), loss, BATCH, count=2)


def test_a_queue_as_long_as_the_batch_is_not_split_and_flat_labels_are():
    def loss(p, x, labels, queue):
        h = jnp.tanh(x @ p["w"])
        logits = h.reshape(-1, WIDTH) @ queue.T
        value = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        return value, jnp.concatenate([h[:, 0], queue])[:ROWS]

    arguments = PARAMS, BATCH["x"], BATCH["y"].ravel(), normal((ROWS, WIDTH), seed=2)
    (value, _), gradients = jitted(ONE_DEVICE, loss, has_aux=True, microbatches=4)(*arguments)
    (want, _), want_gradients = one_device_step(loss, *arguments, has_aux=True)
    assert_close((value, gradients), (want, want_gradients))


def test_a_mean_in_the_user_s_own_shard_map():
    zero, axes = zpp.Zero(mesh_of("2x2")), ("node", "local")
    mean = jax.shard_map(
        lambda x: lax.pmean(x.mean(), axes), mesh=zero.mesh, in_specs=jax.P(axes), out_specs=jax.P()
    )
    want = one_device_step(EXACT["mean"], PARAMS, BATCH)
    check(zero, lambda p, b: mean(losses(p, b)), BATCH, want=want)


def test_arguments_beside_the_batch_are_split_if_they_have_rows():
    def loss(p, x, labels, class_weights, *, extra):
        logp = jax.nn.log_softmax(x @ p["w"] @ extra["teacher"])
        picked = logp[jnp.arange(len(labels)), labels]
        return -jnp.average(picked, weights=class_weights[labels] * extra["weights"])

    x, labels, rng = BATCH["x"][:, 0], BATCH["y"][:, 0], np.random.default_rng(0)
    by_class, by_row = rng.random((2, ROWS), np.float32)
    extra = {"teacher": normal((WIDTH, WIDTH)), "weights": by_row}
    want = one_device_step(lambda p: loss(p, x, labels, by_class, extra=extra), PARAMS)
    step = jitted(zpp.Zero(mesh_of("2x2")), loss, microbatches=2)
    assert_close(step(PARAMS, x, labels, by_class, extra=extra), want)


def contrastive(p, b):
    h = hidden(p, b)
    logits = h[:, 0] @ h[:, 1].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(h))).mean()


def balance(p, b):
    gates, m = jax.nn.softmax(hidden(p, b)), b["m"][..., None]
    load, importance = (jnp.sum(x * m, (0, 1)) / m.sum() for x in (gates > 0.07, gates))
    return jnp.sum(load * importance)


def spread(p, b):
    importance = jnp.sum(jax.nn.softmax(hidden(p, b)) * b["m"][..., None], (0, 1))
    return importance.std() / importance.mean() - importance @ jnp.log(importance) / 100


def quarters(batch):
    return [{k: x[i : i + 4] if x.ndim else x for k, x in batch.items()} for i in range(0, ROWS, 4)]


@pytest.mark.parametrize(("mixed", "parts"), [(contrastive, 4), (balance, 3), (spread, 3)])
def test_what_mixes_rows_is_averaged_beside_an_exact_term(mixed, parts):
    """The last part is empty, and has no balance."""

    def truth(p):
        return masked_mean(p, BATCH) + sum(mixed(p, b) for b in quarters(BATCH)[:parts]) / 4

    want = one_device_step(truth, PARAMS)
    check(ONE_DEVICE, lambda p, b: masked_mean(p, b) + mixed(p, b), BATCH, want=want)


@pytest.mark.parametrize("first", [False, pytest.param(True, marks=slow)])
def test_batch_statistics_are_a_micro_batch_s_and_the_mean_is_the_whole_batch_s(first):
    def total(p, b):
        x = b["x"] if first else hidden(p, b)
        x = (x - x.mean((0, 1))) / x.std((0, 1))
        return jnp.sum(entropies(x, p["v"], b["y"]) * b["m"])

    truth = lambda p: sum(total(p, b) for b in quarters(BATCH)) / BATCH["m"].sum()  # noqa: E731
    want = one_device_step(truth, PARAMS)
    check(ONE_DEVICE, lambda p, b: total(p, b) / b["m"].sum(), BATCH, want=want)


@pytest.mark.parametrize("source", ["seed", "nnx"])
def test_a_random_mask_is_counted_as_it_is_drawn(source, capsys):
    @jax.jit
    def announce(p):
        jax.debug.print("drawn {}", p["s"])
        return p

    def loss(p, b, seed):
        key = seed.mask() if source == "nnx" else jax.random.key(seed)
        mask = jax.random.bernoulli(key, 0.4, b["y"].shape)
        return masked_mean(announce(p), b | {"m": mask}), mask

    step = nnx.jit(ONE_DEVICE.value_and_grad(loss, has_aux=True, microbatches=4))
    (value, masks), gradients = step(PARAMS, BATCH, nnx.Rngs(0) if source == "nnx" else 5)
    want = one_device_step(masked_mean, PARAMS, BATCH | {"m": masks.reshape(ROWS, STEPS)})
    assert_close((value, gradients), want)
    assert len(np.unique(masks.reshape(4, -1), axis=0)) == 4
    jax.effects_barrier()
    assert capsys.readouterr().out.count("drawn") == 4


LABELS = BATCH["y"][:, 0]
ON_DEVICE = jnp.asarray(LABELS)


def picked(labels):
    def loss(p, b):
        y = labels(len(b["x"]))
        return jnp.mean(hidden(p, b)[jnp.arange(len(y)), 0, y])

    return loss


@pytest.mark.quick
@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda p, b: jnp.sqrt(losses(p, b).mean()), r"goes through sqrt at .*losses.py"),
        (lambda p, b: losses(p, b).max(), "goes through reduce_max"),
        (lambda p, b: losses(p, b)[:13].mean(), "goes through"),
        (lambda p, b: losses(p, b)[:-1].mean(), "goes through slice"),
        (lambda p, b: jnp.subtract(*jnp.split(losses(p, b), 2)).sum(), "goes through split"),
        (lambda p, b: losses(p, b)[b["y"][:, 0]].mean(), "goes through gather"),
        (lambda p, b: losses(p, b).at[:2].set(0).mean(), "goes through scatter"),
        (lambda p, b: losses(p, b).sum(1) @ p["v"].ravel()[: len(b["x"])], "goes through slice"),
        (lambda p, b: jnp.median(losses(p, b)), "goes through median at"),
        (lambda p, b: losses(p, b).ravel() @ (jnp.arange(b["y"].size) < b["n"]), "goes through lt"),
        (lambda p, b: fused(lambda x, m: x / m.sum())(p, b).sum(), "goes through custom_vjp_call"),
        (lambda p, b: jnp.mean(losses(p, b), where=losses(p, b) > 3), "goes through div"),
        (lambda p, b: jnp.exp(losses(p, b)[0]).mean(), "goes through slice"),
        (lambda p, b: sum(x.sum() for x in losses(p, b)), "cannot give the whole batch's loss"),
        (fused(lambda x, m: jnp.sum(x * m) / m.sum()), "goes through custom_vjp_call"),
        (picked(lambda n: LABELS), r"closes over an array of int\d+\[16\]"),
        (picked(lambda n: LABELS[:n]), "closes over"),
        (picked(lambda n: ON_DEVICE[:n]), "closes over"),
        (lambda p, b: jnp.mean(losses(p, b) * BATCH["m"]), "closes over"),
        (lambda p, b: losses(p, b).reshape(ROWS * STEPS).mean(), "not on one of 4 microbatches"),
        (lambda p, b: losses(p, b).reshape(4 * STEPS).mean(), "not on the whole batch of 16"),
    ],
)
def test_a_loss_that_cannot_be_read_is_refused(loss, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(ONE_DEVICE.value_and_grad(loss, microbatches=4), PARAMS, BATCH)


@pytest.mark.parametrize(
    "loss",
    [
        lambda p, b: jnp.sqrt(losses(p, b).mean()),
        lambda p, b: losses(p, b).reshape(4 * STEPS).sum(),
    ],
)
def test_microbatch_weight_wins(loss):
    weights = [b["m"].sum() / BATCH["m"].sum() for b in quarters(BATCH)]
    truth = lambda p: sum(w * loss(p, b) for w, b in zip(weights, quarters(BATCH), strict=True))  # noqa: E731
    step = jitted(ONE_DEVICE, loss, microbatches=4, microbatch_weight=lambda b: b["m"].sum())
    assert_close(step(PARAMS, BATCH), one_device_step(truth, PARAMS))
    assert ONE_DEVICE.report(loss, PARAMS, BATCH, microbatches=4).microbatches == 4
