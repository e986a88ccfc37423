"""A ResNet with BatchNorm in ordinary, single-device Flax Linen."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax


class ResNet(nn.Module):
    """One residual block for each width. Each but the first halves the image."""

    widths: Sequence[int]
    classes: int = 10

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        conv = functools.partial(nn.Conv, kernel_size=(3, 3), use_bias=False)
        norm = functools.partial(nn.BatchNorm, use_running_average=not train, momentum=0.9)
        x = nn.relu(norm()(conv(self.widths[0])(x)))
        for i, width in enumerate(self.widths):
            stride = 2 if i else 1
            y = nn.relu(norm()(conv(width, strides=stride)(x)))
            y = norm()(conv(width)(y))
            if y.shape != x.shape:
                x = norm()(conv(width, kernel_size=(1, 1), strides=stride)(x))
            x = nn.relu(x + y)
        return nn.Dense(self.classes)(x.mean((1, 2)))
