import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from bridge.core import regions, sources, tree
from bridge.reads import views
from tests.support import assert_same, in_memory

shapes = hnp.array_shapes(min_dims=0, max_dims=4, min_side=1, max_side=6)


def boxes(shape):
    return st.tuples(
        *(
            st.lists(st.integers(0, d), min_size=2, max_size=2, unique=True).map(lambda p: tuple(sorted(p)))
            for d in shape
        )
    )


def numbered(shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.int32).reshape(shape)


@given(shapes, st.integers(1, 50))
def test_blocks_are_consecutive_and_within_budget(shape, elements):
    blocks = regions.blocks(shape, elements)
    assert max(map(regions.volume, blocks)) <= elements
    pieces = [numbered(shape)[regions.index(block)].ravel() for block in blocks]
    assert_same(np.concatenate(pieces), numbered(shape).ravel())


@given(st.data(), shapes)
def test_partitions_agrees_with_counting_cover(data, shape):
    parts = regions.blocks(shape, data.draw(st.integers(1, 30)))
    parts = parts[data.draw(st.integers(0, 1)) :] + data.draw(st.lists(boxes(shape), max_size=1))
    cover = np.zeros(shape, int)
    for part in parts:
        cover[regions.index(part)] += 1
    assert regions.partitions(shape, parts) == bool((cover == 1).all())


@given(st.data(), shapes, st.sampled_from([1, 8, 1 << 20]))
def test_read_flat_gives_any_region_moving_forward_only(data, shape, worth_a_seek):
    region, flat, ends = data.draw(boxes(shape)), numbered(shape).ravel(), [0]

    def read_at(start, out):
        assert start >= ends[-1]
        ends.append(start + out.size)
        out[...] = flat[start : ends[-1]]

    out = np.empty(regions.extent(region), np.int32)
    sources.read_flat(read_at, shape, region, out, worth_a_seek)
    assert_same(out, numbered(shape)[regions.index(region)])


@given(st.data(), hnp.array_shapes(min_dims=1, max_dims=4, max_side=5))
def test_stacked_views_read_like_numpy(data, shape):
    want = numbered(shape)
    source = sources.InMemory(want)
    order = data.draw(st.permutations(range(len(shape))))
    axis = data.draw(st.integers(0, len(shape) - 1))
    source, want = views.Flipped(views.Transposed(source, order), [axis]), np.flip(want.transpose(order), axis)
    source, want = views.stacked([source, source], axis), np.stack([want, want], axis)
    source, want = views.reshaped(source, want.shape[::-1]), want.reshape(want.shape[::-1])
    source, want = views.Converted(source, "float64"), want.astype(np.float64)
    region = data.draw(boxes(want.shape))
    assert_same(source.read(region), want[regions.index(region)])


@given(st.data(), hnp.array_shapes(min_dims=0, max_dims=3, min_side=0))
def test_indexing_a_tensor_is_numpys(data, shape):
    index = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    assert_same(in_memory({"t": numbered(shape)})["t"][index], numbered(shape)[index])


@pytest.mark.parametrize("index", [5, (0, 0, 0), [0, 1], True])
def test_bad_indices_raise(index):
    with pytest.raises(IndexError):
        in_memory({"t": numbered((2, 2))})["t"][index]


def test_a_name_that_is_also_a_parent_keeps_its_value():
    found = in_memory({"a": 1, "a/b": 2, "a/_value": 3, "l/0": 4, "l/1": 5, "gap/1": 6}).tree()
    assert found == {"a": {"_value_": 1, "b": 2, "_value": 3}, "l": [4, 5], "gap": {"1": 6}}


def test_names_stay_distinct():
    assert tree.names_for([("a/b",), ("a", "b"), ("c/d",), (1,), ("1",)]) == ["a%2Fb", "a/b", "c/d", "1", "1~2"]
