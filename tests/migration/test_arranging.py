"""Whatever two layouts a weight has, the drafted rule moves each element where it belongs, and back."""

from math import prod

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import bridge
from bridge.migration.by_dataflow import rearrangements
from bridge.migration.trace import grids, places
from bridge.rules.language import as_rule
from tests.support import assert_same


@st.composite
def layouts(draw, sizes):
    """A tensor's shape, and the numbers of its elements as a use with axes of these sizes would see them."""
    order = draw(st.permutations(range(len(sizes))))
    flips = [slice(None, None, draw(st.sampled_from([1, -1]))) for _ in sizes]
    stored = tuple(sizes[axis] for axis in order)
    cut = draw(st.integers(0, len(stored)))
    shape = draw(st.sampled_from([stored, (prod(stored[:cut]), prod(stored[cut:]))]))
    grid = grids.numbered(shape).reshaped(stored).transposed(np.argsort(order)).sliced(flips)
    return shape, grid, np.arange(prod(shape)).reshape(stored).transpose(np.argsort(order))[tuple(flips)]


@given(st.data(), st.lists(st.integers(1, 4), min_size=1, max_size=4), st.booleans())
def test_any_layout_to_any_other_whole_or_in_parts(data, sizes, is_in_parts):
    shape, grid, numbers = data.draw(layouts(sizes))
    source = {"w": np.arange(prod(shape), dtype="f4").reshape(shape)}
    other_shape, other, other_numbers = data.draw(layouts(sizes[1:] if is_in_parts else sizes))
    names = [f"part_{n}" for n in range(sizes[0])] if is_in_parts else ["v"]
    links = []
    for n, name in enumerate(names):
        own = grid.sliced([slice(n, n + 1), *[slice(None)] * len(sizes[1:])]) if is_in_parts else grid
        ours, theirs = places.fitted("w", shape, *own), places.fitted(name, other_shape, *other)
        links.append(rearrangements.PlacePair((ours,), (theirs,)))
    (group,) = rearrangements.groups(links, source, names)
    rules = bridge.Rules([as_rule(group.rule)])
    moved = bridge.open(source, rules=rules)
    for name, want in zip(names, numbers if is_in_parts else [numbers]):
        assert moved[name].shape == other_shape
        np.testing.assert_array_equal(moved[name].read().ravel()[other_numbers], want)
    assert_same(bridge.open(moved, rules=rules.inverse())["w"].read(), source["w"])
