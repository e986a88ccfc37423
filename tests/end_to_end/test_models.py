"""The models of docs/models.md are exact without codecs, and compressed with them."""

import re
from pathlib import Path

import pytest

import models
from helpers import mesh_of
from lib.zoo import MODELS

pytestmark = pytest.mark.slow
PAGE = (Path(__file__).parents[2] / "docs/models.md").read_text("utf-8")


@pytest.mark.parametrize("name", MODELS)
def test_gradients_are_one_devices(name):
    assert models.gradient_error(name, mesh_of()) <= 1e-5


@pytest.mark.parametrize("name", MODELS)
def test_the_step_sends_at_most_13_bits_and_what_the_docs_say(name):
    bits, activations = models.cross_node_bits(name, mesh_of())
    sorts_across_devices = name == "Dropless experts"
    assert bits - activations * sorts_across_devices <= 13
    documented = re.search(rf"^\| {name} \|[^|]*\|[^|]*\| ([\d.]+) \|", PAGE, re.M)
    assert bits == pytest.approx(float(documented[1]), abs=0.1)
