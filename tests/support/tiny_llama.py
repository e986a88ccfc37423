"""Small models of each kind that the Llama example takes. It needs neither JAX nor PyTorch."""

import json
import zlib

import numpy as np
from safetensors.numpy import save_file

_SIZES = dict(vocab_size=256, hidden_size=64, intermediate_size=256, num_hidden_layers=2)
_COMMON = _SIZES | dict(num_attention_heads=4, num_key_value_heads=2, eos_token_id=2)
_COMMON |= dict(model_type="llama", max_position_embeddings=64)
_STRETCHED = dict(factor=4.0, original_max_position_embeddings=16)
_LLAMA3 = dict(rope_type="llama3", low_freq_factor=0.1, high_freq_factor=2.0, **_STRETCHED)
_OPTIONS = {
    "tied": dict(tie_word_embeddings=True, rope_theta=1e5, rms_norm_eps=1e-2),
    "biases": dict(attention_bias=True, mlp_bias=True, num_key_value_heads=4, head_dim=8),
    "linear": dict(rope_scaling=dict(type="linear", factor=4.0), hidden_act="gelu_pytorch_tanh"),
    "dynamic": dict(rope_scaling=dict(type="dynamic", factor=4.0), hidden_act="relu"),
    "llama3": dict(rope_parameters=_LLAMA3 | dict(rope_theta=500.0)),
    "yarn": dict(rope_scaling=dict(rope_type="yarn", beta_fast=2, beta_slow=0.1, **_STRETCHED)),
    "mistral": dict(model_type="mistral", sliding_window=32),
    "qwen2": dict(model_type="qwen2"),
    "qwen3": dict(model_type="qwen3", head_dim=32),
}
CONFIGS = {name: _COMMON | options for name, options in _OPTIONS.items()}
TOKENS = np.random.default_rng(0).integers(256, size=(4, 32), dtype=np.int32)
SAMPLED = np.s_[0, 3::14, ::64]  # Of the logits.


def write(folder, config, shapes):
    """Writes a model whose weights depend only on their names."""

    def weight(name):
        values = np.random.default_rng(zlib.crc32(name.encode())).normal(0, 0.2, shapes[name])
        return np.float32(values + ("norm" in name))

    (folder / "config.json").write_text(json.dumps(config))
    save_file(
        {name: weight(name) for name in shapes}, folder / "model.safetensors", {"format": "pt"}
    )
