"""A part of a TF entry that we wrote is read, and checked, without the rest."""

import random

import numpy as np
import pytest

import bridge
from bridge.core import regions
from bridge.formats.tensorflow import protobufs, sstable
from bridge.storage.paths import locate
from bridge.transfer.device_loads import LoadOptions, Request, fetch
from tests.reads.counters import measured, record_of, shards
from tests.support import assert_same, flip_bit, largest_file, random_bits, write

SHAPES = [(768, 768), (1001, 333), (300_001,), (3, 300_000), (9000, 6), (256, 12, 64), (3, 3, 64, 512), (5, 70, 3, 200)]


def fetched(path, wanted):
    (tensor,) = record_of(bridge.open(path)).tensors
    return fetch([Request(tensor, wanted)], LoadOptions())[0]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_any_region_has_the_right_values(shape, tmp_path):
    chance = random.Random(len(shape))
    values = random_bits(shape, chance.choice(["float32", "float16", "int64"]))
    path = write(tmp_path / "c", {"w": values}, "tf", memory="100kB")  # so that blocks end inside tiles
    (tensor,) = record_of(bridge.open(path)).tensors
    assert tensor.source.tiling is not None
    for _ in range(12):
        region = tuple(tuple(sorted(chance.sample(range(dim + 1), 2))) for dim in shape)
        assert_same(tensor.read(region), values[regions.index(region)])
        blocks = regions.blocks_of(region, 20_000)
        chance.shuffle(blocks)
        for block, found in zip(blocks, tensor.source.scan(blocks), strict=True):
            assert_same(found, values[regions.index(block)])


@pytest.mark.parametrize(
    "shape, dtype, axis",
    [
        *[((768, 768), "float32", axis) for axis in (0, 1)],
        *[((1001, 3000), "float16", axis) for axis in (0, 1)],
        *[((4, 512, 768), "bfloat16", axis) for axis in (1, 2)],
        ((256, 24, 64), "float32", 1),
        ((128, 12, 256), "float32", 1),
        ((12, 768, 768), "float32", 1),
        ((1_000_000,), "int8", 0),
    ],
)
def test_a_share_costs_little_more_than_its_bytes(shape, dtype, axis, tmp_path):
    values = random_bits(shape, dtype)
    path = write(tmp_path / "c", {"w": values}, "tf")
    fetched(path, [regions.whole(shape)])  # so that imports do not count
    for hosts in (2, 3, 4):
        for share in shards(shape, axis, hosts):
            with measured() as cost:
                (found,) = fetched(path, [share])
            assert_same(found, values[regions.index(share)])
            assert cost.read < 1.25 * found.nbytes, (hosts, share)


@pytest.mark.parametrize("axis", [0, 1])
def test_damage_is_found_by_the_host_whose_share_it_is_in(axis, tmp_path):
    values, chance = random_bits((512, 1024)), random.Random(axis)
    path = write(tmp_path / "c", {"w": values}, "tf")
    data = largest_file(tmp_path)
    for _ in range(8):
        at = chance.randrange(values.nbytes)
        position = np.unravel_index(at // 4, values.shape)[axis]
        flip_bit(data, at)
        for share in shards(values.shape, axis, 4):
            if share[axis][0] <= position < share[axis][1]:
                with pytest.raises(bridge.DamagedError, match="'w'.*checksum"):
                    fetched(path, [share])
            else:
                assert_same(fetched(path, [share])[0], values[regions.index(share)])
        flip_bit(data, at)
    data.write_bytes(data.read_bytes()[: values.nbytes - 8])
    with pytest.raises(bridge.DamagedError, match="truncated"):
        fetched(path, shards(values.shape, axis, 4)[-1:])


@pytest.mark.parametrize(
    "field, value", [("axis", 9), ("height", 0), ("height", 1 << 40), ("width", -1), ("crcs", b"")]
)
def test_tiles_that_do_not_fit_leave_the_check_to_tfs_own_checksum(field, value, tmp_path):
    values = random_bits((512, 1024))
    path, index = write(tmp_path / "c", {"w": values}, "tf"), tmp_path / "c.index"
    records = sstable.read_all(locate(index))
    (key,) = [key for key in records if key.startswith(b"w/")]
    entry = protobufs.Entry.FromString(records[key])
    setattr(entry.tiles, field, value)
    index.write_bytes(sstable.build(sorted((records | {key: entry.SerializeToString()}).items())))
    assert_same(bridge.open(path)["w"][:8], values[:8])
    flip_bit(largest_file(tmp_path), values.nbytes - 1)
    with pytest.raises(bridge.DamagedError, match="checksum"):
        bridge.open(path)["w"][:8]
