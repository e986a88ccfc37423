"""A GPT in ordinary, single-device Flax. Nothing here knows about sharding."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax


class Block(nn.Module):
    """Causal self-attention and an MLP, each with a residual connection."""

    heads: int

    @nn.compact
    def __call__(self, x: jax.Array, _: None = None) -> tuple[jax.Array, None]:
        width = x.shape[-1]
        qkv = nn.Dense(3 * width, name="qkv")(nn.LayerNorm(name="norm1")(x))
        q, k, v = (y.reshape(*x.shape[:-1], self.heads, -1) for y in jnp.split(qkv, 3, axis=-1))
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += nn.Dense(width, name="out")(attended.reshape(x.shape))
        hidden = nn.Dense(4 * width, name="up")(nn.LayerNorm(name="norm2")(x))
        return x + nn.Dense(width, name="down")(nn.gelu(hidden)), None


class GPT(nn.Module):
    """A decoder with learned positions and tied embeddings."""

    vocabulary: int = 256
    context: int = 128
    width: int = 128
    layers: int = 2
    heads: int = 4
    scan: bool = True
    remat: bool = False

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = nn.Embed(self.vocabulary, self.width, name="tokens")
        positions = nn.Embed(self.context, self.width, name="positions")
        x = embed(tokens) + positions(jnp.arange(tokens.shape[-1]))
        block = nn.remat(Block, prevent_cse=not self.scan) if self.remat else Block
        if self.scan:
            stack = nn.scan(
                block, variable_axes={"params": 0}, split_rngs={"params": True}, length=self.layers
            )
            x, _ = stack(self.heads, name="blocks")(x, None)
        else:
            for layer in range(self.layers):
                x, _ = block(self.heads, name=f"block_{layer}")(x, None)
        return embed.attend(nn.LayerNorm(name="norm")(x))

    @nn.nowrap
    def loss(self, params: optax.Params, tokens: jax.Array) -> jax.Array:
        """Returns the mean cross-entropy of predicting each token from those before it."""
        logits = jnp.asarray(self.apply(params, tokens[:, :-1]), jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
