"""A small training job, for the tests to launch and to repeat in their own process."""

import glob
import json
import os
import signal
import sys
import threading
import time
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
from safetensors.numpy import save_file

import zeropp_jax as zpp

STEPS, ROWS, WIDTH = 6, 24, 192
OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(1e-2, 0, 9))
)


def init(key):
    return {
        "w": jax.random.normal(key, (WIDTH, WIDTH)) / 14,
        "b": jnp.zeros(WIDTH),
        "s": jnp.ones(()),
    }


def loss_fn(params, x):
    weights = jnp.arange(1, ROWS + 1)[:, None] / ROWS  # So that the order of the rows matters.
    return jnp.mean(weights * (jnp.tanh(x @ params["w"] + params["b"]) * params["s"] - x) ** 2)


def batch(step):
    return np.random.default_rng(step).standard_normal((ROWS, WIDTH), np.float32)


def train(zero, folder=None, before_saving=lambda step: None):
    """The losses by step. It resumes from `folder`, and saves there every other step."""
    trainer, params = zero.trainer(loss_fn, OPTIMIZER), zero.init(init, jax.random.key(0))
    state, losses = trainer.restore(folder, params) if folder else trainer.init(params), {}
    for i in range(state.step + 1, STEPS + 1):
        rows = np.split(batch(i), jax.process_count())[jax.process_index()]
        state, metrics = trainer.step(state, rows)
        losses[i] = float(metrics["loss"])
        if folder and i in (2, 4):
            before_saving(i)
            trainer.save(folder, state)
    return losses


class Counter:
    """Data with a position of each process's own."""

    def __init__(self, at):
        self.at = at

    def get_state(self):
        return str(self.at).encode()

    def set_state(self, state):
        self.at = int(state.decode())


def ways_out(zero):
    """Evaluates uneven batches, saves each process's position, and exports."""
    rank, w = jax.process_index(), np.arange(64 * 8, dtype=np.float32).reshape(64, 8)
    trainer = zero.trainer(lambda p, x: (x @ p["w"]).sum(1), optax.sgd(0.1))
    state, data, rows = trainer.init({"w": w}), Counter(None), np.eye(64, dtype=np.float32)
    whole = jax.jit(lambda x: x, out_shardings=jax.NamedSharding(zero.mesh, jax.P()))
    sums = [
        np.asarray(whole(trainer.evaluate(state, np.split(rows[:total], [first])[rank]))).tolist()
        for first, total in [(4, 8), (3, 8), (2, 5), (1, 1)]
    ]
    trainer.save("positions", state, data=Counter(10 + rank))
    trainer.restore("positions", state, data=data)
    save_file({"w": 0 * w.T}, base := f"base{rank}.safetensors")

    def export(folder, convert):
        source = lambda _: ("w", convert)  # noqa: E731
        return refused(
            lambda: zero.save_safetensors(folder, state.params, base=base, source=source)
        )

    failures = export("doubled", lambda x: 2 * x.T), export("/dev/null/model", np.transpose)
    export("exported", np.transpose)
    return dict(sums=sums, position=data.at, failures=failures, files=os.listdir("exported"))


def differences(zero):
    """Losses with micro-batches and int2 differences, and what this node's copy ends as."""

    def mean_loss(params, x):
        return jnp.mean((jnp.tanh(x @ params["w"]) - x) ** 2)

    @jax.jit(compiler_options=zero.compiler_options)
    def step(params, copy, x):
        loss, grads = zero.value_and_grad(mean_loss, microbatches=3)(params, x, weight_copy=copy)
        params = jax.tree.map(jnp.subtract, params, grads)
        return params, zero.refresh_weight_copy(copy, params, bits=2), loss

    params, losses = zero.init(init, jax.random.key(0)), []
    copy = zero.init_weight_copy(params)
    for i in range(3):
        rows = np.split(batch(i), jax.process_count())[jax.process_index()]
        params, copy, loss = step(params, copy, zero.shard_batch(rows))
        losses.append(float(loss))
    return losses, [zlib.crc32(np.asarray(x.data)) for x in copy.values["w"].addressable_shards]


def refused(f, *args):
    try:
        f(*args)
    except ValueError as error:
        return str(error)


