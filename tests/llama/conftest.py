import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models

import tiny_llama


@pytest.fixture(scope="session")
def by_transformers():
    """For each tiny model, its tensors' shapes and some of its logits."""
    return json.loads(Path(__file__).with_name("logits.json").read_text())


@pytest.fixture
def base(tmp_path, by_transformers):
    """A model's folder, with a token for each character."""
    (folder := tmp_path / "base").mkdir()
    tiny_llama.write(folder, tiny_llama.CONFIGS["tied"], by_transformers["tied"]["shapes"])
    Tokenizer(models.BPE({chr(i): i for i in range(256)}, [])).save(str(folder / "tokenizer.json"))
    return folder
