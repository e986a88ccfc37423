"""The fine-tuning, ResNet and ZeRO-1 examples, run as a user runs them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models

import finetune_gpt2
import hub
import zeropp_jax as zpp
from gpt2 import GPT2
from helpers import mesh_of, normal

pytestmark = pytest.mark.slow


def run(script, *args, status=0):
    command = [sys.executable, Path(finetune_gpt2.__file__).with_name(script), *map(str, args)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=400)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


@pytest.fixture
def tiny_gpt2(tmp_path):
    """One layer with random weights, and a token for each character."""
    width = 128
    config = dict(model_type="gpt2", n_embd=width, n_head=2, n_layer=1, n_positions=96)
    config |= dict(vocab_size=256, layer_norm_epsilon=1e-5)
    (tmp_path / "config.json").write_text(json.dumps(config))
    matrices = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    shapes = {"wte.weight": (256, width), "wpe.weight": (96, width), "h.0.attn.bias": (96, 96)}
    for name, (inputs, outputs) in matrices.items():
        shapes[f"h.0.{name}.weight"] = inputs * width, outputs * width
        shapes[f"h.0.{name}.bias"] = (outputs * width,)
    tensors = normal(shapes, scale=0.05)
    for name in "h.0.ln_1", "h.0.ln_2", "ln_f":
        tensors |= {f"{name}.weight": np.ones(width), f"{name}.bias": np.zeros(width)}
    save_file(tensors, tmp_path / "model.safetensors")
    characters = {chr(i): i for i in range(256)}
    Tokenizer(models.BPE(characters, [])).save(str(tmp_path / "tokenizer.json"))
    return tmp_path


@pytest.mark.parametrize(("options", "bits"), [([], 14), (["--lora", 4, "--int8"], 2)])
def test_fine_tuning_lowers_the_loss(tiny_gpt2, options, bits):
    sizes = "--local-size", 2, "--steps", 20, "--context", 16, "--learning-rate", 0.01
    output = run("finetune_gpt2.py", "--model", tiny_gpt2, *sizes, *options)
    before, after = map(float, re.findall(r"Validation loss \w+: ([\d.]+)", output))
    assert after < before - 1
    assert 0 < float(re.search(r"([\d.]+) bits a parameter", output)[1]) < bits
    assert output.replace(" ", "").count(finetune_gpt2.PROMPT.replace(" ", "")) == 2


def test_bad_input_gets_one_line(tiny_gpt2):
    error = run("finetune_gpt2.py", "--model", tiny_gpt2, "--context", 97, status=1)
    assert error.endswith("error: --context 97 is above the model's 96.\n")


def test_distilgpt2_knows_english():
    folder = hub.folder_of("distilbert/distilgpt2")
    zero = zpp.Zero.plus_plus(mesh_of("2x1"), strict=True)
    model = finetune_gpt2.load(zero, folder, 8)
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()
    prompts = "The President of the United", "Thank you so very very"
    tokens = np.array([tokenizer.encode(prompt).ids for prompt in prompts])
    predict = zero.wrap(lambda model, x: GPT2.logits(model, model.features(x)[:, -1]).argmax(-1))
    assert tokenizer.decode(jax.jit(predict)(model, tokens).tolist()) == " States much"


def test_the_resnet_reads_digits():
    output = run("train_resnet.py", "--local-size", 2, "--steps", 80, "--widths", 16, 48)
    assert float(re.search(r"held-out images: ([\d.]+)%", output)[1]) > 80


def test_one_line_shards_the_optimizer():
    output = run("zero1.py")
    losses = list(map(float, re.findall(r"loss ([\d.]+)", output)))
    assert losses[-1] < losses[0] / 2
    assert "Each of 8 devices holds 12.5% of the optimizer's state." in output
