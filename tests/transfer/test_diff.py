import numpy as np
import pytest

import bridge
from tests.support import in_memory, random_bits, write


def differences(a, b, **options):
    return [cause for _, cause in bridge.diff(in_memory({"t": a}), in_memory({"t": b}), **options).differences]


def test_bits_count_unless_a_tolerance_is_given():
    assert differences(np.float32([0.0, np.nan]), np.float32([-0.0, np.nan])) == ["1 of 2 values differ, in bits only"]
    assert differences(np.float32([0.0, 1.0]), np.float32([-0.0, 1.5]), atol=0.5) == []
    assert differences(np.float32([1.0]), np.float32([1.5]), rtol=0.1) == ["1 of 1 values differ, by up to 0.5"]


@pytest.mark.parametrize(
    "a, b",
    [
        ([np.nan], [1.0]),
        ([1.0], [np.inf]),
        ([2**62], [2**62 + 2]),
        ([-(2**63)], [2**63 - 1]),
        ([b"a"], [b"b"]),
        ([1], [1.0]),
        ([1], [[1]]),
    ],
)
def test_what_no_tolerance_hides(a, b):
    assert differences(np.array(a), np.array(b), atol=1, rtol=1e-30)


def test_one_value_deep_in_a_large_tensor(tmp_path):
    values = random_bits((3000, 1000), "uint16")
    changed = values.copy()
    changed[2999, 17] ^= 1
    result = bridge.diff(write(tmp_path / "a", {"w": values}), write(tmp_path / "b", {"w": changed}, "tf"))
    assert result.differences == (("w", "1 of 3,000,000 values differ, by up to 1"),)
