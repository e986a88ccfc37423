"""Checks a config against the table of keys, and fills in its `"auto"` values."""

import difflib
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NoReturn

from zeropp_jax import _checks
from zeropp_jax._deepspeed import keys
from zeropp_jax._deepspeed.keys import BATCH, TYPES, ZERO, canonical
from zeropp_jax._deepspeed.reading import Source, read
from zeropp_jax._deepspeed.values import TEXT, Key
from zeropp_jax._errors import warn

_MOST_PROBLEMS = 10
_EVERY_KEY = keys.KEYS | {
    name: key for x in TYPES for kind in TYPES[x] for name, key in keys.params_of(x, kind).items()
}
_TOP_WORDS = {name.partition(".")[0] for name in (*_EVERY_KEY, *keys.ALIASES)}
_ALL_WORDS = {word for name in (*_EVERY_KEY, *keys.ALIASES) for word in name.split(".")}


class Settings:
    """A config's values by their dotted keys, with DeepSpeed's defaults for those that it lacks.

    Problems are collected while the config is read, and `check` raises them together. So are
    remarks on what is done otherwise than the config says, for the one warning of `announce`.

    Attributes:
      given: The values that the config has, or that `auto` has filled in.
      unfilled: The keys that are still `"auto"`, and whether each has to be filled in.
    """

    def __init__(self, source: Source, auto: Mapping[str, Any] | None, ignore: Iterable[str]):
        self._auto, self._ignored = _checked_auto(auto), _checked_ignore(ignore)
        self._name, content = read(source)
        self.given: dict[str, Any] = {}
        self.unfilled: dict[str, bool] = {}
        self._keys, self._problems = dict(keys.KEYS), list[str]()
        self._spelt: dict[str, str] = {}
        self._remarks: list[str] = []
        self._foreign: list[str] = []
        self._read_section("", content)

    def __getitem__(self, name: str) -> Any:
        return self.given.get(name, self._keys[name].default)

    def params(self, section: str) -> dict[str, Any]:
        """Returns the `params` of the section "optimizer" or "scheduler", with their defaults."""
        return {x: self[f"{section}.params.{x}"] for x in TYPES[section][self[f"{section}.type"]]}

    def ask_for(self, name: str, asker: str) -> None:
        """Takes a key that the config lacks from `auto`, or notes that `asker` needs it."""
        if name not in self._auto:
            self._note(f'{asker} needs {name}, which is missing: pass auto={{"{name}": ...}}.')
        else:
            self._keys[name] = _EVERY_KEY[name]
            self._read_value(name, name, "auto")

    def check(self, *, complete: bool = True) -> None:
        """Raises one error that lists every problem.

        Unless `complete` is false, an `"auto"` that has to be filled in is a problem too.
        """
        missing = [name for name, needed in self.unfilled.items() if needed and complete]
        if sum(name in self.given for name in BATCH) > 1:
            missing = [name for name in missing if name not in BATCH]
        problems = list(self._problems)
        if missing:
            problems.append(self._ask_for_auto(missing))
        if problems:
            self.fail(*problems)

    def fail(self, *problems: str) -> NoReturn:
        """Raises a `ValueError` that names the config."""
        raise ValueError(self._listed(problems))

    def remark(self, text: str) -> None:
        self._remarks.append(text)

    def announce(self) -> None:
        """Issues one warning with all remarks, if there are any."""
        remarks = list(self._remarks)
        if self._foreign:
            more = " and more" if self._foreign[_MOST_PROBLEMS:] else ""
            names = ", ".join(self._foreign[:_MOST_PROBLEMS]) + more
            remarks.append(f"These are no keys of DeepSpeed's, and are passed over: {names}.")
        if remarks:
            warn(self._listed(remarks))

    def _listed(self, lines: Collection[str]) -> str:
        return ("\n  " if len(lines) > 1 else " ").join([f"In {self._name}:", *lines])

    def _ask_for_auto(self, missing: list[str]) -> str:
        names = ", ".join(self._spelt.get(x, x) for x in missing)
        text = f'"auto" needs a value for {names}: pass auto={{"{missing[0]}": ...}}.'
        if any(name in BATCH for name in missing):
            text += " Any two batch sizes give the third."
        if optional := [self._spelt.get(x, x) for x, needed in self.unfilled.items() if not needed]:
            text += f" These keep their defaults without one: {', '.join(optional)}."
        return text

    def _note(self, problem: str) -> None:
        self._problems.append(problem)
        if len(self._problems) == _MOST_PROBLEMS:
            self.fail(*self._problems, "There may be more.")

    def _read_section(self, prefix: str, section: Mapping[Any, Any]) -> None:
        """Reads an object's keys. `prefix` is its dotted path, as the config spells it."""
        for word, value in section.items():
            spelt = f"{prefix}{word!s:.200}"
            name, plain = canonical(spelt), "." not in str(word) and word not in ("", "*")
            if name in self._ignored:
                continue
            if plain and name in self._spelt:
                self._note(f"{spelt} is a duplicate of {self._spelt[name]}: keep one.")
            elif plain and (name in self._keys or _children(name, self._keys)):
                self._spelt[name] = spelt
                read = self._read_value if name in self._keys else self._read_object
                read(name, spelt, value)
            elif not prefix and _is_foreign(spelt):
                self._foreign.append(spelt)
            elif canonical(f"{prefix}*") not in self._keys or _is_near(name, self._keys):
                kind = self.given.get(prefix.replace(".params.", ".type"))
                what = f"a parameter of {kind}" if kind else "a key of DeepSpeed's"
                hint = _hint(name, self._keys) if plain else "Nest one object in another."
                self._note(f"{spelt} is not {what}. {hint} Or {_pass_over(spelt)}.")

    def _read_object(self, name: str, spelt: str, value: Any) -> None:
        if name == ZERO and isinstance(value, bool):
            value = {"stage": int(value)}
        if not isinstance(value, Mapping | None):
            self._note(f"{spelt}={reprlib.repr(value)} is not valid: use an object.")
        elif value and (name not in TYPES or self._read_type(name, value)):
            rest = {x: value[x] for x in value if x != "type" or name not in TYPES}
            self._read_section(f"{spelt}.", rest)

    def _read_type(self, section: str, content: Mapping[Any, Any]) -> bool:
        """Reads an optimizer's or scheduler's type, and returns whether it is supported.

        The type decides which keys its `params` may have.
        """
        name, kinds = f"{section}.type", {kind.lower(): kind for kind in TYPES[section]}
        if name in self._ignored:
            return False
        if content.get("type") is None:
            self._note(f"{name} is missing: name one, or {_pass_over(section)}.")
        self._read_value(name, name, content.get("type"))
        if (given := TEXT.parse(self.given.pop(name, None))) is None:
            return False
        if given.lower() not in kinds:
            self._note(
                f"{name}={reprlib.repr(given)} is not supported: use {', '.join(kinds.values())}, "
                f"or pass your own optimizer= and {_pass_over(section)}."
            )
            return False
        self.given[name] = kinds[given.lower()]
        self._keys |= keys.params_of(section, self.given[name])
        return True

    def _read_value(self, name: str, spelt: str, value: Any) -> None:
        """Checks and stores one value. `name` is its canonical key, and `spelt` the config's."""
        key, is_auto = self._keys[name], isinstance(value, str) and value == "auto"
        if is_auto and name not in self._auto:
            self.unfilled[name] = not key.optional
            return
        value = self._auto[name] if is_auto else value
        if value is None and key.default is None:
            return
        shown = f"{spelt}={reprlib.repr(value)}{' (from auto)' if is_auto else ''}"
        if value is None or (parsed := key.parse(value)) is None:
            self._note(f"{shown} is not valid: use {key.wanted}.")
        elif key.lacking and key.asks(parsed):
            whole = spelt.removesuffix(".device").removesuffix(".enabled")
            self._note(
                f"{shown} asks for {key.lacking}, which is not supported: to train without it, "
                f"{_pass_over(whole)}."
            )
        else:
            self.given[name] = parsed
            if key.differs and key.asks(parsed):
                self.remark(f"{spelt} is on, but {key.differs}. That does not change results.")


