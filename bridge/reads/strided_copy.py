"""Copies between arrays whose axes lie in different orders, at several times NumPy's own pace."""

from __future__ import annotations

from math import prod

from bridge.core import regions
from bridge.core.lazy import np

_TILE_ROWS, _TILE_BYTES = 512, 256 << 10
_CACHE_LINE = 64
_WORTH_TILING = 32 << 10


def copy(out: np.ndarray, values: np.ndarray) -> None:
    """`out[...] = values`, for arrays of one shape and dtype.

    To transpose, NumPy walks down the columns of `values`. Rows of a power of two bytes, as models have, then compete
    for a few lines of the cache. So each tile goes through a small buffer whose rows are one line longer.
    """
    if values.nbytes < _WORTH_TILING:
        out[...] = values
        return
    out, values = out.squeeze(), values.squeeze()
    order = sorted(range(values.ndim), key=lambda axis: -abs(values.strides[axis]))
    out, values = out.transpose(order), values.transpose(order)
    down = min(range(out.ndim), key=lambda axis: abs(out.strides[axis]))
    if down == out.ndim - 1:
        out[...] = values
        return
    elements = _TILE_BYTES // out.itemsize
    rows = max(_TILE_ROWS, elements // prod(out.shape[down + 1 :]))
    shape = regions.block_shape(out.shape, elements, regions.with_axis((1,) * out.ndim, down, rows))
    row = prod(shape[down + 1 :])
    padded = np.empty((*shape[: down + 1], row + _CACHE_LINE // out.itemsize), out.dtype)[..., :row].reshape(shape)
    for tile in regions.tiles(regions.whole(out.shape), shape):
        index = regions.index(tile)
        staged = padded[regions.index(tile, tile)]
        staged[...] = values[index]
        out[index] = staged
