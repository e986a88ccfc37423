"""Collects the environment variables that the launcher sets on every host."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from zeropp_jax._cli.files import read_lines

_FORWARDED = re.compile(r"(JAX_|XLA_|NCCL_|PYTHON)\w*", re.ASCII)
_ASSIGNMENT = re.compile(r"(?:export\s+)?([A-Za-z_]\w*)\s*=([^\0]*)", re.ASCII)
_QUOTED = re.compile(r"""\s*(["'])((?:(?!\1).)*)\1(?:\s+#.*)?""")
_DEFAULT_FILE = ".deepspeed_env"


def collect(env_file: Path | None) -> dict[str, str]:
    """Returns the variables for each host. A later source wins over an earlier one.

    The sources are this process's environment, `.deepspeed_env` in the home folder and in the
    working folder, and `env_file`.
    """
    variables = {name: x for name, x in sorted(os.environ.items()) if _FORWARDED.fullmatch(name)}
    paths = [path for folder in (Path.home(), Path()) if (path := folder / _DEFAULT_FILE).exists()]
    for path in [*paths, env_file] if env_file else paths:
        variables.update(_read_env_file(path))
    return variables


def _read_env_file(path: Path) -> Iterator[tuple[str, str]]:
    """Reads lines of `NAME=value`. A value may be in quotes, and nothing in it is expanded."""
    for number, line in read_lines(path, "the env file"):
        if not (assignment := _ASSIGNMENT.fullmatch(line)):
            # The line may hold a secret, so it is not shown.
            raise ValueError(f"{path}, line {number}: it is not of the form NAME=value")
        name, value = assignment.groups()
        quoted = _QUOTED.fullmatch(value)
        value = quoted[2] if quoted else re.split(r"\s+#", value)[0].strip()
        yield name, os.fsdecode(value.encode())  # It is sent as UTF-8, whatever the locale.
