"""Compiles kernels for a card that is absent, and runs them in the PTX emulator.

`python emulated.py SCRIPT ARGUMENTS...` runs a script on four CPU devices, where every codec call
with `implementation="mosaic_gpu"` goes that way.
"""

import collections
import functools
import math
import os
import re
import runpy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np

import emulator
from lib import h100, ptx
from pallas_kernels import _internal

OPERATIONS = "quantize", "dequantize_sum", "requantize_sum", "quantize_difference", "add_difference"
FEW = 7  # The length of a dimension that stands for the end of a far longer one.
_kernels = {}  # The compiler reports a kernel only the first time.


def compile_kernel(device, f, *operands):
    """A function's only kernel, the grid of that, and the types of the results."""
    on_gpu = jax.NamedSharding(jax.sharding.Mesh([device], "gpu"), jax.P())
    traced = jax.jit(f, in_shardings=on_gpu).trace(*operands)
    lowered = traced.lower()
    [key] = re.findall(r'kernel_hash = "(.*?)", ', lowered.as_text())
    if key not in _kernels:
        compiled, [_kernels[key]] = ptx.compile_kernels(lowered)
        assert " fusion(" not in compiled.as_text()
    grid = re.findall(r"\d+", re.search(r"grid=\(.*?\)", str(traced.jaxpr))[0])
    return _kernels[key], tuple(map(int, grid)), traced.out_info


def room_of(operation, options):
    """The elements at the end of each row of its result that an operation leaves for flags."""
    return options["rows" if operation == "dequantize_sum" else "encoding"].room


def emulate(kernel, programs, operands, results, skipped=0, room=0):
    """Each dimension of length `FEW` is preceded by `skipped` entries, which must not be used.

    Nor must the last `room` elements of each row of the result be written.
    """

    def ranges(x):
        if not skipped or FEW not in x.shape:
            return {0: x}
        parts = x.reshape(math.prod(x.shape[: x.shape.index(FEW)]), -1)
        size, gap = parts[0].nbytes, parts[0].nbytes // FEW * skipped
        return {i * (gap + size) + gap: part for i, part in enumerate(parts)}

    results = jax.tree.leaves(results)
    unused = {0: np.int8(-1)}  # For padding, a thread reads the array's start and drops that.
    inputs = [emulator.Buffer(unused | ranges(np.asarray(x))) for x in jax.tree.leaves(operands)]
    if kernel.name == "quantize_difference":  # Parameters are in the order of their first use.
        inputs.reverse()
    outputs = [emulator.Buffer(ranges(np.zeros(x.shape, x.dtype))) for x in results]
    if room:
        size = results[0].dtype.itemsize
        outputs[0].writes[0].reshape(-1, results[0].shape[-1] * size)[:, -room * size :] = 1
    emulator.run(kernel.ptx, programs, inputs, outputs)
    return [
        np.concatenate(list(output.parts.values())).view(x.dtype).reshape(x.shape)
        for output, x in zip(outputs, results, strict=True)
    ]


def main():
    h100.compile_only()
    os.environ["JAX_NUM_CPU_DEVICES"] = "4"  # The examples then make up none of their own.
    jax.config.update("jax_num_cpu_devices", 4)
    card, calls = h100.devices(1, 1)[0], collections.Counter()
    lock = threading.Lock()

    def run(operation, compiled, *operands, **options):
        f = functools.partial(compiled, **options)
        if options["encoding"].implementation != "mosaic_gpu":
            calls["xla"] += 1
            return f(*operands)
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
        with ThreadPoolExecutor(1) as thread:  # It is outside this trace and its mesh.
            kernel, [programs], results = thread.submit(compile_kernel, card, f, *types).result()
        room = room_of(operation, options)

        def call(*arrays):
            calls[operation] += 1
            with lock:  # Four devices' threads would only fight over the interpreter.
                found = emulate(kernel, range(programs), arrays, results, room=room)
            return jax.tree.unflatten(jax.tree.structure(results), found)

        bare = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), results)
        out = jax.pure_callback(call, bare, *operands, vmap_method="sequential")
        varying = {axis for x in jax.tree.leaves(operands) for axis in _varying(x)}
        return jax.tree.map(
            lambda x: jax.lax.pcast(x, tuple(varying - _varying(x)), to="varying"), out
        )

    sys.argv.pop(0)
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    patched = {name: functools.partial(run, name, getattr(_internal, name)) for name in OPERATIONS}
    with mock.patch.multiple(_internal, **patched):
        runpy.run_path(sys.argv[0], run_name="__main__")
    print(f"Codec calls: {dict(calls)}")


def _varying(x):
    return jax.typeof(x).manual_axis_type.varying


if __name__ == "__main__":
    main()
