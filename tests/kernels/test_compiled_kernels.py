"""The kernels as they are compiled for each card: their registers, and what their PTX computes."""

import dataclasses
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import codec_cases
import emulated
from codec_cases import wire
from emulated import FEW, emulate
from lib import h100
from pallas_kernels._format import BITS, BLOCK_SIZES
from pallas_kernels._rows import Rows

# Mosaic compiles for one kind of card in a process, so the others get a pytest of their own.
CAPABILITY = tuple(map(int, os.environ.get("TEST_COMPUTE_CAPABILITY", "9.0").split(".")))


@pytest.fixture
def compile_kernel(h100s):
    def compile_kernel(f, *operands):
        kernel, *rest = emulated.compile_kernel(card, f, *operands)
        assert re.fullmatch(r"sm_{}{}a?".format(*CAPABILITY), kernel.target)
        assert kernel.spilled_bytes == 0
        return kernel, *rest

    [card] = h100.devices(1, 1, CAPABILITY)
    with h100.targeting(CAPABILITY):
        yield compile_kernel


def verify(compile_kernel, case):
    kernel, [programs], results = compile_kernel(case.function("mosaic_gpu"), *case.operands)
    case.verify(emulate(kernel, range(programs), case.operands, results))
    return kernel


@pytest.mark.parametrize("name", codec_cases.CASES)
def test_the_compiled_kernels_match_numpy(compile_kernel, name):
    verify(compile_kernel, codec_cases.named(name))


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize(
    "block_size",
    [x if x in (128, 256, 4096) else pytest.param(x, marks=pytest.mark.slow) for x in BLOCK_SIZES],
)
def test_every_format_compiles_without_spills_and_matches_numpy(compile_kernel, block_size, bits):
    verify(compile_kernel, codec_cases.of_format(block_size, bits))


@pytest.mark.usefixtures("h100s")
def test_the_kernels_are_the_default():
    case, mesh = (
        codec_cases.named("requantize"),
        jax.sharding.Mesh(h100.devices(1, 1, CAPABILITY), "x"),
    )
    f = jax.jit(case.function(None), in_shardings=jax.NamedSharding(mesh, jax.P()))
    with h100.targeting(CAPABILITY):
        assert "mosaic_gpu" in f.lower(*case.operands).as_text()


@pytest.mark.slow
@pytest.mark.usefixtures("h100s")
@pytest.mark.parametrize("capability", ["8.0", "8.9", "10.0", "12.0"])
def test_other_cards(capability):
    """Runs this file's other tests, none of which is marked as slow."""
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-pno:cacheprovider", "-mnot slow"]
    variables = os.environ | {"TEST_COMPUTE_CAPABILITY": capability}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-5000:]
    assert "skipped" not in done.stdout


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (codec_cases.quantize, [jnp.bfloat16]),
        (codec_cases.dequantize_sum, [jnp.bfloat16, 9]),
        (codec_cases.requantize_sum, [4, 2]),
        (codec_cases.quantize_difference, [jnp.bfloat16]),
        (codec_cases.add_difference, [jnp.bfloat16]),
    ],
)
def test_the_end_of_six_billion_elements(compile_kernel, make, arguments):
    """Only the last programs run, and only the memory that they should use exists."""
    rows, skipped = Rows((FEW, 25, 3, 40), (0, 2), 1000), 2**21
    case = make(rows, wire(8, 128, True), *arguments)

    def longer(shape):
        return tuple(n + skipped * (n == FEW) for n in shape)

    f = case.function("mosaic_gpu", rows=dataclasses.replace(rows, shape=longer(rows.shape)))
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(longer(x.shape), x.dtype), case.operands)
    kernel, [programs], _ = compile_kernel(f, *types)
    operands, first = case.operands, programs * skipped // (skipped + FEW)
    if case.operation == "quantize_difference":
        operands, first = (*operands[:2], np.int32(operands[2] + 3 * skipped)), 0
    results = jax.tree.leaves(jax.eval_shape(case.function("xla"), *case.operands))
    case.verify(emulate(kernel, range(first, programs), operands, results, skipped))


def test_a_mapped_kernel_stays_aligned_in_rows_of_odd_length(compile_kernel):
    case = codec_cases.named("quantize-flat")
    x = np.stack([np.ones_like(*case.operands), *case.operands])
    kernel, grid, results = compile_kernel(jax.vmap(case.function("mosaic_gpu")), x)
    encoded = emulate(kernel, list(np.ndindex(grid[::-1])), x, results)
    case.verify([part[1] for part in encoded])


def test_64_bit_mode_changes_nothing(compile_kernel):
    with jax.enable_x64():
        verify(
            compile_kernel, codec_cases.dequantize_sum(codec_cases.ODD, wire(8, 64, True), "f4", 9)
        )


def test_a_weight_that_is_split_by_columns_is_accessed_at_full_width(compile_kernel):
    rows = Rows((32, 4, 48), (1,), 32 * 48)
    encode = verify(compile_kernel, codec_cases.quantize(rows, wire(8, 128, True), jnp.bfloat16))
    decode = verify(compile_kernel, codec_cases.dequantize_sum(rows, wire(8, 256), jnp.bfloat16))
    assert [x.widest(access) for x in (encode, decode) for access in ("ld", "st")] == [16, 8, 8, 16]


def test_a_sum_over_32_nodes_is_no_longer_than_twice_that_over_8(compile_kernel):
    def length(terms):
        case = codec_cases.dequantize_sum(codec_cases.ROWS, wire(4, 128, True), jnp.float32, terms)
        return verify(compile_kernel, case).ptx.count(";")

    assert length(32) < 2 * length(8)
