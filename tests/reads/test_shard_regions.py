"""Views that are applied shard by shard give what NumPy gives for the whole."""

import random
from math import prod

import numpy as np
import pytest

from bridge.core import regions
from bridge.core.sources import InMemory
from bridge.reads import shard_regions, views
from bridge.reads.shard_regions import HeldPart, Spread

EVERYONE = frozenset(range(3))


class Counted(InMemory):
    read_by = None

    def decode(self):
        Counted.read_by &= self.holders
        return super().decode()


def spread(values, chance):
    cell = tuple(max(1, dim // chance.choice([1, 2, 3])) for dim in values.shape)
    parts = []
    for region in regions.tiles(regions.whole(values.shape), cell):
        shard = Counted(values[regions.index(region)])
        shard.holders = frozenset(chance.sample(sorted(EVERYONE), chance.randint(1, 3)))
        parts.append(HeldPart(region, shard, shard.holders))
    return Spread("w", values.shape, values.dtype.name, parts, bool)


def another_shape(size, chance):
    shape = []
    for _ in range(chance.randint(0, 3)):
        shape.append(chance.choice([n for n in range(1, size + 1) if size % n == 0]))
        size //= shape[-1]
    return (*shape, size)


def changed(source, values, chance):
    axis = chance.randrange(values.ndim)
    match chance.choice(["transpose", "flip", "slice", "join", "resize", "reshape", "reshape", "cast", "add", "sum"]):
        case "transpose":
            order = chance.sample(range(values.ndim), values.ndim)
            return views.Transposed(source, order), values.transpose(order)
        case "flip":
            return views.Flipped(source, [axis]), np.flip(values, axis)
        case "slice":
            start, stop = sorted(chance.sample(range(values.shape[axis] + 1), 2))
            return views.Sliced(source, axis, start, stop), values.take(range(start, stop), axis)
        case "join":
            others = [spread(values + 1, chance), InMemory(values + 2)]
            return views.concatenated([source, *others], axis), np.concatenate([values, values + 1, values + 2], axis)
        case "resize":
            shape = tuple(max(1, dim + chance.randint(-2, 2)) for dim in values.shape)
            return views.Resized(source, shape), np.pad(values, (0, 2))[regions.index(regions.whole(shape))]
        case "reshape":
            shape = another_shape(values.size, chance)
            return views.reshaped(source, shape), values.reshape(shape)
        case "cast":
            return views.Converted(source, "float64"), values.astype("float64")
        case "add":
            return views.Scaled(views.Shifted(source, 1), 2), (values + 1) * 2
        case "sum":
            return views.Summed([source, InMemory(values), source]), values * 3


@pytest.mark.parametrize("seed", range(4))
def test_random_chains(seed):
    chance = random.Random(seed)
    for _ in range(60):
        shape = tuple(chance.choice([1, 2, 4, 6]) for _ in range(chance.randint(1, 3)))
        values = np.arange(prod(shape), dtype="float32").reshape(shape)
        source = spread(values, chance)
        for _ in range(chance.randint(1, 4)):
            source, values = changed(source, values, chance)
        parts = shard_regions.parts_of(source, EVERYONE)
        assert regions.partitions(values.shape, [part.region for part in parts])
        for part in parts:
            Counted.read_by = EVERYONE
            found = part.source.read()
            assert found.dtype == values.dtype and np.array_equal(found, values[regions.index(part.region)])
            assert part.holders and part.holders <= Counted.read_by


def test_a_sum_of_shards_that_lie_apart_has_no_parts():
    def held_by(rank):
        return Spread("w", (2,), "float32", [HeldPart(((0, 2),), InMemory(np.ones(2, "f4")), frozenset([rank]))], bool)

    assert shard_regions.parts_of(views.Summed([held_by(0), held_by(1)]), EVERYONE) is None
