"""Whether a constant list of ids follows a pattern, as those that code makes do and those that pruning keeps do not."""

from __future__ import annotations

from math import isqrt

from bridge.core.lazy import np

_MOST_COORDINATES = 4


def are_regular(ids: np.ndarray) -> bool:
    ids = ids.astype(np.int64).squeeze()
    if ids.ndim == 2 and ids.shape[1] <= _MOST_COORDINATES and all(map(are_regular, ids.T)):
        return True
    is_by_distance = ids.ndim == 2 and min(ids.shape) > 2 and np.array_equal(ids[1:, 1:], ids[:-1, :-1])
    ids = ids.reshape(-1)
    return is_by_distance or _go_by_neighbours(ids) or _are_a_grid(ids) or _are_of_a_triangle(ids)


def _go_by_neighbours(ids: np.ndarray) -> bool:
    """As in a roll, a mirrored edge or an enlargement. Any list of two or three kinds would."""
    steps = np.diff(ids)
    is_a_roll = np.ptp(ids) < len(ids) and (steps % (np.ptp(ids) + 1) == 1).all()
    return bool(is_a_roll or ((abs(steps) < 2).all() and (np.ptp(ids) > 2 or len(ids) < 3)))


def _are_a_grid(ids: np.ndarray) -> bool:
    """A sum of ranges that leaves no uneven gaps: a stride, a shuffle, windows, or positions within a window."""
    if len(ids) < 3 or np.diff(np.unique(ids), 2).any():
        return False
    while (breaks := np.flatnonzero(np.diff(ids, 2))).size:
        run = breaks[0] + 2
        if len(ids) % run or (np.diff(ids.reshape(-1, run)) != ids[1] - ids[0]).any():
            return False
        ids = ids[::run]
    return True


def _are_of_a_triangle(ids: np.ndarray) -> bool:
    """The rows, the columns or the flat positions of a square's pairs, with or without its diagonal."""
    side = isqrt(2 * len(ids))
    if side * (side + 1) != 2 * len(ids):
        return False
    for gap in (0, 1):
        for rows, columns in (np.tril_indices(side + gap, -gap), np.triu_indices(side + gap, gap)):
            if any(np.array_equal(ids, each) for each in (rows, columns, rows * (side + gap) + columns)):
                return True
    return False
