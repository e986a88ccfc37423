"""Random small programs that mix weights with a batch in many ways."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# A primitive that nobody knows. It keeps the shape, but mixes along the first dimension.
mystery = Primitive("mystery")
mystery.def_abstract_eval(lambda x: x)
mlir.register_lowering(mystery, mlir.lower_fun(lambda x: x - x.mean(0), multiple_results=False))
ad.deflinear2(mystery, lambda cotangent, _: [mystery.bind(cotangent)])
batching.primitive_batchers[mystery] = lambda xs, dims: (
    mystery.bind(jnp.moveaxis(xs[0], dims[0], -1)),
    xs[0].ndim - 1,
)


@jax.custom_vjp
def squashed_gradient(x):
    return x


squashed_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.tanh(50 * g) / 50,))


class Builder:
    """Draws one program. A weight is a function of the parameters, and a layer one of `(p, x)`.

    Attributes:
      seen: The norm of each weight that the program's callbacks have been given.
      offered: The operations that there were to choose from, each as its group and its position.
      used: Those that are in the program.
    """

    def __init__(self, seed, devices):
        self.rng = np.random.default_rng(seed)
        self.rows = devices * self.pick(1, 2)
        self.steps = self.pick(1, 3, devices, self.rows)
        self.width = self.pick(3, 4, devices, self.rows)
        self.params, self.seen, self.offered, self.used = [], [], set(), set()
        self.effects = np.random.default_rng([seed, 1])  # The arithmetic does not depend on it.

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def note(self, group, options, chosen):
        self.offered |= {(group, options.index(x)) for x in options}
        self.used.add((group, options.index(chosen)))
        return chosen

    def operation(self, group, *options):
        return self.note(group, options, self.pick(*options))

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def leaf(self, shape):
        same = [i for i, x in enumerate(self.params) if x.shape == shape]
        if not same or self.pick(True, True, False):
            same = [len(self.params)]
            self.params.append(0.5 * self.normal(*shape))
        i = self.pick(*same)
        return lambda p: p[i]

    def weight(self, shape, depth=2):
        w = self.expression(shape, depth)
        if not self.note("callback", [False, True], self.effects.random() <= 0.15):
            return w

        def watched(p):
            value = w(p)
            jax.debug.callback(lambda x: self.seen.append(np.linalg.norm(np.ravel(x))), value)
            return value

        return watched

    def expression(self, shape, depth):
        if depth == 0 or self.pick(True, False, False, False):
            return self.leaf(shape)
        dim, n = self.rng.integers(len(shape)), self.pick(2, 3)
        size, i, constant = shape[dim], self.pick(0, 1, -1), self.normal(*shape)
        order = self.rng.permutation(len(shape))

        def changed(*sizes):
            return (*shape[:dim], *sizes, *shape[dim + 1 :])

        more = (*shape[:dim], n, *shape[dim:])
        unaries = jnp.sin, jax.nn.softplus, mystery.bind, squashed_gradient
        f, *shapes = self.operation(
            "expression",
            (self.pick(*unaries), shape),
            (lambda w: w * constant, shape),
            (lambda w: w / (1 + jnp.sum(w * w, dim, keepdims=True)), shape),
            (lambda w: w + 0.1 * jnp.mean(w**2), shape),
            (lambda w, v: w * lax.stop_gradient(v) + v, shape, shape),
            (lambda w: jnp.flip(w, dim), shape),
            (lambda w: jnp.cumsum(w, dim) / size, shape),
            (lambda w: jnp.sort(w, dim), shape),
            (lambda w: w.transpose(np.argsort(order)), tuple(shape[d] for d in order)),
            (lambda w: w.reshape(shape), self.pick(changed(1, size), shape[::-1])),
            (lambda w: w.mean(dim), more),
            (lambda w: w[(slice(None),) * dim + (i,)], more),
            (lambda w: jnp.unstack(w, axis=dim)[i], more),
            (lambda w: jnp.split(w, n, dim)[i], changed(n * size)),
            (lambda w: lax.slice_in_dim(w, 1, None, 2, dim), changed(2 * size + 1)),
            (lambda w: lax.dynamic_slice_in_dim(w, jnp.int32(n - 1), size, dim), changed(size + 2)),
            (lambda w: jnp.take(w, np.arange(size) % n, dim), changed(n)),
            (lambda w: jnp.broadcast_to(w, shape), changed(1)),
            (lambda w: jnp.tile(w, np.floor_divide(shape, changed(1))), changed(1)),
            (lambda w, v: jnp.concatenate([w, v], dim), changed(size // 2), changed(-(-size // 2))),
            (lambda w, v: jnp.stack([w, v], dim).sum(dim), shape, shape),
            (lambda w, v: w @ v / n, (*shape[:-1], n), (*shape[:-2], n, shape[-1])),
            (lambda w: jax.checkpoint(lambda w: w)(w), shape),
        )
        if f in unaries:
            self.note("unary", unaries, f)
        parts = [self.weight(x, depth - 1) if 0 not in x else self.leaf(x) for x in shapes]
        return lambda p: f(*(part(p) for part in parts))

    def products(self):
        """Lists functions of an activation `(rows, steps, width)` and a square weight."""
        width, middle = self.width, self.rows * self.steps // 3
        groups = np.array([middle, 1, middle], np.int32)
        return (
            lambda x, w: x @ w,
            lambda x, w: (x.reshape(-1, width) @ w).reshape(x.shape),
            lambda x, w: (x.swapaxes(0, 1).reshape(-1, width) @ w).reshape(x.shape),
            lambda x, w: jnp.einsum("oi,bti->tob", w, x).transpose(2, 0, 1),
            jax.vmap(lambda x, w: x @ w, (0, None)),
            lambda x, w: x @ w @ w.T,
            lambda x, w: x * w[0] + w[:, -1],
            lambda x, w: x * w[jnp.arange(x.size // width).reshape(x.shape[:2]) % width],
            lambda x, w: lax.conv_general_dilated(
                x, w[None], (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
            ),
            lambda x, w: lax.ragged_dot(
                x.reshape(-1, width), jnp.stack([w, w.T, -w]), groups
            ).reshape(x.shape),
        )

    def layer(self, depth=2):
        square, n = (self.width,) * 2, self.pick(1, 2, 3, 4)
        kinds = "product", "entries", "mix", "scan", "index", *["scope"] * 2 * depth
        kind, products = self.operation("layer", *kinds), self.products()
        f, reverse = self.pick(*products), self.pick(False, True)
        if kind in ("product", "scan", "index"):
            self.note("product", products, f)

        def step(x, w):
            return jnp.tanh(x + f(x, w))

        if kind == "product":
            w = self.weight(square)
            return lambda p, x: step(x, w(p))
        if kind == "entries":
            sizes = self.rows, self.steps, self.width
            w = self.weight(tuple(self.pick(1, size) for size in sizes))
            return lambda p, x: jnp.sin(x + w(p))
        if kind == "mix":
            mixes = mystery.bind, jnp.flip, lambda x: x[::-1] * x.mean(), squashed_gradient
            mix = self.operation("mix", *mixes)
            return lambda p, x: x + mix(x)
        if kind == "scan":
            w = self.weight((n, *square))
            return lambda p, x: lax.scan(lambda *a: (step(*a), None), x, w(p), reverse=reverse)[0]
        if kind == "index":
            w = self.weight((n, *square))
            return lambda p, x: lax.fori_loop(0, 2, lambda i, x: step(x, w(p)[i % n]), x)
        first, second = self.layer(depth - 1), self.layer(depth - 1)
        return self.operation(
            "scope",
            jax.jit(first),
            jax.checkpoint(lambda p, x: second(p, first(p, x))),
            lambda p, x: lax.cond((x.sum() < 1e9) == reverse, first, second, p, x),
            lambda p, x: lax.fori_loop(0, 2, lambda _, c: (c[0], first(*c)), (p, x))[1],
        )


def random_program(seed, devices):
    """A loss, its parameters, a batch with its targets, and the generator, for further choices."""
    builder = Builder(seed, devices)
    gain = builder.leaf((builder.width,))
    layers = [builder.layer() for _ in range(builder.pick(1, 2, 3))]
    x, y = builder.normal(2, builder.rows, builder.steps, builder.width)

    def loss(p, batch):
        x, y = batch
        x = x * (1 + gain(p))
        for layer in layers:
            x = layer(p, x)
        return jnp.mean((x - y) ** 2)

    return loss, builder.params, (x, y), builder
