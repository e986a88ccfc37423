"""Small models of the kinds that people train, in single-device code with Flax's own layers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax

from resnet import ResNet

VOCABULARY, HEADS, EXPERTS, ROWS, TOKENS = 128, 4, 4, 8, 16


@dataclasses.dataclass(frozen=True)
class Case:
    init: Callable[[], Any]
    loss: Callable[[Any, Any], jax.Array]
    batch: Any
    trainable: Any = None


def _cross_entropy(logits: Any, labels: jax.Array) -> jax.Array:
    logits = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _tokens() -> np.ndarray:
    return np.random.default_rng(0).integers(VOCABULARY, size=(ROWS, TOKENS + 1), dtype=np.int32)


def _linen_language_model(model: nn.Module) -> Case:
    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        return _cross_entropy(model.apply(params, tokens[:, :-1]), tokens[:, 1:])

    return Case(lambda: model.init(jax.random.key(0), _tokens()[:, :-1]), loss, _tokens())


def _images() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.standard_normal((ROWS, 8, 8, 3), np.float32), rng.integers(10, size=ROWS)


def _rotate(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    sin, cos, (a, b) = jnp.sin(angles), jnp.cos(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


class LlamaBlock(nnx.Module):
    def __init__(self, width: int, linear: Callable[..., Any], rngs: nnx.Rngs) -> None:
        linear = functools.partial(linear, use_bias=False, rngs=rngs)
        self.norm1, self.norm2 = nnx.RMSNorm(width, rngs=rngs), nnx.RMSNorm(width, rngs=rngs)
        self.q, self.kv, self.out = (linear(width, width) for _ in range(3))
        self.gate, self.up = linear(width, 3 * width), linear(width, 3 * width)
        self.down = linear(3 * width, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        y, heads = self.norm1(x), (*x.shape[:2], -1, x.shape[-1] // HEADS)
        q, (k, v) = self.q(y).reshape(heads), jnp.split(self.kv(y).reshape(heads), 2, axis=2)
        y = jax.nn.dot_product_attention(_rotate(q), _rotate(k), v, is_causal=True)
        x += self.out(y.reshape(x.shape))
        y = self.norm2(x)
        return x + self.down(nnx.silu(self.gate(y)) * self.up(y))


class Llama(nnx.Module):
    """RMSNorm, rotary positions, grouped queries and SwiGLU, under `nnx.scan` and `nnx.remat`."""

    def __init__(self, width: int, linear: Callable[..., Any] = nnx.Linear) -> None:
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(VOCABULARY, width, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: LlamaBlock(width, linear, nnx.Rngs(key)))(
            jax.random.split(rngs(), 2)
        )
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, VOCABULARY, use_bias=False, rngs=rngs)

    def loss(self, tokens: jax.Array) -> jax.Array:
        layer = nnx.remat(lambda x, block: block(x))
        layers = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        x = layers(self.embed(tokens[:, :-1]), self.blocks)
        return _cross_entropy(self.head(self.norm(x)), tokens[:, 1:])


def llama(width: int) -> Case:
    return Case(lambda: Llama(width), Llama.loss, _tokens())


def lora(width: int) -> Case:
    small = nnx.initializers.normal(0.1)  # With the usual zeros, half the gradients would be zero.
    linear = functools.partial(nnx.LoRALinear, lora_rank=4, b_initializer=small)
    return Case(lambda: Llama(width, linear), Llama.loss, _tokens(), nnx.LoRAParam)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, bias: Any = None, mask: Any = None, memory: Any = None) -> Any:
        attend = functools.partial(nn.dot_product_attention, bias=bias)
        attention = functools.partial(nn.MultiHeadDotProductAttention, HEADS, use_bias=False)
        x += attention(attention_fn=attend)(nn.LayerNorm()(x), mask=mask)
        if memory is not None:
            x += attention()(nn.LayerNorm()(x), memory)
        return x + nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(4 * x.shape[-1])(nn.LayerNorm()(x))))


class EncoderDecoder(nn.Module):
    """As T5: one table for both inputs and the output, and a learned bias by distance."""

    width: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed, positions = nn.Embed(VOCABULARY, self.width), jnp.arange(TOKENS)
        distances = jnp.clip(positions[:, None] - positions, -3, 3) + 3
        bias = nn.Embed(7, HEADS)(distances).transpose(2, 0, 1)[None]
        memory = Block()(embed(tokens[:, ::-1]), bias)
        return embed.attend(Block()(embed(tokens), bias, nn.make_causal_mask(tokens), memory))


class ViT(nn.Module):
    width: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Conv(self.width, (4, 4), 4)(images).reshape(len(images), -1, self.width)
        token = self.param("token", nn.initializers.normal(), (1, 1, self.width))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], axis=1)
        x += self.param("positions", nn.initializers.normal(), (1, *x.shape[1:]))
        return nn.Dense(10)(nn.LayerNorm()(Block()(x))[:, 0])


def vit(width: int) -> Case:
    model = ViT(width)
    return Case(
        lambda: model.init(jax.random.key(0), _images()[0]),
        lambda params, batch: _cross_entropy(model.apply(params, batch[0]), batch[1]),
        _images(),
    )


def resnet(width: int) -> Case:
    model = ResNet((width // 4, width // 2, width))
    init = functools.partial(model.init, jax.random.key(0), _images()[0], train=False)

    def loss(params: Any, batch: Any) -> jax.Array:
        variables = {"params": params, "batch_stats": init()["batch_stats"]}
        logits, _ = model.apply(variables, batch[0], train=True, mutable="batch_stats")
        return _cross_entropy(logits, batch[1])

    return Case(lambda: init()["params"], loss, _images())


class LSTM(nn.Module):
    """Flax's cell, which concatenates its kernels at every step."""

    width: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.RNN(nn.OptimizedLSTMCell(self.width))(nn.Embed(VOCABULARY, self.width)(tokens))
        return nn.Dense(VOCABULARY)(x)


