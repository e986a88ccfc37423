"""How a hop is quantized."""

import dataclasses
from typing import Any

import pallas_kernels
from pallas_kernels import Implementation
from zeropp_jax import _checks


@dataclasses.dataclass(frozen=True)
class Codec:
    """Symmetric blockwise quantization, with one float32 scale a block.

    Attributes:
      bits: 8, 4 or 2. Two bits give three levels, which suits only weight differences.
      block_size: The number of elements that share a scale: a power of two from 8 to 4096. Smaller
        blocks lose less, and an element costs `bits + 32 / block_size` bits on the wire.
      hadamard: Whether each 32 consecutive elements are mixed before rounding, and unmixed after
        decoding. That spreads outliers, and costs no bits.
      implementation: The kernels that encode and decode: `"mosaic_gpu"`, `"mosaic_tpu"` or `"xla"`.
        `None` leaves that to the plan, and else to the platform. The format is the same.

    Example:
      >>> import zeropp_jax as zpp
      >>> int4 = zpp.Codec(4, 64, hadamard=True)
      >>> zero = zpp.Zero.plus_plus(zpp.make_mesh(), quantized_gradients=(None, int4))
    """

    bits: int = 8
    block_size: int = 256
    hadamard: bool = dataclasses.field(default=False, kw_only=True)
    implementation: Implementation | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        pallas_kernels.check_format(self.bits, self.block_size, self.hadamard)
        pallas_kernels.check_implementation(self.implementation)
        for name, kind in ("bits", int), ("block_size", int), ("hadamard", bool):
            object.__setattr__(self, name, kind(getattr(self, name)))  # They may be NumPy's.

    def __str__(self) -> str:
        return f"int{self.bits}/{self.block_size}{' Hadamard' if self.hadamard else ''}"


CodecPair = tuple[Codec | None, Codec | None]  # For gradients: inside a node, and across nodes.
# How users name a codec anywhere: itself, its bits, `True` for the usual one, or `False` or `None`.
CodecLike = Codec | int | bool | None
GradientCodecsLike = CodecLike | str | tuple[CodecLike, CodecLike]

# Users rely on these: a better recipe gets a name of its own.
_WEIGHTS, _DIFFERENCES = Codec(8, 256), Codec(4, 256)
_GRADIENTS = {
    "hadamard": (Codec(8, 128, hadamard=True), Codec(4, 128, hadamard=True)),
    "paper": (Codec(4, 2048), Codec(4, 2048)),
}
_FORMS = "True, False, 8, 4 or 2 bits, or a Codec"


def untransformed(codec: Codec) -> Codec:
    return dataclasses.replace(codec, hadamard=False)


def weight_codec(name: str, given: Any) -> Codec | None:
    """Returns the codec for weight all-gathers that the argument called `name` stands for."""
    return _codec(name, given, _WEIGHTS)


def difference_codec(name: str, given: Any) -> Codec:
    """The same for weight differences. They are always quantized, so `None` is the usual codec."""
    if codec := _codec(name, True if given is None else given, _DIFFERENCES):
        return codec
    raise _checks.invalid(name, given, "8, 4 or 2 bits, or a Codec")


def gradient_codecs(name: str, given: Any) -> CodecPair:
    """The same for the two hops of gradients. One codec stands for both, and a name for a pair."""
    if isinstance(given, str) and given in _GRADIENTS:
        return _GRADIENTS[given]
    forms = f"{_FORMS}, a pair (in-node, cross-node) of those, or one of {list(_GRADIENTS)}"
    pair = given if isinstance(given, tuple | list) and len(given) == 2 else (given, given)
    in_node, cross_node = _GRADIENTS["hadamard"]
    return _codec(name, pair[0], in_node, forms), _codec(name, pair[1], cross_node, forms)


def _codec(name: str, given: Any, usual: Codec, forms: str = _FORMS) -> Codec | None:
    if given is None or isinstance(given, Codec):
        return given
    if _checks.is_integer(given) and given in (8, 4, 2):
        block_size = 64 if given == 2 else usual.block_size
        return dataclasses.replace(usual, bits=given, block_size=block_size)
    return usual if _checks.flag(name, given, forms) else None
