"""Turns a text or JSON Lines file into rows of tokens, of which each process gets its own."""

import dataclasses
import datetime
import functools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import grain
import jax
import jinja2.sandbox
import numpy as np
from tokenizers import Tokenizer

import corpus

Batch = dict[str, np.ndarray]
_MOST_HELD_OUT = 512  # Rows.
_FIELDS = '"text", "messages", or "prompt" and "completion"'


@dataclasses.dataclass(frozen=True)
class Rows:
    """Rows of tokens, and which of those the model is to predict."""

    tokens: np.ndarray
    mask: np.ndarray

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: Any) -> Batch:
        return {"tokens": self.tokens[index], "mask": self.mask[index]}

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.tokens.tobytes(), zlib.crc32(self.mask.tobytes()))

    def batches(self, size: int, seed: int) -> grain.DatasetIterator[Batch]:
        """Shuffles each pass over the rows. The position holds for any number of processes."""
        rows = grain.MapDataset.source(self).shuffle(seed).repeat()
        return grain.experimental.ElasticIterator(rows, size, grain.sharding.ShardByJaxProcess())

    def mean(self, loss_of: Callable[[Batch], Any], size: int) -> float:
        """Returns the mean loss of all tokens. `loss_of` gets this process's part of each batch."""
        parts = np.split(np.arange(len(self)), range(size, len(self), size))
        own = (np.array_split(x, jax.process_count())[jax.process_index()] for x in parts)
        losses = [loss_of(self[x]) for x in own]
        return np.average(losses, weights=[self.mask[x, 1:].sum() for x in parts])


def read(path: Path | None, model: Path, context: int) -> tuple[Rows, Rows]:
    """Joins the documents, and cuts them into rows. The last 5% are held out, or 512 at most."""
    tokens, mask = (np.concatenate(x) for x in zip(*_documents(path, model), strict=True))
    padding = 0, -(len(tokens) - 1) % context + context * (len(tokens) < 2)
    tokens, mask = (
        np.lib.stride_tricks.sliding_window_view(np.pad(x, padding), context + 1)[::context]
        for x in (tokens, mask)
    )
    useful = mask[:, 1:].any(1)
    tokens, mask = tokens[useful], mask[useful]
    if len(tokens) < 2:
        raise ValueError(f"{path} fills {len(tokens)} rows: use more text or a shorter --context.")
    cut = -np.clip(len(tokens) // 20, 1, _MOST_HELD_OUT)
    return Rows(tokens[:cut], mask[:cut]), Rows(tokens[cut:], mask[cut:])


def _documents(path: Path | None, model: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each document's tokens, and which of them are to be learned: all but a prompt's."""
    if not (model / "tokenizer.json").is_file():
        raise ValueError(f"{model} has no tokenizer.json: save its tokenizer with transformers.")
    tokenizer = Tokenizer.from_file(model / "tokenizer.json").compile()
    ends = json.loads((model / "config.json").read_bytes()).get("eos_token_id", 2)
    end = np.ravel([] if ends is None else ends)[:1].astype(np.int32)
    chat = _Chat(model)

    def encode(text: str, special: bool) -> np.ndarray:
        found = tokenizer.encode(text, add_special_tokens=special, padding=None, truncation=None)
        return np.array(found.ids, np.int32)

    for place, record in _records(path):
        match record:
            case {"messages": list(messages)}:
                parts = (
                    encode("", False),
                    encode(chat.render(messages, record.get("tools"), place), False),
                )
            case {"prompt": str(prompt), "completion": str(completion)}:
                parts = encode(prompt, True), np.append(encode(completion, False), end)
            case {"text": str(text)}:
                parts = encode("", False), np.append(encode(text, True), end)
            case _:
                raise ValueError(f"{place} is not an object with {_FIELDS}.")
        yield np.concatenate(parts, dtype=np.int32), np.repeat([False, True], [*map(len, parts)])


def _records(path: Path | None) -> Iterator[tuple[str, Any]]:
    """Yields each line of JSON with its place. Any other file is one text."""
    text = corpus.read_text(path)
    if not text.strip():
        raise ValueError(f"{path} is empty.")
    is_named = path is not None and path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if not (is_named or re.match(r'\s*\{\s*"', text)):
        yield str(path), {"text": text}
        return
    for number, line in enumerate(text.split("\n"), 1):
        line = line.lstrip("\ufeff").strip()  # Joining files leaves byte order marks inside.
        try:
            record = json.loads(line or "null")
            json.dumps(record, ensure_ascii=False).encode()
        except UnicodeError:
            raise ValueError(f"{path}, line {number}, has half a character: remove it.") from None
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {number}, is not JSON ({error.msg}): write one object on each line."
            ) from None
        if line:
            yield f"{path}, line {number},", record


class _Chat:
    """The model's own template for a conversation."""

    def __init__(self, model: Path) -> None:
        file, own = model / "tokenizer_config.json", model / "chat_template.jinja"
        settings = json.loads(file.read_bytes()) if file.exists() else {}
        self._text: Any = own.read_text("utf-8") if own.exists() else settings.get("chat_template")
        if isinstance(self._text, list):
            self._text = {x["name"]: x["template"] for x in self._text}.get("default")
        named = {name: x for name, x in settings.items() if name.endswith("_token")}
        self._tokens = {k: x["content"] if isinstance(x, dict) else x for k, x in named.items()}
        self._template: jinja2.Template | None = None

    def render(self, messages: list[Any], tools: Any, place: str) -> str:
        def refuse(reason: object) -> None:
            raise ValueError(f"{place} does not fit the model's chat template: {reason}.")

        if not self._text:
            refuse('it has none, so use "text"')
        for x in messages or [None]:
            if not (isinstance(x, dict) and "role" in x and isinstance(x.get("content"), str)):
                refuse('each message needs a "role", and text as its "content"')
        try:
            self._template = self._template or _compiled(self._text)
            given = dict(messages=messages, tools=tools, raise_exception=refuse)
            return self._template.render(given | self._tokens)
        except jinja2.TemplateError as error:
            raise ValueError(f"The model's chat template fails on {place} with: {error}") from None


def _compiled(template: str) -> jinja2.Template:
    """Gives a template what `transformers` would, in a sandbox: it comes with the model."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals["strftime_now"] = datetime.datetime.now().strftime
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    # These tags only mark the assistant's turns.
    return environment.from_string(re.sub(r"({%[-+]?\s*(?:end)?)generation\b", r"\1with", template))
