"""Ways to break a Mosaic GPU kernel on purpose."""

from unittest import mock

TILE = "pallas_kernels._mosaic_gpu.tile.Tile"


def transform():
    """`quantize` runs, but leaves out the signs of its Hadamard transform."""
    return mock.patch(f"{TILE}.transform", lambda tile, x: tile._butterflies(x / 32))


def build():
    """No kernel can be traced, as if JAX had renamed something."""
    return mock.patch(f"{TILE}.of", side_effect=AttributeError("no attribute 'inline_mgpu'"))
