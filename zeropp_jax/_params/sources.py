"""Reads the `source=` argument, which says from which tensors of a file each leaf is made."""

import dataclasses
import difflib
import fnmatch
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from zeropp_jax import _checks
from zeropp_jax._pytree import flax_boxes
from zeropp_jax._pytree.int8 import Int8Weight
from zeropp_jax._pytree.tree import Entry, is_key
from zeropp_jax._safetensors.reader import Tensors

SourceFn = Callable[[str], Any]


class Part(NamedTuple):
    """A whole leaf, or one entry of a stack.

    Attributes:
      at: Its place along the stacked dimensions.
      names: The tensors that it is made from.
      convert: Makes it from those. `None` if it is one tensor as that is.
    """

    at: tuple[int, ...]
    names: tuple[str, ...]
    convert: Callable[..., Any] | None


@dataclasses.dataclass(frozen=True)
class Source:
    """Where one leaf comes from.

    Attributes:
      leaf: The leaf, with the type that it has in a file: PRNG keys are their data there.
      stack: The sizes of the dimensions along which its parts are stacked.
      parts: Those parts.
    """

    leaf: Entry
    stack: tuple[int, ...]
    parts: list[Part]

    @property
    def part_shape(self) -> tuple[int, ...]:
        return self.leaf.array.shape[len(self.stack) :]

    def converted(self, part: Part, tensors: Iterable[np.ndarray]) -> np.ndarray:
        """Makes a part from these values of its tensors."""
        made = np.asarray(part.convert(*tensors) if part.convert else next(iter(tensors)))
        if made.shape != self.part_shape:
            raise ValueError(_mismatch(self, f"{', '.join(part.names)}, converted,", made.shape))
        return made


def check_arguments(source: Any, ignore: Any) -> None:
    if isinstance(ignore, str):
        raise _checks.invalid("ignore", ignore, f"a list of patterns, such as [{ignore!r}]")
    if source is not None and not callable(source):
        raise ValueError("source is not a function of a leaf's path: for a dict, pass its .get.")


def is_ignored(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def is_seed(leaf: Entry) -> bool:
    """Returns whether a leaf is a PRNG key or its count, which a model's file need not have."""
    return is_key(leaf.array) or flax_boxes.is_variable(leaf.box, "RngState")


def finder(
    source: SourceFn | None, leaves: Sequence[Entry], tensors: Tensors
) -> Callable[[Entry], Source | None]:
    """Returns a function that finds a leaf's source, by the user's function or by default."""
    default = None if source else _default_answers(leaves, tensors)

    def find(leaf: Entry) -> Source | None:
        answer = default(leaf) if default else source and source(leaf.path)
        return None if answer is None else Source(_as_stored(leaf), *_parts(leaf.path, answer))

    return find


def _default_answers(leaves: Sequence[Entry], tensors: Tensors) -> Callable[[Entry], Any]:
    """Finds each leaf's tensor by the name that `zeropp export` gives, or its path with dots."""
    names = {name: name for name in tensors.stored}
    if not any(_find(leaf.path, names) for leaf in leaves):
        # An NNX model's state may have been saved as several trees, and those lead the names.
        shorter = {name.partition("/")[2]: name for name in names}
        names = shorter if len(shorter) == len(names) else names

    def answer(leaf: Entry) -> Any:
        name = _find(leaf.path, names)
        if name is None:
            return None if is_seed(leaf) else leaf.path
        scales = f"{name.removesuffix('codes')}scales"
        is_int8 = name.endswith("/codes") and scales in tensors.stored
        if is_int8 and not leaf.path.endswith("codes") and leaf.array.dtype != np.int8:
            return (name, scales), lambda x, y: Int8Weight(x, y, np.float32).dequantize()
        return name

    return answer


def _find(path: str, names: dict[str, str]) -> str | None:
    """Looks a path up. An export also names the key inside a Flax box, and int8 codes."""
    stem = path.removesuffix("/scales")
    boxed = f"{stem}/value{path[len(stem) :]}"
    tried = path, path.replace("/", "."), f"{path}/value", boxed, f"{path}/codes", f"{boxed}/codes"
    return next((names[name] for name in tried if name in names), None)


def _as_stored(leaf: Entry) -> Entry:
    if not is_key(leaf.array):
        return leaf
    keys = jax.ShapeDtypeStruct(leaf.array.shape, leaf.array.dtype)
    return leaf._replace(array=jax.eval_shape(jax.random.key_data, keys))


def _parts(path: str, answer: Any) -> tuple[tuple[int, ...], list[Part]]:
    """Checks what `source` returned for a leaf. Returns the shape of its stack, and its parts."""
    match answer:
        case list():
            inner = [_parts(path, x) for x in answer]
            shapes = {shape for shape, _ in inner}
            if len(shapes) > 1:
                raise ValueError(f"source returned lists of different lengths for {path}.")
            parts = [x._replace(at=(i, *x.at)) for i, (_, xs) in enumerate(inner) for x in xs]
            return (len(answer), *next(iter(shapes), ())), parts
        case str():
            return (), [Part((), (answer,), None)]
        case (str(name), convert) if convert is None or callable(convert):
            return (), [Part((), (name,), convert)]
        case ([*names], convert) if callable(convert) and {*map(type, names)} == {str}:
            return (), [Part((), tuple(names), convert)]
    raise ValueError(
        f"source returned {answer!r} for {path}: return a tensor's name, a pair of one or several "
        "names and a function, a list of those, or None."
    )


def faults_of(sources: Iterable[Source], tensors: Tensors) -> list[str]:
    """Lists all that the files' headers show to be wrong with these sources."""
    faults: list[str] = []
    for source in sources:
        path, shape = source.leaf.path, source.leaf.array.shape
        if shape[: len(source.stack)] != source.stack:
            listed = " x ".join(map(str, source.stack))
            faults.append(f"{path} has the shape {shape}, but its source lists {listed} layers")
        for name, convert in ((name, x.convert) for x in source.parts for name in x.names):
            if name not in tensors.stored:
                near = difflib.get_close_matches(name, tensors.stored, 1) if len(faults) < 5 else []
                hint = "".join(f" (the nearest is {x})" for x in near)
                faults.append(f"{path} needs the tensor {name}, which is missing{hint}")
            elif convert is None and tensors.stored[name].shape != source.part_shape:
                faults.append(_mismatch(source, name, tensors.stored[name].shape))
    return faults


def refuse(faults: list[str], tensors: Tensors) -> None:
    """Raises if there are any faults, and lists the first few."""
    if faults:
        more = [f"and {len(faults) - 5} more"] if len(faults) > 5 else []
        title = f"{tensors.path} does not fit the model:"
        raise ValueError("\n  ".join([title, *faults[:5], *more]))


def _mismatch(source: Source, name: str, found: tuple[int, ...]) -> str:
    wanted = source.part_shape
    hint = f": use the source ({name!r}, np.transpose)" if found[::-1] == wanted else ""
    return f"{source.leaf.path} needs the shape {wanted}, but {name} gives {found}{hint}"
