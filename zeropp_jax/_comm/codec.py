"""How a hop is quantized."""

import dataclasses
from typing import Any

import pallas_kernels
from pallas_kernels import Implementation
from pallas_kernels._internal import is_mid_rise
from zeropp_jax import _checks


@dataclasses.dataclass(frozen=True)
class Codec:
    """Symmetric blockwise quantization, with one scale a block.

    Attributes:
      bits: 8, 4, 3, 2 or 1. Unless they are mid-rise, two bits give three levels, which suits only
        weight differences. So does one bit, the sign.
      block_size: The number of elements that share a scale: a power of two from 8 to 4096. Smaller
        blocks lose less, and an element costs `bits + 32 / block_size` bits on the wire.
      hadamard: Whether each 32 consecutive elements are mixed before rounding, and unmixed after
        decoding. That spreads outliers, and costs no bits.
      mid_rise: Whether the levels lie halfway between whole numbers, with none for zero, and follow
        the block's root mean square. It is always so for 1 and 3 bits. Blocks are then of 32 to
        1024, and a scale takes 16 bits.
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
    mid_rise: bool = dataclasses.field(default=False, kw_only=True)
    implementation: Implementation | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        pallas_kernels.check_format(self.bits, self.block_size, self.hadamard, self.mid_rise)
        pallas_kernels.check_implementation(self.implementation)
        for name, kind in ("bits", int), ("block_size", int), ("hadamard", bool):
            object.__setattr__(self, name, kind(getattr(self, name)))  # They may be NumPy's.
        object.__setattr__(self, "mid_rise", is_mid_rise(self.bits, self.mid_rise))

    def __str__(self) -> str:
        kind = f"{self.bits}-bit mid-rise" if self.mid_rise else f"int{self.bits}"
        kind = "signs" if self.bits == 1 else kind
        return f"{kind}/{self.block_size}{' Hadamard' if self.hadamard else ''}"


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
_FORMS = "True, False, 8, 4, 3, 2 or 1 bits, or a Codec"
_BLOCK_SIZES = {3: 64, 2: 64, 1: 128}  # By bits, where the usual ones would be too long.


def untransformed(codec: Codec) -> Codec:
    return dataclasses.replace(codec, hadamard=False)


def weight_codec(name: str, given: Any) -> Codec | None:
    """Returns the codec for weight all-gathers that the argument called `name` stands for."""
    return _codec(name, given, _WEIGHTS)


def optional_difference_codec(name: str, given: Any) -> Codec | None:
    """The same for the plan's weight differences, which are off by default."""
    return _codec(name, given, _DIFFERENCES)


def difference_codec(name: str, given: Any) -> Codec:
    """The same for a refresh. That is always quantized, so `None` is the usual codec."""
    if codec := _codec(name, True if given is None else given, _DIFFERENCES):
        return codec
    raise _checks.invalid(name, given, "8, 4, 3, 2 or 1 bits, or a Codec")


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
    if _checks.is_integer(given) and given in (8, 4, *_BLOCK_SIZES):
        block_size = _BLOCK_SIZES.get(given, usual.block_size)
        return dataclasses.replace(usual, bits=given, block_size=block_size)
    return usual if _checks.flag(name, given, forms) else None
