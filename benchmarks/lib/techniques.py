"""Steps that leave the plain path: custom gradient rules, Muon, a teacher, one data axis."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import qwix
from flax.linen import fp8_ops
from jax import lax

STEPS, CHUNKS = 8, 4


@dataclasses.dataclass(frozen=True)
class Technique:
    """A loss of `(params, x)`, where `x` has the shape `(rows, STEPS, width)`."""

    init: Callable[[jax.Array, int], Any]
    loss: Callable[..., jax.Array]


class Mlp(nn.Module):
    product: Any = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = jnp.tanh(nn.Dense(x.shape[-1], dot_general_cls=self.product)(x))
        return x


def _mean_square(y: jax.Array) -> jax.Array:
    return jnp.mean(jnp.square(y.astype(jnp.float32) - 0.5))


def _of_module(module: Any) -> Technique:
    def loss(variables: Any, x: jax.Array) -> jax.Array:
        dtype = variables["params"]["Dense_0"]["kernel"].dtype
        return _mean_square(module.apply(variables, x.astype(dtype)))

    return Technique(lambda key, width: module.init(key, jnp.ones((1, STEPS, width))), loss)


def by_sequence(x: jax.Array) -> jax.Array:
    """Makes chunks that each have some tokens of every row, so that no row leaves its device."""
    return x.reshape(len(x), CHUNKS, -1, *x.shape[2:]).swapaxes(0, 1)


def by_tokens(x: jax.Array) -> jax.Array:
    return x.reshape(CHUNKS, -1, *x.shape[2:])


def _summed_loss(x: jax.Array, w: jax.Array, labels: jax.Array) -> jax.Array:
    logits = (x @ w).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).sum()


@jax.custom_vjp
def fused_cross_entropy(x: jax.Array, w: jax.Array, labels: jax.Array) -> jax.Array:
    """Takes the gradients chunk by chunk in the forward pass, and so never holds all logits."""
    return _fused_forward(x, w, labels)[0]


def _fused_forward(x: jax.Array, w: jax.Array, labels: jax.Array) -> Any:
    def chunk(totals: Any, part: Any) -> Any:
        loss, (dx, dw) = jax.value_and_grad(_summed_loss, (0, 1))(part[0], w, part[1])
        return (totals[0] + loss, totals[1] + dw), dx

    start = jnp.float32(0), jnp.zeros(w.shape, jnp.float32)
    (loss, dw), dx = lax.scan(chunk, start, (by_sequence(x), by_sequence(labels)))
    return loss / labels.size, (dx.swapaxes(0, 1).reshape(x.shape) / labels.size, dw / labels.size)


def _fused_backward(saved: Any, g: jax.Array) -> Any:
    return *((g * x).astype(saved[0].dtype) for x in saved), None


fused_cross_entropy.defvjp(_fused_forward, _fused_backward)


def _matrices(key: jax.Array, width: int) -> dict[str, jax.Array]:
    shapes = {"up": (width, 4 * width), "down": (4 * width, width)}
    make = nn.initializers.lecun_normal()
    return {name: make(jax.random.fold_in(key, i), x) for i, (name, x) in enumerate(shapes.items())}


def _hidden(params: Any, x: jax.Array) -> jax.Array:
    return jnp.tanh(x.astype(params["up"].dtype) @ params["up"])


def _fused(params: Any, x: jax.Array) -> jax.Array:
    return fused_cross_entropy(_hidden(params, x), params["down"], x.argmax(-1))


def chunked(cut: Callable[[jax.Array], jax.Array]) -> Technique:
    """A cross-entropy in a scan over the chunks that `cut` makes."""

    def loss(params: Any, x: jax.Array) -> jax.Array:
        def chunk(total: jax.Array, part: Any) -> Any:
            return total + _summed_loss(part[0], params["down"], part[1]), None

        parts = cut(_hidden(params, x)), cut(x.argmax(-1))
        return lax.scan(jax.checkpoint(chunk), jnp.float32(0), parts)[0] / (len(x) * STEPS)

    return Technique(_matrices, loss)


def distillation(params: Any, x: jax.Array, teacher: Any) -> jax.Array:
    ours, theirs = (_hidden(model, x) @ model["down"] for model in (params, teacher))
    return _mean_square(ours - theirs)


def annotated(params: Any, x: jax.Array) -> jax.Array:
    """Names the one Explicit axis `"fsdp"`, as ready-made configs do."""
    x = x.astype(params["up"].dtype)
    for name in "up", "down":
        x = jnp.tanh(jnp.dot(x, params[name], out_sharding=jax.P("fsdp")))
    return _mean_square(x)


PLAIN = Technique(_matrices, lambda params, x: _mean_square(_hidden(params, x) @ params["down"]))
_INT8 = qwix.QtRule(weight_qtype=jnp.int8, act_qtype=jnp.int8, bwd_qtype=jnp.int8)
CUSTOM_RULES = {
    "Flax's fp8 products": _of_module(Mlp(fp8_ops.Fp8DirectDotGeneralOp)),
    "Flax's simulated fp8": _of_module(Mlp(fp8_ops.Fp8DotGeneralOp)),
    "Qwix's int8 training": _of_module(qwix.quantize_model(Mlp(), qwix.QtProvider([_INT8]))),
    "Fused cross-entropy": Technique(_matrices, _fused),
}
