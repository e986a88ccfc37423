"""The environment variables that travel to every host."""

import os
import re
from pathlib import Path

from zeropp_jax._cli.files import read_lines

_FORWARDED = re.compile(r"(JAX_|XLA_|NCCL_|PYTHON)\w*", re.ASCII)
_ASSIGNMENT = re.compile(r"(?:export\s+)?([A-Za-z_]\w*)\s*=(.*)", re.ASCII)
_QUOTED = re.compile(r"""\s*(["'])((?:(?!\1).)*)\1(?:\s+#.*)?""")
_DEFAULT_FILE = ".deepspeed_env"


def forwarded() -> dict[str, str]:
    return {name: value for name, value in sorted(os.environ.items()) if _FORWARDED.fullmatch(name)}


def from_files(named: Path | None) -> dict[str, str]:
    """The variables in the home folder's file, the working folder's and a named one, in turn."""
    paths = [path for folder in (Path.home(), Path()) if (path := folder / _DEFAULT_FILE).exists()]
    variables: dict[str, str] = {}
    for path in [*paths, named] if named else paths:
        variables |= read_env_file(path)
    return variables


def read_env_file(path: Path) -> dict[str, str]:
    """Lines of `NAME=value`. A value may be in quotes, and nothing in it is expanded."""
    variables = {}
    for number, line in read_lines(path, "the env file"):
        if not (assignment := _ASSIGNMENT.fullmatch(line)):
            # The line may hold a secret, so it is not shown.
            raise ValueError(f"{path}, line {number}: it is not of the form NAME=value")
        name, value = assignment.groups()
        quoted = _QUOTED.fullmatch(value)
        variables[name] = quoted[2] if quoted else re.split(r"\s+#", value)[0].strip()
    return variables