class Experts(nn.Module):
    """Top-1 routing: with a capacity for each sequence as in GShard, or sorted and dropless."""

    width: int
    ragged: bool

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, self.width)(tokens)
        init = nn.initializers.lecun_normal(batch_axis=0)
        up = self.param("up", init, (EXPERTS, self.width, 2 * self.width))
        down = self.param("down", init, (EXPERTS, 2 * self.width, self.width))
        gates = nn.softmax(nn.Dense(EXPERTS, name="router")(x))
        if self.ragged:
            choices = gates.argmax(-1).ravel()
            order, sizes = jnp.argsort(choices), jnp.bincount(choices, length=EXPERTS)
            y = x.reshape(-1, self.width)[order]
            y = lax.ragged_dot(nn.gelu(lax.ragged_dot(y, up, sizes)), down, sizes)
            y = y[jnp.argsort(order)].reshape(x.shape)
        else:
            chosen = nn.one_hot(gates.argmax(-1), EXPERTS, dtype=jnp.int32)
            slots = nn.one_hot(chosen.cumsum(1) * chosen - 1, TOKENS // 2, dtype=x.dtype)
            y = jnp.einsum("btec,btd->ebcd", slots, x)
            y = jnp.einsum("ebch,ehd->ebcd", nn.gelu(jnp.einsum("ebcd,edh->ebch", y, up)), down)
            y = jnp.einsum("btec,ebcd->btd", slots, y)
        return nn.Dense(VOCABULARY)(x + y * gates.max(-1, keepdims=True))


MODELS: dict[str, Callable[[int], Case]] = {
    "Llama-style decoder": llama,
    "Encoder-decoder": lambda width: _linen_language_model(EncoderDecoder(width)),
    "ViT": vit,
    "ResNet": resnet,
    "LSTM": lambda width: _linen_language_model(LSTM(width)),
    "Mixture of experts": lambda width: _linen_language_model(Experts(width, ragged=False)),
    "Dropless experts": lambda width: _linen_language_model(Experts(width, ragged=True)),
    "LoRA": lora,
}
