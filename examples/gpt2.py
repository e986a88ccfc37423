"""GPT-2 in ordinary, single-device Flax NNX, with the names of Hugging Face's checkpoints."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax

# Causal masks, and a second copy of the embedding.
UNUSED_TENSORS = "*.attn.bias", "*.attn.masked_bias", "lm_head.weight"


def tensor_name(path: str) -> str:
    """Returns a leaf's name in a checkpoint, such as `h.0.ln_1.weight` for `h/0/ln_1/scale`."""
    return re.sub("(kernel|scale|embedding)$", "weight", path.replace("/", "."))


class Block(nnx.Module):
    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        width, epsilon, self.heads = (
            config["n_embd"],
            config["layer_norm_epsilon"],
            config["n_head"],
        )
        self.ln_1 = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.attn = nnx.Dict(
            c_attn=nnx.Linear(width, 3 * width, rngs=rngs),
            c_proj=nnx.Linear(width, width, rngs=rngs),
        )
        self.ln_2 = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.mlp = nnx.Dict(
            c_fc=nnx.Linear(width, 4 * width, rngs=rngs),
            c_proj=nnx.Linear(4 * width, width, rngs=rngs),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        qkv = self.attn["c_attn"](self.ln_1(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        attended = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
        x += self.attn["c_proj"](attended.reshape(x.shape))
        return x + self.mlp["c_proj"](nnx.gelu(self.mlp["c_fc"](self.ln_2(x))))


class GPT2(nnx.Module):
    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        width = config["n_embd"]
        self.wte = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.wpe = nnx.Embed(config["n_positions"], width, rngs=rngs)
        self.h = nnx.List(Block(config, rngs) for _ in range(config["n_layer"]))
        self.ln_f = nnx.LayerNorm(width, epsilon=config["layer_norm_epsilon"], rngs=rngs)

    def add_adapters(self, rank: int, rngs: nnx.Rngs) -> None:
        """Puts LoRA round each matrix of each block."""
        for layers in (x for block in self.h for x in (block.attn, block.mlp)):
            for name, base in list(layers.items()):
                sizes = base.in_features, rank, base.out_features
                layers[name] = nnx.LoRA(*sizes, base_module=base, rngs=rngs)

    def features(self, tokens: jax.Array) -> jax.Array:
        x = self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[1]))
        for block in self.h:
            x = block(x)
        return self.ln_f(x)

    def logits(self, features: jax.Array) -> jax.Array:
        # They lie near -100, where bfloat16 would round them to steps of 0.5.
        return jnp.matmul(features, self.wte.embedding[...].T, preferred_element_type=jnp.float32)

    def loss(self, tokens: jax.Array) -> jax.Array:
        """Returns the mean cross-entropy of predicting each token from those before it."""
        logits = self.logits(self.features(tokens[:, :-1]))
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def generate(self, prompts: jax.Array, key: jax.Array, length: int) -> jax.Array:
        """Continues each prompt by `length` tokens."""

        def extend(at: jax.Array, tokens: jax.Array) -> jax.Array:
            logits = self.logits(self.features(tokens)[:, at - 1])
            choice = jax.random.categorical(jax.random.fold_in(key, at), logits / 0.7)
            return jnp.where(jnp.arange(tokens.shape[1]) == at, choice[:, None], tokens)

        start = prompts.shape[1]
        return lax.fori_loop(start, start + length, extend, jnp.pad(prompts, ((0, 0), (0, length))))
