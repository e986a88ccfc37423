"""Trains a Linen ResNet with BatchNorm on scans of handwritten digits, with ZeRO++.

The images come with scikit-learn: "Optical Recognition of Handwritten Digits", collected and
labelled by E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
"""

import argparse
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training import train_state
from sklearn.datasets import load_digits
from tqdm import trange

import zeropp_jax as zpp
from job import find_mesh, own_rows, positive, run, say
from resnet import ResNet


class TrainState(train_state.TrainState):
    batch_stats: Any


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    gathering = [name for name, x in zpp.RECIPES.items() if "weight_differences" not in x]
    add("--recipe", choices=gathering, default="default", help="which codecs to use")
    add("--local-size", type=positive, help="devices in a node (default: those of a host)")
    add("--steps", type=positive, default=150, help="default: %(default)s")
    add("--widths", type=positive, nargs="+", default=[32, 64, 128], help="a block for each")
    return parser.parse_args()


def train(args: argparse.Namespace) -> None:
    mesh, rng = find_mesh(args.local_size), np.random.default_rng(0)
    digits = load_digits()
    images, labels = (digits.images[..., None] / 8 - 1).astype(jnp.bfloat16), digits.target
    held_out, training = np.split(rng.permutation(len(labels)), [320 + -320 % mesh.size])
    model = ResNet(args.widths)

    zero = zpp.Zero.from_recipe(mesh, args.recipe, compute_dtype=jnp.bfloat16, strict=True)
    tx = zero.shard_optimizer(optax.adamw(optax.cosine_decay_schedule(3e-3, args.steps)))
    variables = zero.init(functools.partial(model.init, train=False), jax.random.key(0), images[:1])
    state = TrainState.create(apply_fn=model.apply, tx=tx, **variables)

    def take(rows: np.ndarray) -> Any:
        return zero.shard_batch((own_rows(images[rows]), own_rows(labels[rows])))

    def loss_fn(params: Any, batch: Any, stats: Any) -> tuple[jax.Array, Any]:
        variables = {"params": params, "batch_stats": stats}
        logits, changed = model.apply(variables, batch[0], train=True, mutable="batch_stats")
        losses = optax.softmax_cross_entropy_with_integer_labels(jnp.float32(logits), batch[1])
        return losses.mean(), changed

    def accuracy(params: Any, batch: Any, stats: Any) -> jax.Array:
        logits = model.apply({"params": params, "batch_stats": stats}, batch[0], train=False)
        return jnp.mean(jnp.asarray(logits).argmax(-1) == batch[1])

    @jax.jit(donate_argnums=0, compiler_options=zero.compiler_options)
    def step(state: TrainState, batch: Any) -> tuple[TrainState, jax.Array]:
        gradient = zero.value_and_grad(loss_fn, has_aux=True)
        (loss, changed), grads = gradient(state.params, batch, state.batch_stats)
        return state.apply_gradients(grads=grads, **changed), loss

    rows = 64 + -64 % mesh.size
    say(f"{zero.audit(step, state, take(training[:rows]))}\n")  # BatchNorm's sums are unplanned.
    with trange(args.steps, unit="step", disable=jax.process_index() > 0) as progress:
        for _ in progress:
            state, loss = step(state, take(rng.choice(training, rows)))
            progress.set_postfix(loss=f"{float(loss):.3f}", refresh=False)
    evaluate = jax.jit(zero.wrap(accuracy), compiler_options=zero.compiler_options)
    share = float(evaluate(state.params, take(held_out), state.batch_stats))
    say(f"Accuracy on {len(held_out)} held-out images: {share:.1%}")


if __name__ == "__main__":
    run(train, parse_arguments())
