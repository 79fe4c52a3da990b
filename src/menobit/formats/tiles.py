"""Views of a matrix as tiles that share a scale: `[row tiles, height, column tiles, width]`."""

from torch import Tensor
from torch.nn.functional import pad

from menobit.formats.format import Format

TILE_DIMS = (1, 3)  # the dimensions within a tile


def to_tiles(matrix: Tensor, format: Format, fill: float | None = None) -> Tensor:
    """Partial tiles are padded with `fill`, or by default with their edge values."""
    rows, columns = matrix.shape
    height, width = format.get_tile_shape((rows, columns))
    padding = (0, -columns % width, 0, -rows % height)
    if any(padding) and fill is None:
        matrix = pad(matrix[None], padding, mode="replicate")[0]
    elif any(padding):
        matrix = pad(matrix, padding, value=fill)
    return matrix.unflatten(1, (-1, width)).unflatten(0, (-1, height))


def from_tiles(tiles: Tensor, like: Tensor) -> Tensor:
    return tiles.flatten(2).flatten(0, 1)[: like.shape[0], : like.shape[1]]


def broadcast_tiles(per_tile: Tensor) -> Tensor:
    """View `[row tiles, column tiles]` so that it broadcasts against the result of `to_tiles`."""
    return per_tile[:, None, :, None]


def expand_tiles(per_tile: Tensor, format: Format, like: Tensor) -> Tensor:
    """Expand `[row tiles, column tiles]` to one value per element of `like`."""
    height, width = format.get_tile_shape((like.shape[0], like.shape[1]))
    return from_tiles(broadcast_tiles(per_tile).expand(-1, height, -1, width), like)
