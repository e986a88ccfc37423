"""ZeRO-1 in an ordinary data-parallel Optax loop: one line shards the optimizer's state."""

import jax
import jax.numpy as jnp
import optax

import zeropp_jax as zpp

jax.config.update("jax_num_cpu_devices", 8)  # Used only if there is no accelerator.
mesh = jax.make_mesh((jax.device_count(),), ("data",))
replicated, by_rows = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("data"))
params = jax.device_put(list(jax.random.normal(jax.random.key(0), (2, 256, 256)) / 16), replicated)

tx = optax.adamw(3e-3)
tx = zpp.Zero(mesh, stage=1, node_axis=None, local_axis="data").shard_optimizer(
    tx, replicate_updates=True
)
opt_state = tx.init(params)


def loss_fn(params: list[jax.Array], x: jax.Array) -> jax.Array:
    return jnp.mean((jnp.tanh(x @ params[0]) @ params[1] - jnp.sin(x)) ** 2)


@jax.jit
def step(params: list[jax.Array], opt_state: optax.OptState, x: jax.Array) -> tuple:
    loss, grads = jax.value_and_grad(loss_fn)(params, x)
    updates, opt_state = tx.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


for i, key in enumerate(jax.random.split(jax.random.key(1), 51)):
    x = jax.device_put(jax.random.normal(key, (32 * mesh.size, 256)), by_rows)
    params, opt_state, loss = step(params, opt_state, x)
    if i % 10 == 0:
        print(f"Step {i}: loss {loss:.4f}")

leaves = jax.tree.leaves(opt_state)
own, whole = sum(x.addressable_data(0).nbytes for x in leaves), sum(x.nbytes for x in leaves)
print(f"Each of {mesh.size} devices holds {own / whole:.1%} of the optimizer's state.")