def _checked_auto(auto: Any) -> dict[str, Any]:
    """Checks the keys of `auto`. Those that this config does not need are allowed."""
    if not isinstance(auto, Mapping | None):
        raise _checks.invalid("auto", auto, "a dictionary of dotted keys")
    values = {canonical(str(name)): value for name, value in (auto or {}).items()}
    for name in values:
        parts = name.split(".")
        above = (".".join(parts[:n]) for n in range(1, len(parts)))
        if name not in _EVERY_KEY and not any({x, f"{x}.*"} & _EVERY_KEY.keys() for x in above):
            hint = _hint(name, _EVERY_KEY)
            raise ValueError(f"auto has {name!r}, which is not the dotted key of a value. {hint}")
    return values


def _checked_ignore(ignore: Any) -> set[str]:
    listed = isinstance(ignore, Iterable) and not isinstance(ignore, str)
    names = list(ignore) if listed else []
    if not (listed and all(isinstance(name, str) for name in names)):
        example = '["curriculum_learning"]'
        raise _checks.invalid("ignore", ignore, f"a list of dotted keys, such as {example}")
    return set(map(canonical, names))


def _children(section: str, names: Iterable[str]) -> set[str]:
    """Returns the words that can follow `section` in a dotted key. The top section is ""."""
    prefix = f"{section}." if section else ""
    return {x.removeprefix(prefix).partition(".")[0] for x in names if x.startswith(prefix)} - {"*"}


def _is_foreign(word: str) -> bool:
    """Returns whether a key at the top is some trainer's own: like no real key, of any section."""
    first = word.partition(".")[0].lower()
    if "comment" in first:  # It is close to `comet`.
        return True
    is_near = difflib.get_close_matches(first, _TOP_WORDS, 1, 0.75)
    return not (is_near or difflib.get_close_matches(first, _ALL_WORDS, 1, 0.9))


def _is_near(name: str, known: Iterable[str]) -> bool:
    """Returns whether a key in an unchecked section is probably a misspelt known key."""
    section, _, word = name.rpartition(".")
    return bool(difflib.get_close_matches(word.lower(), _children(section, known), 1, 0.8))


def _hint(name: str, known: Mapping[str, Key]) -> str:
    """Suggests the key of this name in another section, or else the most similar one."""
    section, _, word = name.rpartition(".")
    names: Collection[str] = [*known, *keys.ALIASES]
    sections = {x.rpartition(".")[0] for x in names}
    found = [x for x in (*names, *sorted(sections)) if x.rpartition(".")[2] == word and x != name]
    near = difflib.get_close_matches(word.lower(), _children(section, names), 1)
    found += [f"{section}.{x}".lstrip(".") for x in near]
    found += difflib.get_close_matches(name, names, 1, 0.8)
    return f"Did you mean {found[0]}?" if found else "Remove it."


def _pass_over(name: str) -> str:
    return f'list "{name}" in ignore'
