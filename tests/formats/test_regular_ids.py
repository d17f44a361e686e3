"""Which lists of ids code may have made, and which only some weights could have chosen."""

import numpy as np
import pytest

from bridge.formats.tensorflow.regular_ids import are_regular

DISTANCES = np.arange(7)[:, None] - np.arange(7)
ROWS, COLUMNS = np.divmod(np.arange(9), 3)
PATTERNS = {
    "range": np.arange(3, 40),
    "stride": np.arange(30, 0, -3),
    "first and last": [0, -1],
    "corners of a box": [1, 0, 3, 2],
    "each twice": np.repeat(np.arange(0, 12, 2), 2),
    "roll": np.roll(np.arange(10), 3),
    "enlargement": (np.arange(20) * 0.7).astype(int),
    "windows": np.arange(0, 20, 2)[:, None] + np.arange(5),
    "clipped distances": DISTANCES.clip(-2, 2) + 2,
    "distances in a window": (ROWS[:, None] - ROWS + 2) * 5 + COLUMNS[:, None] - COLUMNS + 2,
    "upper triangle": np.flatnonzero(1 - np.tri(6)),
    "coordinates of a triangle": np.argwhere(np.tri(5)),
    "diagonal": np.argwhere(np.eye(5)),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_is_regular(name):
    assert are_regular(np.array(PATTERNS[name]))


def test_what_pruning_keeps_is_not():
    random = np.random.default_rng(0)
    for size in range(16, 80):
        order = random.permutation(size)
        heads = np.sort(random.choice(np.arange(0, 12, 2), 2, replace=False))
        chosen = [
            order,
            np.sort(order[: size // 2]),
            np.delete(np.arange(size), random.integers(1, size - 1)),
            heads[:, None] * size + np.arange(size),
            random.integers(0, 2, size),
            np.argwhere(random.random((size, 4)) < 0.5),
        ]
        assert not any(map(are_regular, chosen))
