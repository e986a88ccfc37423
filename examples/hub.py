"""Finds a pretrained model."""

from pathlib import Path

import huggingface_hub

# Its weights, its configuration, its tokenizer and its licence.
_FILES = ["model*.safetensors", "*.json", "*.jinja", "*.model", "*.txt", "LICENSE*"]


def folder_of(model: str) -> Path:
    """Returns `model` if it is a folder, and else downloads it from the Hugging Face hub."""
    if Path(model).expanduser().is_dir():
        return Path(model).expanduser()
    if model.startswith(("/", ".", "~")):
        raise ValueError(f"--model {model} is no folder.")
    return Path(
        huggingface_hub.snapshot_download(model, allow_patterns=_FILES, ignore_patterns="*/*")
    )
