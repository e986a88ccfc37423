"""The example's Llama, against logits that `transformers` has computed."""

import json

import jax
import numpy as np
import pytest

import tiny_llama
import zeropp_jax as zpp
from helpers import assert_close, mesh_of, normal
from llama import Llama

ZERO = zpp.Zero(mesh_of("1x1"))


@pytest.mark.parametrize("kind", tiny_llama.CONFIGS)
def test_the_logits_are_those_of_transformers(tmp_path, by_transformers, kind):
    tiny_llama.write(tmp_path, tiny_llama.CONFIGS[kind], by_transformers[kind]["shapes"])
    model = Llama.from_folder(tmp_path, 32)
    params = ZERO.load_safetensors(tmp_path, model.shapes("float32"), source=model.source)
    logits = np.asarray(jax.jit(model.logits)(params, tiny_llama.TOKENS))
    np.testing.assert_allclose(
        logits[tiny_llama.SAMPLED], by_transformers[kind]["logits"], atol=2e-4
    )


def test_merged_adapters_give_the_same_logits(base):
    model = Llama.from_folder(base, 32)
    params = ZERO.load_safetensors(base, model.shapes("float32"), source=model.source)
    logits = lambda params: jax.jit(model.logits)(params, tiny_llama.TOKENS)  # noqa: E731
    adapters = jax.eval_shape(lambda: model.adapters(jax.random.key(0), 2))
    adapted = params | {"adapters": normal(jax.tree.map(np.shape, adapters))}
    assert_close(logits(model.merged(adapted)), logits(adapted), 1e-4)
    assert not np.allclose(logits(adapted), logits(params), atol=0.1)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(model_type="gemma"), "holds a gemma model"),
        (dict(quantization_config=dict(bits=4)), "holds a quantized model"),
        (dict(hidden_act="mish"), "hidden_act is mish"),
        (dict(rope_scaling=dict(rope_type="longrope")), "rope_type is longrope"),
        (dict(max_position_embeddings=16), "--context 32 is above the model's 16"),
        (dict(model_type="mistral", sliding_window=8), "--context 32 is above the model's 8"),
    ],
)
def test_a_model_that_would_give_other_results_is_refused(tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(tiny_llama.CONFIGS["tied"] | changes))
    with pytest.raises(ValueError, match=message):
        Llama.from_folder(tmp_path, 32)