def placement(zero):
    """What becomes of each kind of array that one process holds."""
    rank, key = jax.process_index(), jax.random.key(0)
    whole = jax.jit(lambda x: x, out_shardings=jax.NamedSharding(zero.mesh, jax.P()))
    square = np.where(np.eye(8), np.nan, np.arange(64.0).reshape(8, 8))
    committed = jax.device_put(square, jax.local_devices()[1])
    params = zero.shard_params({"w": committed, "key": jax.random.key(5)})
    keys = zero.shard_batch(jax.random.split(jax.random.key(3), 8)[4 * rank : 4 * rank + 4])
    return {
        "nodes": [[device.process_index for device in node] for node in zero.mesh.devices],
        "shard": params["w"].addressable_shards[0].data.size,
        "params": np.array_equal(whole(params["w"]), square, equal_nan=True),
        "global batch": np.array_equal(
            whole(zero.shard_batch(params["w"])), square, equal_nan=True
        ),
        "keys": np.asarray(whole(jax.random.key_data(keys))).tolist(),
        "odd rows": np.asarray(whole(zero.shard_batch(np.arange(3) + 3 * rank))).tolist(),
        "odd rows in one node": refused(zpp.Zero(zpp.make_mesh(8)).shard_batch, np.ones(6)),
        "no rows": refused(zero.shard_batch, {"x": np.ones(4), "class weights": np.ones(3)}),
        "other params": refused(zero.shard_params, {"a": np.ones(8), "b": np.full(8, rank)}),
        "other keys": refused(zero.init, init, jax.random.key(rank)),
        "other seeds": refused(
            zero.init, lambda s: jax.random.normal(jax.random.key(s), (4,)), rank
        ),
        "other examples": refused(zero.init, jnp.zeros_like, np.full(4, rank)),
        "traced": jax.eval_shape(lambda: zero.init(init, key))["w"].shape
        + jax.jit(lambda: zero.shard_params(square))().shape,
        "pretrained": pretrained(zero),
        "other folders": refused(zpp.shared_folder, f"disk{rank}"),
        "other buckets": refused(zpp.shared_folder, f"gs://bucket/{rank}"),
        "no folder": refused(zpp.shared_folder, f"{os.devnull}/x" if rank else "disk0"),
    }


def pretrained(zero):
    """A file's weights, on a mesh with a tensor-parallel axis, where two devices share each row."""
    rank, w = jax.process_index(), np.arange(64 * 8, dtype=np.float32).reshape(64, 8)
    mesh = jax.sharding.Mesh(zero.mesh.devices.reshape(2, 2, 2), ("node", "local", "model"))
    zero, name = zpp.Zero(mesh, min_shard_size=0), f"weights{rank}.safetensors"
    save_file({"w": w}, name)
    split = jax.NamedSharding(mesh, jax.P(None, "model"))
    params = zero.load_safetensors(
        name, {"w": jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=split)}
    )
    batch = zero.shard_batch(np.eye(64, dtype=np.float32)[2 * rank : 2 * rank + 2])
    return float(jax.jit(zero.wrap(lambda p, x: (x @ p["w"]).sum()))(params, batch))


def die_before_committing(step):
    """SIGKILL once step 4's arrays are written, as Orbax is about to give the folder its name."""

    def hook(event, args):
        if event == "os.rename" and f"{os.sep}4.orbax-checkpoint-tmp" in str(args[0]):
            os.kill(os.getpid(), signal.SIGKILL)

    if step == 4:
        sys.addaudithook(hook)


def unlucky(zero):
    """Rank 1 dies inside step 4 of the first attempt, and inside step 4's save of the second."""
    attempt, rank = int(os.environ["ZEROPP_RESTART_COUNT"]), jax.process_index()

    trainer, data = zero.trainer(loss_fn, OPTIMIZER), Counter(1)
    state = trainer.restore("checkpoints", zero.init(init, jax.random.key(0)), data=data)
    while state.step < STEPS:
        rows = np.split(batch(data.at), jax.process_count())[rank]
        if (attempt, rank, state.step) == (0, 0, 3):
            time.sleep(100)  # So that rank 1 waits in the step's first collective.
        if (attempt, rank, state.step) == (0, 1, 3):
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGKILL)).start()
        state, metrics = trainer.step(state, rows)
        data.at += 1
        with open(f"losses{rank}", "a") as file:
            print(attempt, state.step, float(metrics["loss"]), file=file)
        if (attempt, rank, state.step) == (1, 1, 4):
            threading.Thread(target=die_once_written, args=(state.step,), daemon=True).start()
        if state.step % 2 == 0:
            trainer.save("checkpoints", state, data=data)


def die_once_written(step):
    """SIGKILL as soon as this process has begun to write its shards of a checkpoint."""
    while not glob.glob(f"checkpoints/{step}.orbax*/*/ocdbt.process_{jax.process_index()}"):
        time.sleep(0.001)
    os.kill(os.getpid(), signal.SIGKILL)


def main(task):
    zpp.initialize()
    zpp.initialize()
    zero = zpp.Zero.plus_plus(zpp.make_mesh())
    if task == "compare":
        result = placement(zero) | {"ZeRO++": train(zero), "ZeRO-3": train(zpp.Zero(zero.mesh))}
    elif task == "differences":
        result = differences(zero)
    elif task == "ways out":
        result = ways_out(zero)
    elif task == "unlucky":
        result = unlucky(zero)
    elif task == "vanish":
        for i in range(10**4):
            if i == 20 and jax.process_index() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            result = float(zero.shard_batch(np.ones(1)).sum())
    elif task == "fail":
        if jax.process_index() == 1:
            open("failing", "w").close()
            raise RuntimeError("out of data")
        result = train(zero)
    else:
        hooks = [die_before_committing] if task == "die" else []
        result = train(zero, "checkpoints", *hooks)
    with open(f"result{jax.process_index()}.json", "w") as file:
        json.dump(result, file)


if __name__ == "__main__":
    main(sys.argv[1])
