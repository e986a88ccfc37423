"""What the compiler makes of a program's Mosaic GPU kernels: their PTX, and what ptxas says."""

import contextlib
import dataclasses
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, Any
from unittest import mock

import jax

_DUMP = re.compile(
    r"\.target (?P<target>\w+).*?\.entry (?P<name>\w+)_mosaic_gpu_kernel\w*\(.*?"
    r"(?P<stack>\d+) bytes stack frame, (?P<spilled>\d+) bytes spill stores.*?"
    r"Used (?P<registers>\d+) registers",
    re.S,
)


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    target: str  # As in sm_90a.
    ptx: str
    registers: int  # Of one thread.
    spilled_bytes: int  # The same. Any other use of its stack counts too.

    def widest(self, access: str) -> int:
        """Returns the bytes of a thread's widest `"ld"` or `"st"` of global memory."""
        found = re.findall(rf"\b{access}\.global[.a-z]*?(?:\.v(\d))?\.[a-z](\d+)\s", self.ptx)
        return max(int(count or 1) * int(bits) // 8 for count, bits in found)


def compile_kernels(
    lowered: jax.stages.Lowered, options: dict[str, Any] | None = None
) -> tuple[jax.stages.Compiled, list[Kernel]]:
    """Compiles a program, and returns it with the kernels that are new to this process."""
    dumps = dict.fromkeys(["MOSAIC_GPU_DUMP_PTX", "MOSAIC_GPU_DUMP_PTXAS"], "1")
    with tempfile.TemporaryFile("w+") as file:
        with mock.patch.dict(os.environ, dumps), _standard_output(file):
            compiled = lowered.compile(options)
        file.seek(0)
        text = file.read()
    kernels = [
        Kernel(
            x["name"],
            x["target"],
            text[x.start("name") : x.end()],
            int(x["registers"]),
            max(int(x["stack"]), int(x["spilled"])),
        )
        for x in _DUMP.finditer(text)
    ]
    if not kernels or len(kernels) != text.count(".entry "):
        raise RuntimeError("The compiler did not report each kernel. Were they compiled before?")
    return compiled, kernels


@contextlib.contextmanager
def _standard_output(file: IO[str]) -> Iterator[None]:
    """Redirects the descriptor, since the compiler does not print through Python."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(file.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(original, 1)
        os.close(original)
