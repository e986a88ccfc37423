"""Llama as a single-device function of a pytree, with the names of Hugging Face's checkpoints.

Mistral and Qwen differ from it only in a few options, and load too.
"""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

Params = dict[str, Any]
# Rotary frequencies, which are computed here, and a second copy of a tied embedding.
UNUSED_TENSORS = "*.inv_freq", "lm_head.weight"
_KINDS = "llama", "mistral", "qwen2", "qwen3"
_ACTIVATIONS = {"silu": jax.nn.silu, "relu": jax.nn.relu, "gelu_pytorch_tanh": jax.nn.gelu}


@dataclasses.dataclass(frozen=True, eq=False)
class Llama:
    """A model's configuration. Its layers' weights are stacked, and are (outputs, inputs)."""

    config: dict[str, Any]

    @classmethod
    def from_folder(cls, folder: Path, context: int) -> "Llama":
        """Reads `config.json`, and refuses what would give other results than the original."""
        try:
            config = json.loads((folder / "config.json").read_bytes())
        except ValueError as error:
            raise ValueError(f"{folder / 'config.json'} is not JSON: {error}") from None
        if (kind := config.get("model_type")) not in _KINDS:
            raise ValueError(f"{folder} holds a {kind} model: name one of {', '.join(_KINDS)}.")
        if config.get("quantization_config"):
            raise ValueError(f"{folder} holds a quantized model: name the original.")
        if config.get("hidden_act", "silu") not in _ACTIVATIONS:
            raise ValueError(f"hidden_act is {config['hidden_act']}: add it to llama.py.")
        limit = config.get("max_position_embeddings", 2048)
        if config.get("use_sliding_window", kind == "mistral"):  # Within it, nothing is masked.
            limit = min(limit, config.get("sliding_window") or limit)
        if context > limit:
            raise ValueError(f"--context {context} is above the model's {limit}.")
        cls(config).rotation(1)
        return cls(config)

    @property
    def head_size(self) -> int:
        config = self.config
        return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]

    @property
    def dtype(self) -> str:
        """What the weights are stored in."""
        return self.config.get("dtype") or self.config.get("torch_dtype") or "float32"

    def shapes(self, dtype: DTypeLike) -> Params:
        """Returns the abstract parameters."""
        config, kind = self.config, self.config["model_type"]
        width, hidden = config["hidden_size"], config["intermediate_size"]
        heads = config["num_attention_heads"]
        q, kv = (self.head_size * n for n in (heads, config.get("num_key_value_heads") or heads))
        attention = dict(q=(q, width), k=(kv, width), v=(kv, width), o=(width, q))
        mlp = dict(gate=(hidden, width), up=(hidden, width), down=(width, hidden))
        layer: dict[str, tuple[int, ...]] = {}
        for block, flag, matrices in ("self_attn", "attention", attention), ("mlp", "mlp", mlp):
            for name, shape in matrices.items():
                layer[f"{block}.{name}_proj.weight"] = shape
                if name in ("q", "k", "v") if kind == "qwen2" else config.get(f"{flag}_bias"):
                    layer[f"{block}.{name}_proj.bias"] = shape[:1]
        layer |= {f"{x}_layernorm.weight": (width,) for x in ("input", "post_attention")}
        if kind == "qwen3":
            layer |= {f"self_attn.{x}_norm.weight": (self.head_size,) for x in "qk"}
        table = config["vocab_size"], width
        others = {"model.embed_tokens.weight": table, "model.norm.weight": (width,)}
        if not config.get("tie_word_embeddings"):
            others["lm_head.weight"] = table
        count = config["num_hidden_layers"]
        layers = {name: jax.ShapeDtypeStruct((count, *x), dtype) for name, x in layer.items()}
        return {"layers": layers} | {x: jax.ShapeDtypeStruct(others[x], dtype) for x in others}

    def source(self, path: str) -> str | list[str]:
        """Returns a leaf's tensor, or one for each layer."""
        name, layers = path.removeprefix("layers/"), range(self.config["num_hidden_layers"])
        return path if name == path else [f"model.layers.{i}.{name}" for i in layers]

    def adapters(self, key: jax.Array, rank: int) -> Params:
        """Makes LoRA's factors for each matrix of each layer. Their product starts at zero."""
        found = {name: x.shape for name, x in self.shapes(float)["layers"].items() if x.ndim == 3}
        return {
            name: {
                "a": jax.random.normal(jax.random.fold_in(key, i), (n, rank, inputs)) / inputs**0.5,
                "b": jnp.zeros((n, outputs, rank)),
            }
            for i, (name, (n, outputs, inputs)) in enumerate(found.items())
        }

    @staticmethod
    @jax.jit
    def merged(params: Params) -> Params:
        """Adds any adapters to their matrices."""
        layers = dict(params["layers"])
        for name, x in params.get("adapters", {}).items():
            layers[name] = (layers[name] + x["b"] @ x["a"]).astype(layers[name].dtype)
        return {name: x for name, x in params.items() if name != "adapters"} | {"layers": layers}

    def rotation(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the cosines and the sines of the rotary embedding, by position."""
        rope = self.config | (self.config.get("rope_parameters") or {})
        rope |= self.config.get("rope_scaling") or {}
        kind, size = rope.get("rope_type", rope.get("type", "default")), self.head_size
        base, gain = rope.get("rope_theta", 10_000), 1.0
        rates = base ** (-np.arange(0, size, 2) / size)
        trained = rope.get("original_max_position_embeddings", rope.get("max_position_embeddings"))
        if kind == "linear":
            rates /= rope["factor"]
        elif kind == "llama3":  # Pairs that turned seldom in the training length are slowed.
            turns, bounds = trained * rates / math.tau, ("low_freq_factor", "high_freq_factor")
            rates *= np.interp(turns, [rope[x] for x in bounds], [1 / rope["factor"], 1])
        elif kind == "yarn" and "mscale" not in rope:
            turns = np.array([rope.get("beta_fast") or 32, rope.get("beta_slow") or 1])
            pairs = size / 2 * np.log(trained / (math.tau * turns)) / np.log(base)
            pairs = [np.floor(pairs[0]), np.ceil(pairs[1])] if rope.get("truncate", 1) else pairs
            pairs = np.clip(pairs, 0, size - 1)
            rates *= np.interp(range(size // 2), pairs, [1, 1 / rope["factor"]])
            gain = rope.get("attention_factor") or 1 + np.log(max(rope["factor"], 1)) / 10
        elif kind not in ("default", "dynamic"):  # The second differs only beyond the limit.
            raise ValueError(f"rope_type is {kind}: add it to llama.py.")
        angles = np.arange(length)[:, None, None] * rates
        return np.float32(gain * np.cos(angles)), np.float32(gain * np.sin(angles))

    def logits(self, params: Params, tokens: jax.Array) -> jax.Array:
        """Multiplies in the weights' dtype. The residual stream and the logits are float32."""
        embedding: jax.Array = params["model.embed_tokens.weight"]
        cos, sin = self.rotation(tokens.shape[1])
        activation = _ACTIVATIONS[self.config.get("hidden_act", "silu")]

        def norm(x: jax.Array, gain: jax.Array) -> jax.Array:
            x, epsilon = x.astype(jnp.float32), self.config.get("rms_norm_eps", 1e-6)
            y = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon) * gain
            return y.astype(embedding.dtype)

        def layer(x: jax.Array, weights: tuple[Params, Params]) -> tuple[jax.Array, None]:
            own, adapters = weights

            def linear(name: str, x: jax.Array) -> jax.Array:
                y = x @ own[f"{name}_proj.weight"].T + own.get(f"{name}_proj.bias", 0)
                lora = adapters.get(f"{name}_proj.weight")
                return y + (x @ lora["a"].T @ lora["b"].T).astype(y.dtype) if lora else y

            def heads(name: str, x: jax.Array) -> jax.Array:
                y = linear(f"self_attn.{name}", x).reshape(*tokens.shape, -1, self.head_size)
                if (gain := own.get(f"self_attn.{name}_norm.weight")) is not None:
                    y = norm(y, gain)
                a, b = jnp.split(y, 2, -1)
                turned = jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)
                return y if name == "v" else turned.astype(y.dtype)

            y = norm(x, own["input_layernorm.weight"])
            y = jax.nn.dot_product_attention(*(heads(name, y) for name in "qkv"), is_causal=True)
            x += linear("self_attn.o", y.reshape(*tokens.shape, -1))
            y = norm(x, own["post_attention_layernorm.weight"])
            y = activation(linear("mlp.gate", y)) * linear("mlp.up", y)
            return x + linear("mlp.down", y), None

        x, stacks = jnp.float32(embedding[tokens]), (params["layers"], params.get("adapters", {}))
        x, _ = jax.lax.scan(jax.remat(layer, prevent_cse=False), x, stacks)
        head, x = params.get("lm_head.weight", embedding), norm(x, params["model.norm.weight"])
        return jnp.matmul(x, head.T, preferred_element_type=jnp.float32)

    def loss(self, params: Params, batch: dict[str, jax.Array]) -> jax.Array:
        """Returns the mean cross-entropy of the tokens that `mask` selects, given those before."""
        tokens, mask = batch["tokens"], batch["mask"][:, 1:]
        logits = self.logits(params, tokens[:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return jnp.sum(losses * mask) / mask.sum()
