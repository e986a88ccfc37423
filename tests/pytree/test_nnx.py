"""NNX modules train as they do on one device, and keep what a step changes in them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import zeropp_jax as zpp
from helpers import assert_close, mesh_of, normal, own_mesh

X = normal((24, 16), scale=1)


class Count(nnx.Variable):
    pass


class Net(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(16, 16, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.last = nnx.Linear(16, 16, rngs=rngs)
        self.last.kernel = self.first.kernel
        self.calls = Count(jnp.zeros(()))

    def __call__(self, x):
        self.calls[...] += 1
        return self.last(self.dropout(nnx.gelu(self.norm(self.first(x)))))


def loss_fn(model, x, rngs):
    return jnp.mean((model(x) - jnp.sin(x) + 0.1 * rngs.normal(x.shape)) ** 2)


def arrays(tree):
    def data(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    return jax.device_get(jax.tree.map(data, nnx.state(tree)))


def train(model, tx, gradient, x):
    optimizer, rngs = nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.Rngs(1)

    @nnx.jit
    def step(model, optimizer, x, rngs):
        loss, grads = gradient(model, x, rngs)
        optimizer.update(model, grads)
        return loss

    return [step(model, optimizer, x, rngs) for _ in range(3)], model, optimizer, rngs


@pytest.mark.parametrize(
    ("mesh", "way"),
    [("2x4", "value_and_grad"), ("2x4", "wrap"), ("1x1", "value_and_grad"), ("explicit", "wrap")],
)
def test_batch_norm_dropout_tied_weights_and_the_optimizer(mesh, way):
    mesh = own_mesh(node=2, local=4, explicit=True) if mesh == "explicit" else mesh_of(mesh)
    zero, tx = zpp.Zero(mesh, min_shard_size=64, strict=True), optax.adam(0.01)
    gradient = (
        nnx.value_and_grad(zero.wrap(loss_fn)) if way == "wrap" else zero.value_and_grad(loss_fn)
    )
    model = zero.init(Net, nnx.Rngs(0))
    losses, *got = train(model, zero.shard_optimizer(tx), gradient, zero.shard_batch(X))
    want_losses, *want = train(Net(nnx.Rngs(0)), tx, nnx.value_and_grad(loss_fn), X)
    assert_close(losses, want_losses)
    assert_close(arrays(got), arrays(want))
    assert model.last.kernel is model.first.kernel
    assert model.calls[...] == 3
    for x in (model.first.kernel, got[1].opt_state[0].mu["first"]["kernel"], model.norm.mean):
        assert x[...].addressable_shards[0].data.size == x[...].size // mesh.size


def test_init_and_shard_params_give_the_same_module_and_advance_rngs():
    zero, rngs, plain_rngs = zpp.Zero(mesh_of()), nnx.Rngs(0), nnx.Rngs(0)
    plain = Net(plain_rngs)
    for model in (zero.init(Net, rngs=rngs), zero.shard_params(plain)):
        assert nnx.graphdef(model) == nnx.graphdef(plain)
        assert_close(arrays(model), arrays(plain))
        assert model.first.kernel[...].addressable_shards[0].data.size == 16 * 16 // 8
    assert_close(arrays(rngs), arrays(plain_rngs))
    assert plain.first.kernel[...].sharding.num_devices == 1
    abstract = zero.abstract(plain)
    assert abstract.last.kernel is abstract.first.kernel


@pytest.mark.parametrize("mesh", ["2x4", "1x1"])
def test_state_is_not_rounded_to_the_compute_dtype_nor_are_masters(mesh):
    def loss(layers, x):
        apply = nnx.remat(lambda x, layer: layer(x).astype(x.dtype))
        return nnx.scan(apply, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, layers).sum()

    zero = zpp.Zero.plus_plus(
        mesh_of(mesh), compute_dtype=jnp.bfloat16, min_shard_size=64, strict=True
    )
    layers = zero.init(
        nnx.vmap(lambda key: Net(nnx.Rngs(key))), jax.random.split(jax.random.key(0))
    )
    layers.calls[...] = jnp.full(2, 1000.0)
    before = arrays(nnx.state(layers, nnx.Param))
    _, grads = nnx.jit(zero.value_and_grad(loss))(layers, X)
    assert_close(arrays(nnx.state(layers, nnx.Param)), before, 0)
    assert jax.tree.structure(grads) == jax.tree.structure(before)
    assert layers.calls[...].tolist() == [1001, 1001]
    assert layers.norm.mean[...].dtype == jnp.float32
    assert np.all(layers.norm.mean[...] != 0)
    assert layers.dropout.rngs.count[...].tolist() == [1, 1]


@pytest.mark.parametrize("axis", [None, 1])
def test_nnx_scan_over_another_axis_or_with_shared_layers(axis):
    def loss(layer, x):
        apply = nnx.remat(lambda x, layer: jnp.tanh(layer(x)))
        scan = nnx.scan(apply, in_axes=(nnx.Carry, axis), out_axes=nnx.Carry, length=3)
        return jnp.mean(scan(scan(x, layer), layer) ** 2)

    layer = nnx.Linear(16, 16, rngs=nnx.Rngs(0))
    if axis:
        layer = jax.tree.map(lambda w: jnp.stack([w, -w, 2 * w], axis), layer)
    zero = zpp.Zero(mesh_of(), min_shard_size=0, strict=True)
    got = nnx.jit(zero.value_and_grad(loss))(zero.shard_params(layer), X)
    assert_close(got, nnx.jit(nnx.value_and_grad(loss))(layer, X))


def test_sown_values_metrics_and_several_modules_without_jit():
    def loss(models, x, metric):
        student, teacher = models
        y = student(x)
        student.sow(nnx.Intermediate, "outputs", y)
        metric.update(values=y)
        return jnp.mean((y - teacher(x)) ** 2)

    zero, metric = zpp.Zero(mesh_of(), min_shard_size=0, strict=True), nnx.metrics.Average()
    plain = [nnx.Linear(16, 16, rngs=nnx.Rngs(seed)) for seed in (0, 1)]
    models = zero.shard_params(plain)
    _, grads = zero.value_and_grad(loss, trainable=[True, False])(models, X, metric)
    assert_close(models[0].outputs.get_value(), (plain[0](X),))
    assert_close(metric.compute(), plain[0](X).mean())
    assert_close(grads[0], nnx.grad(lambda m: jnp.mean((m(X) - plain[1](X)) ** 2))(plain[0]))
    assert not grads[1]


def test_a_large_buffer_is_sent_as_it_is_and_a_cache_stays_with_its_rows():
    class Model(nnx.Module):
        def __init__(self):
            self.table = nnx.Variable(jnp.asarray(normal((16, 2048))))
            self.last = nnx.Cache(jnp.zeros((24, 2048)))

    def f(model, x):
        model.last[...] += x @ model.table

    zero = zpp.Zero.plus_plus(mesh_of(), compute_dtype=jnp.bfloat16, strict=True)
    model = zero.init(Model)
    assert [(x.path, x.status) for x in zero.report(lambda *a: f(*a) or 0.0, model, X).leaves] == [
        ("table", "uncompressed")
    ]
    nnx.jit(zero.wrap(f))(model, zero.shard_batch(X))
    assert_close(model.last[...], X @ normal((16, 2048)))


@pytest.mark.parametrize("mesh", ["2x4", "1x1"])
def test_a_change_that_cannot_be_kept_is_refused(mesh):
    def clips(model, x):
        model.first.kernel[...] = model.first.kernel[...].clip(-0.1, 0.1)

    zero, model = zpp.Zero(mesh_of(mesh), compute_dtype=jnp.bfloat16), Net(nnx.Rngs(0))
    before = arrays(model)
    with pytest.raises(ValueError, match="changed the parameter first/kernel"):
        zero.wrap(clips)(model, X)
    with pytest.raises(ValueError, match=r"not a Variable, as model\.train"):
        zero.wrap(lambda model, x: model.eval())(model, X)
    with pytest.raises(Exception, match="trace level"):
        jax.jit(lambda x: zero.wrap(Net.__call__)(model, x))(X)
    assert_close(arrays(model), before, 0)


@pytest.mark.parametrize("norm", [nnx.WeightNorm, nnx.SpectralNorm])
def test_a_layer_that_sets_its_own_weights_sets_the_masters(norm):
    def make():
        return norm(nnx.Linear(16, 16, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))

    def loss(model, x):
        return jnp.mean(jnp.sin(1 + model(x)))

    zero, plain = zpp.Zero(mesh_of()), make()
    model = zero.init(make)
    got = nnx.jit(zero.value_and_grad(loss))(model, X)
    assert_close(got, nnx.jit(nnx.value_and_grad(loss))(plain, X))
    assert_close(arrays(model), arrays(plain))


def test_a_module_falls_back_in_nnx_shard_map_and_keeps_its_masters():
    def loss(model, x):
        rows = jax.P(("node", "local"))
        specs = dict(mesh=zero.mesh, in_specs=(jax.P(), rows), out_specs=rows)
        return nnx.shard_map(lambda model, x: model(x), **specs)(model, x).sum()

    zero = zpp.Zero(mesh_of(), compute_dtype=jnp.bfloat16, min_shard_size=64)
    model = zero.init(lambda: nnx.Linear(16, 16, rngs=nnx.Rngs(0)))
    before = arrays(model)
    with pytest.warns(zpp.FallbackWarning, match="kernel in shard_map"):
        _, grads = nnx.jit(zero.value_and_grad(loss))(model, X)
    assert_close(grads["kernel"][...], np.tile(X.sum(0)[:, None], 16), 0.02)
    assert_close(arrays(model), before, 0)


def test_array_attributes_python_numbers_and_state_that_grows():
    class Model(nnx.Module):
        def __init__(self):
            self.table, self.gain = jnp.arange(16.0), nnx.Param(2.0)

    def loss(model, x):
        model.sow(nnx.Intermediate, "means", x.mean())
        return model.gain * jnp.sum(x * model.table)

    zero = zpp.Zero(mesh_of())
    for model in zero.init(Model), Model():
        for _ in range(2):
            _, grads = zero.value_and_grad(loss)(model, X)
        assert_close(grads["gain"][...], np.sum(X * np.arange(16, dtype=np.float32)))
        assert len(model.means.get_value()) == 2


def test_statistics_in_a_split_state_are_not_rounded():
    def loss(state, x):
        model = nnx.merge(graph, state, copy=True)
        return model(x).sum(), nnx.state(model, nnx.BatchStat)

    graph, state = nnx.split(nnx.BatchNorm(16, momentum=0.999, rngs=nnx.Rngs(0)))
    zero = zpp.Zero(mesh_of(), compute_dtype=jnp.bfloat16)
    (_, stats), _ = jax.jit(zero.value_and_grad(loss, has_aux=True, trainable=nnx.Param))(state, X)
    assert_close(stats, loss(state, X)[1])


def test_modules_among_other_arguments_stay_sharded():
    def loss(student, x, teacher):
        return jnp.mean((student(x) - nnx.remat(lambda m, x: m(x))(teacher, x)) ** 2)

    def reset(model, key):
        model.kernel[...] = jax.random.normal(key, (16, 16))

    zero = zpp.Zero(own_mesh(True, node=2, local=4))
    student, teacher = (zero.shard_params(nnx.Linear(16, 16, rngs=nnx.Rngs(i))) for i in (0, 1))
    nnx.jit(zero.value_and_grad(loss))(student, X, teacher)
    zero.init(reset, student, jax.random.key(0))
    assert_close(student.kernel.get_value(), jax.random.normal(jax.random.key(0), (16, 16)))
    for model in student, teacher:
        assert model.kernel.get_value().addressable_shards[0].data.size == 16 * 16 // 8


def test_a_module_as_a_plain_pytree_with_optax():
    def step(model, tx, loss):
        grads = jax.grad(loss)(model, X)
        return optax.apply_updates(model, tx.update(grads, tx.init(model), model)[0])

    def loss(model, x):
        return jnp.mean(model(x) ** 2)

    zero, tx, model = zpp.Zero(mesh_of()), optax.adam(0.1), nnx.Linear(16, 16, rngs=nnx.Rngs(0))
    got = jax.jit(lambda m: step(m, zero.shard_optimizer(tx), zero.wrap(loss)))(model)
    assert_close(arrays(got), arrays(step(model, tx, loss)))


@pytest.mark.parametrize("kind", ["ref", "hijax"])
def test_variables_that_are_references_are_refused(kind):
    def make():
        return nnx.Dict(w=nnx.Param(jnp.ones((16, 16)), **{kind: True}))

    zero = zpp.Zero(mesh_of())
    for use in (lambda: zero.init(make), lambda: zero.shard_params(make())):
        with pytest.raises(ValueError, match="w is a mutable reference"):
            use()


def test_a_split_model_trains():
    def loss(state, x):
        return jnp.mean(nnx.merge(graph, state)(x) ** 2)

    zero = zpp.Zero(mesh_of(), min_shard_size=0, strict=True)
    graph, state = nnx.split(nnx.Linear(16, 32, rngs=nnx.Rngs(0)))
    got = jax.jit(zero.value_and_grad(loss))(zero.shard_params(state), X)
    assert_close(got, jax.value_and_grad(loss)(state, X))
