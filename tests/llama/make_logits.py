"""Writes `logits.json` with PyTorch and transformers 5.27.1, which the tests do not need.

PYTHONPATH=tests/support python tests/llama/make_logits.py
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers

import tiny_llama

found = {}
for name, config in tiny_llama.CONFIGS.items():
    models = transformers.AutoModelForCausalLM
    empty = models.from_config(transformers.AutoConfig.for_model(**json.loads(json.dumps(config))))
    shapes = {path: list(x.shape) for path, x in empty.named_parameters()}
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        tiny_llama.write(Path(folder), config, shapes)
        logits = models.from_pretrained(folder)(torch.tensor(tiny_llama.TOKENS).long()).logits
    found[name] = dict(
        shapes=shapes, logits=logits[tiny_llama.SAMPLED].double().round(decimals=5).tolist()
    )
lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(x)}" for name, x in found.items())
Path(__file__).with_name("logits.json").write_text(f"{{\n{lines}\n}}\n")
