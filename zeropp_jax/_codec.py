"""How a hop is quantized."""

import dataclasses

import pallas_kernels


@dataclasses.dataclass(frozen=True)
class Codec:
    """Symmetric blockwise quantization, with one float32 scale a block.

    Attributes:
      bits: 4 or 8.
      block_size: The number of elements that share a scale: a power of two from 8 to 4096. Smaller
        blocks lose less, and an element costs `bits + 32 / block_size` bits on the wire.

    Example:
      >>> import zeropp_jax as zpp
      >>> int4 = zpp.Codec(4, 2048)  # The paper's gradient recipe uses this on both hops.
      >>> zero = zpp.Zero.plus_plus(zpp.make_mesh(), quantized_gradients=(int4, int4))
    """

    bits: int = 8
    block_size: int = 256

    def __post_init__(self) -> None:
        pallas_kernels.check_format(self.bits, self.block_size)

    def __str__(self) -> str:
        return f"int{self.bits}/{self.block_size}"


CodecPair = tuple[Codec | None, Codec | None]

# What `True` stands for. Users rely on these: a better recipe gets a name of its own.
WEIGHT_RECIPE = Codec(8, 256)
GRADIENT_RECIPE = Codec(8, 128), Codec(4, 128)


def is_codec_pair(x: object) -> bool:
    return isinstance(x, tuple) and len(x) == 2 and all(isinstance(c, Codec | None) for c in x)
