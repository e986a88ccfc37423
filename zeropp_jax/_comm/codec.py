"""How a hop is quantized."""

import dataclasses

import pallas_kernels
from pallas_kernels import Implementation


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

    def __str__(self) -> str:
        return f"int{self.bits}/{self.block_size}{' Hadamard' * self.hadamard}"


CodecPair = tuple[Codec | None, Codec | None]

# Users rely on these: a better recipe gets a name of its own.
WEIGHT_RECIPE = Codec(8, 256)
GRADIENT_RECIPES: dict[str, CodecPair] = {
    "hadamard": (Codec(8, 128, hadamard=True), Codec(4, 128, hadamard=True)),
    "paper": (Codec(4, 2048), Codec(4, 2048)),
}
GRADIENT_RECIPE = GRADIENT_RECIPES["hadamard"]
DIFFERENCE_RECIPES = {8: Codec(8, 256), 4: Codec(4, 256), 2: Codec(2, 64)}


def untransformed(codec: Codec) -> Codec:
    return dataclasses.replace(codec, hadamard=False)


def gradient_codecs(name: str, given: object) -> CodecPair:
    """The codecs (in-node, cross-node) that the argument called `name` stands for."""
    if isinstance(given, bool):
        return GRADIENT_RECIPE if given else (None, None)
    if isinstance(given, str) and given in GRADIENT_RECIPES:
        return GRADIENT_RECIPES[given]
    if isinstance(given, tuple) and [isinstance(x, Codec | None) for x in given] == [True, True]:
        return given
    raise ValueError(
        f"{name}={given!r} is not valid: use True, False or a pair (in-node, cross-node), each a "
        f"Codec or None, or one of the names {list(GRADIENT_RECIPES)}."
    )


def difference_codec(name: str, given: object) -> Codec:
    """The codec for weight differences that a number of bits, or a codec, stands for."""
    if isinstance(given, Codec):
        return given
    if type(given) is not int or given not in DIFFERENCE_RECIPES:
        raise ValueError(f"{name}={given!r} is not valid: use 2, 4 or 8 bits, or a Codec.")
    return DIFFERENCE_RECIPES[given]
