"""Collects the environment variables that the launcher sets on every host.

An env file's value becomes a word for the host's `sh`. All of it is quoted, except for references
to variables and `~`, so the shell expands those and can run nothing.
"""

import dataclasses
import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from zeropp_jax._cli.files import read_lines
from zeropp_jax._cli.remote.openssh import LOCAL_SHELL

_FORWARDED = re.compile(r"(JAX_|XLA_|NCCL|PYTHON|UCX|MV2|MLFLOW)\w*|LIBTPU_INIT_ARGS", re.ASCII)
_ASSIGNMENT = re.compile(r"(?:export\s+)?([A-Za-z_]\w*)\s*=([^\0]*)", re.ASCII)
_QUOTED = re.compile(r"""\s*(["'])((?:(?!\1).)*)\1(?:\s+#.*)?""")
_SPECIAL = re.compile(
    r"\\\$|\$(?P<name>[A-Za-z_]\w*)|\$\{(?P<start>[A-Za-z_]\w*(?::?[-+]|\}))?|\}", re.ASCII
)
_DEFAULT_FILE = ".deepspeed_env"


@dataclasses.dataclass(frozen=True)
class Environment:
    """The user's variables for each host.

    Attributes:
      forwarded: The launcher's own.
      lines: The names in the env files, in their order, each with its value as a shell's word.
    """

    forwarded: dict[str, str]
    lines: list[tuple[str, str]]

    def commands(self, job: Mapping[str, str]) -> list[str]:
        """Returns the commands that set these. Lines can read the `job`'s, but not change them."""
        known = shlex.join(["export", *map("=".join, {**self.forwarded, **job}.items())])
        lines = [f"{name}={word} && export {name}" for name, word in self.lines if name not in job]
        return [known, *lines]

    def here(self, name: str) -> str | None:
        """Returns the value that a variable will have on this machine."""
        if name not in dict(self.lines):
            return os.environ.get(name)
        script = " && ".join([*self.commands({"RANK": "0"}), f'printf %s "${name}"'])
        return os.fsdecode(subprocess.check_output(LOCAL_SHELL, input=os.fsencode(script)))


def collect(env_file: Path | None) -> Environment:
    """Reads the env file of the home folder, that of the working folder, and `env_file`."""
    forwarded = {name: x for name, x in sorted(os.environ.items()) if _FORWARDED.fullmatch(name)}
    named = os.path.expanduser(os.environ.get("DS_ENV_FILE", ""))
    paths = [
        x for folder in (Path.home(), Path()) if (x := folder / (named or _DEFAULT_FILE)).exists()
    ]
    if named and not paths:
        raise ValueError(f"DS_ENV_FILE names {named}, which is not here nor in the home folder")
    # A file that is read twice would add to a search path twice.
    last = {x.resolve(): x for x in reversed([*paths, env_file] if env_file else paths)}
    return Environment(forwarded, [line for x in reversed(last.values()) for line in _read(x)])


def _read(path: Path) -> Iterator[tuple[str, str]]:
    """Reads lines of `NAME=value`. A line may hold a secret, so no message shows one."""
    for number, line in read_lines(path, "the env file"):
        if not (assignment := _ASSIGNMENT.fullmatch(line)):
            raise ValueError(f"{path}, line {number}: it is not of the form NAME=value")
        name, value = assignment.groups()
        quoted = _QUOTED.fullmatch(value)
        quote, value = quoted.groups() if quoted else ("", re.split(r"\s+#", value)[0].strip())
        word = shlex.quote(value) if quote == "'" else _expanding(value, tilde=not quote)
        if word is None:
            raise ValueError(
                f"{path}, line {number}: only $NAME, ${{NAME}}, ${{NAME:-text}} and "
                "${NAME:+text} are expanded: put the value in single quotes to keep it as text"
            )
        yield name, os.fsdecode(word.encode())  # It is sent as UTF-8, whatever the locale.


def _expanding(value: str, *, tilde: bool) -> str | None:
    """Returns a word that expands variables and nothing else, or `None` for an unknown `${`."""
    # A shell expands `~` only between unquoted colons and slashes.
    unsafe = re.compile(rf"[^\w/:.,=+@%{'~' if tilde else ''}-]+", re.ASCII)
    text = lambda x: unsafe.sub(lambda run: shlex.quote(run[0]), x)  # noqa: E731
    word, end, depth = "", 0, 0
    for found in _SPECIAL.finditer(value):
        word, end = word + text(value[end : found.start()]), found.end()
        if found["name"]:
            word += f"${{{found['name']}}}"
        elif found["start"]:
            word, depth = word + found[0], depth + (not found[0].endswith("}"))
        elif found[0] == "${":
            return None
        elif found[0] == "}" and depth:
            word, depth = word + "}", depth - 1
        else:
            word += text(found[0][-1])
    return None if depth else word + text(value[end:])
