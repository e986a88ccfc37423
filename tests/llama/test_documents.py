"""How the Llama example reads text and JSON Lines. Each character is a token, and 2 ends a text."""

import json

import numpy as np
import pytest

import documents

pytestmark = pytest.mark.quick
RECORDS = [
    {"text": "Grüße\x85, world."},  # Python's `splitlines` would end a line there.
    {"prompt": "2+2=", "completion": "4", "id": 7},
    {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]},
]
LINES = "".join(json.dumps(x, ensure_ascii=False) + "\n" for x in RECORDS)
TEMPLATE = "{% for x in messages %}\n<{{ x.role }}>{{ x.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture
def read(base, tmp_path):
    settings = {"chat_template": TEMPLATE, "eos_token": {"content": "$"}}
    (base / "tokenizer_config.json").write_text(json.dumps(settings))

    def read(text, name="data.jsonl", **options):
        """The tokens that the model is to predict, and the rows."""
        (tmp_path / name).write_text(text, **{"encoding": "utf-8"} | options)
        rows = documents.read(tmp_path / name, base, 4)
        return "".join(chr(i) for x in rows for i in x.tokens[:, 1:][x.mask[:, 1:]]), rows

    return read


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (LINES, {}),
        (LINES.rstrip(), dict(name="data.txt", encoding="utf-8-sig")),
        (LINES.replace("\n", " \n\n\ufeff"), dict(encoding="utf-16", newline="\r\n")),
    ],
)
def test_each_token_but_a_prompts_is_learned_once(read, text, options):
    assert read(text, **options)[0] == "rüße\x85, world.\2" + "4\2" + "<user>Hi$<assistant>Yes?$"


def test_a_template_has_what_transformers_gives_it(read, base):
    template = "{{ tools | tojson }}{% generation %}{{ messages[0].content }}{% endgeneration %}"
    (base / "chat_template.jinja").write_text(template)
    (base / "config.json").write_text('{"eos_token_id": null}')
    lines = '{ "text": "ab"}\n' + json.dumps(RECORDS[2] | {"tools": ["<é>"]})
    assert read(lines, "data.txt")[0] == 'b["<é>"]Hi'


def test_plain_text_is_one_document_whose_end_is_held_out(read):
    text = "{ Not JSON. }\n" * 20
    learned, (training, validation) = read(text, "book.txt")
    assert (learned, len(training), len(validation)) == (text[1:] + "\2", 67, 3)


def test_a_pass_has_each_row_once_and_the_mean_weighs_tokens(read):
    _, (rows, _) = read("".join(map(chr, range(40, 140))), "book.txt")
    data = rows.batches(4, seed=0)
    passes = [np.concatenate([next(data)["tokens"][:, 0] for _ in range(6)]) for _ in range(2)]
    assert sorted(passes[0]) == sorted(passes[1]) == rows.tokens[:, 0].tolist()
    assert passes[0].tolist() != passes[1].tolist()
    _, (rows, _) = read(LINES)
    mean = lambda x: x["tokens"][:, 1:][x["mask"][:, 1:]].mean()  # noqa: E731
    assert rows.mean(mean, 4) == pytest.approx(mean(rows[:]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "is empty"),
        ('{"text": "a"}', "fills 1 rows"),
        (LINES + '{"text": "cut', "line 4, is not JSON"),
        (json.dumps(RECORDS, indent=1), "line 1, is not JSON .*one object on each line"),
        ('{"text": "\\ud83d"}', "line 1, has half a character"),
        ('{"content": "a"}', 'line 1, is not an object with "text"'),
        ('{"text": null}', 'line 1, is not an object with "text"'),
        ('{"messages": [{"from": "human"}]}', 'line 1, does not fit .* needs a "role"'),
    ],
)
def test_bad_data_is_refused_by_its_line(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)
