"""The models of docs/models.md are exact without codecs, and compressed with them."""

import re
from pathlib import Path

import jax
import pytest

import models
import whole_steps
from helpers import mesh_of
from lib.techniques import CUSTOM_RULES
from lib.zoo import MODELS

pytestmark = pytest.mark.slow
PAGE = (Path(__file__).parents[2] / "docs/models.md").read_text("utf-8")


@pytest.mark.parametrize("name", MODELS)
def test_gradients_are_one_devices(name):
    assert models.gradient_error(name, mesh_of()) <= 1e-5


@pytest.mark.parametrize("name", MODELS)
def test_the_step_sends_at_most_13_bits_and_what_the_docs_say(name):
    bits, activations, audited = models.cross_node_bits(name, mesh_of())
    assert audited == pytest.approx(bits, rel=0.02)
    sorts_across_devices = name == "Dropless experts"
    assert bits - activations * sorts_across_devices <= 13
    documented = re.search(rf"^\| {name} \|[^|]*\|[^|]*\| ([\d.]+) \|", PAGE, re.M)
    assert bits == pytest.approx(float(documented[1]), abs=0.1)


@pytest.mark.parametrize("name", CUSTOM_RULES)
def test_a_librarys_custom_rule_gives_one_devices_gradients(name):
    assert whole_steps.gradient_error(CUSTOM_RULES[name], mesh_of()) <= 1e-5


MOST_BITS = dict.fromkeys(CUSTOM_RULES, 13) | {
    "Muon": 46,
    "A bfloat16 teacher": 12.8 + 16,
    "Chunks of the flattened tokens": float("inf"),
}


@pytest.mark.parametrize("microbatches", [1, 8])
@pytest.mark.parametrize("name", whole_steps.CASES)
def test_a_whole_step_keeps_its_limit_and_sends_what_the_docs_say(name, microbatches):
    bits, audited = whole_steps.cross_node_bits(name, jax.devices(), microbatches)
    assert audited == pytest.approx(bits, rel=0.02)
    assert bits <= MOST_BITS.get(name, 12.8)
    documented = re.search(rf"^\| {re.escape(name)} \| ([\d.]+) \| ([\d.]+) \|", PAGE, re.M)
    left_to_xla = name == "Chunks of the flattened tokens"  # Its versions move rows differently.
    assert bits == pytest.approx(
        float(documented[1 + (microbatches > 1)]), rel=0.5 if left_to_xla else 0.01
    )
