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
from sklearn.datasets import load_digits

import zeropp_jax as zpp
from job import find_mesh, own_rows, positive, run, say
from progress import Progress
from resnet import ResNet


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--recipe", choices=zpp.RECIPES, default="default", help="which codecs to use")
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

    def take(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return own_rows(images[rows]), own_rows(labels[rows])

    def loss_fn(variables: Any, batch: Any) -> tuple[jax.Array, Any]:
        logits, changed = model.apply(variables, batch[0], train=True, mutable="batch_stats")
        losses = optax.softmax_cross_entropy_with_integer_labels(jnp.float32(logits), batch[1])
        return losses.mean(), changed

    def accuracy(variables: Any, batch: Any) -> jax.Array:
        logits = model.apply(variables, batch[0], train=False)
        return jnp.mean(jnp.asarray(logits).argmax(-1) == batch[1])

    zero = zpp.Zero.from_recipe(mesh, args.recipe, compute_dtype=jnp.bfloat16, strict=True)
    tx = optax.adamw(optax.cosine_decay_schedule(3e-3, args.steps))
    trainer, init = (
        zero.trainer(loss_fn, tx, has_aux=True),
        functools.partial(model.init, train=False),
    )
    state = trainer.init(zero.init(init, jax.random.key(0), images[:1]))

    rows = 64 + -64 % mesh.size
    say(f"{trainer.audit(state, take(training[:rows]))}\n")  # BatchNorm's sums are unplanned.
    with Progress(0, args.steps) as progress:
        for _ in range(args.steps):
            state, metrics = trainer.step(state, take(rng.choice(training, rows)))
            progress.add(metrics)
    share = float(trainer.evaluate(state, take(held_out), fn=accuracy))
    say(f"Accuracy on {len(held_out)} held-out images: {share:.1%}")


if __name__ == "__main__":
    run(train, parse_arguments())
