"""Wrote the files beside it, with the code of commit 2bc2548. They are never written again.

    mkdir old && git archive 2bc2548 | tar -x -C old
    export PYTHONPATH=old:old/examples JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=8
    python tests/stored/v1/make.py

`checkpoints.tar.gz` has three of a manager's folders, each with step 2. In `run`, the example's
`Checkpoints` has saved AdamW. `optimizers` has an item of weights and state for each of `CONFIGS`.
`frozen` has an NNX model with an `Int8Weight`. The safetensors files are exports of those.
"""

import tarfile
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import zeropp_jax as zpp
from zeropp_jax._cli.main import main

STEPS, RATE, DECAY, BETAS, EPS = 2, 0.01, 0.1, [0.9, 0.99], 1e-6
SETTINGS = {"width": 16}
ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(RATE, 0, 10)))


def config(kind, **params):
    params |= {"lr": RATE, "weight_decay": DECAY}
    optimizer = {"type": kind, "params": params}
    return {"zero_optimization": {"stage": 3}, "gradient_clipping": 0, "optimizer": optimizer}


MOMENTS = {"betas": BETAS, "eps": EPS}
CONFIGS = {
    "adam": config("Adam", adam_w_mode=False, **MOMENTS),
    "adamw": config("AdamW", **MOMENTS),
    "lamb": config("Lamb", **MOMENTS),
    "lion": config("Lion", betas=BETAS),
    "adagrad": config("Adagrad", eps=EPS),
    "sgd": config("SGD", momentum=BETAS[0]),
    "clipped": config("AdamW", **MOMENTS) | {"gradient_clipping": 1.0},
    "bfloat16": config("AdamW", **MOMENTS) | {"bf16": {"enabled": True}},
    "checked": config("AdamW", **MOMENTS)
    | {"bf16": {"enabled": True, "check_grad_overflow": True}},
    "float16": config("AdamW", **MOMENTS)
    | {"fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 3}},
}


def values(seed, shape=(16, 8)):
    """The same under every version of NumPy, as a generator's numbers need not be."""
    count = np.prod(shape)
    return np.sin(np.arange(1, count + 1) * (seed + 1.7)).reshape(shape).astype(np.float32)


def tree(step):
    """Step 0 gives the first weights, and a later one its gradients."""
    return {"layer": {"w": values(step), "b": values(step + 0.5, (8,))}}


def stepped(tx, params, state, step):
    updates, state = jax.jit(tx.update)(tree(step), state, params)
    return optax.apply_updates(params, updates), state


def trained(zero, tx):
    params = zero.shard_params(tree(0))
    state = tx.init(params)
    for step in range(1, STEPS + 1):
        params, state = stepped(tx, params, state, step)
    return params, state


class Adapted(nnx.Module):
    def __init__(self):
        self.base, self.gain = nnx.Param(values(0, (16, 128))), nnx.Param(values(1, (128,)))

    def __call__(self, x):
        return x @ self.base[...] * self.gain[...]


TRAINABLE = nnx.PathContains("gain")


def save(folder, **items):
    with ocp.CheckpointManager(folder) as manager:
        saves = {name: ocp.args.StandardSave(item) for name, item in items.items()}
        manager.save(STEPS, args=ocp.args.Composite(**saves))


def anonymous(member):
    """Orbax's marker files are stored empty: they name the folder that they were written in."""
    if member.name.endswith("commit_success.txt"):
        member.size = 0
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def write(scratch, out):
    zero = zpp.Zero(zpp.make_mesh(local_size=2, devices=jax.devices()[:4]), min_shard_size=64)
    rng = np.random.default_rng(7)
    rng.bit_generator.advance(5)
    from checkpoints import Checkpoints  # That commit's.

    run = Checkpoints(scratch / "run", SETTINGS, rng)
    run.save(STEPS, *trained(zero, zero.shard_optimizer(ADAMW)))
    run.close()

    configs = {name: zpp.load_deepspeed_config(x, zero.mesh) for name, x in CONFIGS.items()}
    states = {name: trained(x.zero, x.optimizer) for name, x in configs.items()}
    save(scratch / "optimizers", **states)
    model = zero.quantize_frozen(zero.shard_params(Adapted()), TRAINABLE)
    save(scratch / "frozen", params=nnx.state(model))

    for name, dtype in [("run", "fp32"), ("run", "bf16"), ("frozen", "fp32")]:
        file = out / f"{name}-{dtype}.safetensors"
        assert main(["export", str(scratch / name), str(file), "--dtype", dtype]) == 0
    with tarfile.open(out / "checkpoints.tar.gz", "x:gz") as archive:
        for folder in sorted(scratch.iterdir()):
            archive.add(folder, folder.name, filter=anonymous)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch), Path(__file__).parent)
