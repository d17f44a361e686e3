"""What rearranging costs, in bytes read and in memory."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bridge
from bridge import Rule, Rules
from bridge.core import regions
from bridge.formats.writer_protocol import Stored
from bridge.reads import views
from bridge.reads.families import batches
from bridge.reads.strided_copy import copy
from bridge.transfer.device_loads import LoadOptions, Request, fetch
from tests.reads.counters import KINDS, checkpoint_of, measured, record_of, shards, source_of
from tests.support import assert_holds, assert_same, flip_bit, largest_file, random_bits, write

MIB = 1 << 20
VALUES = random_bits((2048, 2048))  # 16 MiB
TRANSPOSE = Rules([Rule("w", transpose=[1, 0])])


@pytest.fixture(scope="module", params=[*KINDS, "blosc", "hdf5-gzip"])
def stored(request, tmp_path_factory):
    checkpoint = checkpoint_of(w=source_of(request.param, tmp_path_factory.mktemp("stored") / "w", VALUES))
    for to in ("tf", "orbax"):  # imports are reads too
        write(tmp_path_factory.mktemp("warm") / "c", {"w": VALUES[0]}, to)
    return request.param, checkpoint


def unstacking(axis):
    """A rule that makes 16 layers, and the layers."""
    shape = [2048, 128]
    shape.insert(axis, 16)
    layers = np.moveaxis(VALUES.reshape(shape), axis, 0)
    rule = Rule("w", "l{i}", reshape=shape, unstack={"over": "i", "axis": axis})
    return Rules([rule]), {f"l{i}": layer for i, layer in enumerate(layers)}


@pytest.mark.parametrize("to", ["tf", "orbax"])
def test_a_transpose_that_fits_the_budget_reads_once(stored, to, tmp_path):
    with measured() as cost:
        bridge.convert(stored[1], tmp_path / "out", to=to, rules=TRANSPOSE, memory="24MiB")
    assert cost.read <= 1.05 * VALUES.nbytes
    assert_holds(bridge.open(tmp_path / "out"), {"w": VALUES.T})


@pytest.mark.parametrize(("kind", "shape"), [("tf", (4096, 4096)), ("zstd", (4096, 4096)), ("orbax", (1 << 20, 16))])
def test_a_transpose_of_eight_times_the_budget_takes_two_passes(kind, shape, tmp_path):
    values = np.tile(VALUES, (2, 2)).reshape(shape)
    checkpoint = checkpoint_of(w=source_of(kind, tmp_path / "w", values))
    with measured(memory=True) as cost:
        bridge.convert(checkpoint, tmp_path / "out/c", to="tf", rules=TRANSPOSE, memory=values.nbytes // 8)
    assert cost.read <= 2.05 * values.nbytes and cost.peak <= values.nbytes // 8
    assert_holds(bridge.open(tmp_path / "out/c"), {"w": values.T})
    assert sorted(os.listdir(tmp_path / "out")) == ["c.data-00000-of-00001", "c.index"]


@pytest.mark.parametrize("axis", [0, 1])
def test_layers_in_a_templates_order_share_one_pass_over_their_stacks(stored, axis, tmp_path):
    """The template interleaves two stacks, and has layer 10 before layer 2."""
    rules, want = unstacking(axis)
    other = checkpoint_of(w=record_of(stored[1])["w"].source, v=source_of("zstd", tmp_path / "v", VALUES[:16]))
    want |= {f"l{i}_bias": row for i, row in enumerate(VALUES[:16])}
    rules = Rules([*rules.rules, Rule("v", "l{i}_bias", unstack="i")])
    like = bridge.open(write(tmp_path / "like", {name: np.zeros_like(want[name]) for name in sorted(want)}, "tf"))
    bridge.convert(want, tmp_path / "warm", like=like)
    with measured() as cost:
        bridge.convert(other, tmp_path / "out", like=like.path, rules=rules)
    assert cost.read <= 1.05 * VALUES.nbytes
    assert_holds(bridge.open(tmp_path / "out"), want)


def test_tasks_on_an_executor_share_one_pass(tmp_path):
    class Pickling(ThreadPoolExecutor):
        def submit(self, function, task):
            return super().submit(function, pickle.loads(pickle.dumps(task)))

    rules, want = unstacking(1)
    source = write(tmp_path / "c", {"w": VALUES}, "tf")
    with Pickling(2) as executor, measured() as cost:
        bridge.convert(source, tmp_path / "out", to="tf", rules=rules, executor=executor)
    assert cost.read <= 1.05 * VALUES.nbytes
    assert_holds(bridge.open(tmp_path / "out"), want)


def test_loads_diff_and_verify_read_once(stored):
    rules, want = unstacking(1)
    ruled = bridge.open(stored[1], rules=rules)
    requests = [Request(tensor, shards(tensor.shape, 1, 8)) for tensor in record_of(ruled).tensors]
    for work in (
        lambda: np.array_equal(np.hstack(fetch(requests, LoadOptions())[0]).view("u4"), want["l0"].view("u4")),
        lambda: bridge.diff(ruled, want).equal,
        lambda: bridge.verify(ruled).ok,
    ):
        with measured() as cost:
            assert work()
        assert cost.read <= 1.05 * VALUES.nbytes


def test_a_transposed_load_holds_nothing_but_its_buffers(stored):
    (tensor,) = record_of(bridge.open(stored[1], rules=TRANSPOSE)).tensors
    with measured(memory=True) as cost:  # the buffers are mapped, and so not counted
        (buffers,) = fetch([Request(tensor, shards(tensor.shape, 0, 8))], LoadOptions())
    assert_same(np.concatenate(buffers), VALUES.T)
    assert cost.read <= 1.05 * VALUES.nbytes
    assert cost.peak <= 4 * MIB or stored[0] in ("blosc", "hdf5-gzip")  # these decode a chunk whole


def test_a_share_of_a_transposed_store_reads_only_that_share(tmp_path):
    rules = Rules([Rule("w", reshape=[2048, 16, 128], transpose=[1, 2, 0])])
    (tensor,) = record_of(bridge.open(write(tmp_path / "c", {"w": VALUES}), rules=rules)).tensors
    share = shards(tensor.shape, 0, 4)[1]
    with measured() as cost:
        ((buffer,),) = fetch([Request(tensor, [share])], LoadOptions())
    assert_same(buffer, VALUES.reshape(2048, 16, 128).transpose(1, 2, 0)[regions.index(share)])
    assert cost.read <= 1.05 * buffer.nbytes


@pytest.mark.parametrize("to", ["tf", "orbax"])
def test_column_shards_keep_to_the_budget(to, tmp_path):
    values = np.tile(VALUES, (16, 1))[:, :512]
    checkpoint = checkpoint_of(w=source_of("zstd", tmp_path / "w", values, (len(values), 16)))
    with measured(memory=True) as cost:
        bridge.convert(checkpoint, tmp_path / "out", to=to, memory="16MiB")
    assert cost.peak <= 16 * MIB and cost.read <= 2.05 * values.nbytes
    assert_holds(bridge.open(tmp_path / "out"), {"w": values})


def test_threads_share_the_budget_without_spilling(tmp_path):
    """Each tensor fits the budget, but no two do."""
    values = np.tile(VALUES, (2, 2))
    source = write(tmp_path / "c", {"a": values, "b": values}, "tf")
    with measured(memory=True) as cost:
        bridge.convert(source, tmp_path / "out", to="tf", rules=Rules([Rule("{w}", transpose=[1, 0])]), memory="96MiB")
    assert cost.peak <= 96 * MIB and cost.read <= 1.05 * 2 * values.nbytes


@pytest.mark.parametrize("kind", ["tf", "orbax"])
@pytest.mark.parametrize("memory", ["2MiB", "1GiB"])
def test_damage_is_found_through_any_plan(kind, memory, tmp_path):
    source = write(tmp_path / "in/c", {"w": VALUES}, kind)
    flip_bit(largest_file(tmp_path / "in"), 100)
    for rules in (TRANSPOSE, unstacking(1)[0]):
        with pytest.raises(bridge.DamagedError, match="checksum"):
            bridge.convert(source, tmp_path / "out", rules=rules, memory=memory)
        tensor = record_of(bridge.open(source, rules=rules)).tensors[0]
        with pytest.raises(bridge.DamagedError, match="checksum"):
            fetch([Request(tensor, shards(tensor.shape, 0, 2)[:1])], LoadOptions())
        assert tensor.name in dict(bridge.verify(source, rules=rules).problems)
    assert not (tmp_path / "out").exists()


def test_a_full_disk_under_the_temporary_file_says_what_to_do(tmp_path, monkeypatch):
    source = write(tmp_path / "c", {"w": VALUES}, "tf")
    monkeypatch.setattr("tempfile.TemporaryFile", lambda dir: open("/dev/full", "r+b"))  # noqa: SIM115
    with pytest.raises(bridge.StorageError, match=r"tensor 'w': .*No space left.*raise memory="):
        bridge.convert(source, tmp_path / "out", to="tf", rules=TRANSPOSE, memory="2MiB")


def test_layers_of_different_stacks_go_to_different_tasks(tmp_path):
    stacks = [source_of("safetensors", tmp_path / name, VALUES[:1024].reshape(4, -1)) for name in "ab"]
    layers = [
        Stored(name, name, views.picked(s, 0, i), 2 * MIB)
        for name, s in zip("ab", stacks, strict=True)
        for i in range(4)
    ]
    groups = batches(layers, lambda layer: layer.nbytes, 6 * MIB)
    assert ["".join(layer.name for layer in group) for group in groups] == ["aaa", "a", "bbb", "b"]


@pytest.mark.parametrize("dtype", ["uint8", "float32", "complex128"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 1, 2, 0), (2, 3, 0, 1), (1, 0, 3, 2)])
def test_tiled_copies_are_numpys(dtype, order):
    values = random_bits((300, 1, 7, 130), dtype)[::-1].transpose(order)
    out = np.zeros(values.shape, dtype)
    copy(out[..., ::-1], values)
    assert_same(out[..., ::-1], values)


def test_a_tiny_budget_does_not_make_a_huge_plan(tmp_path):
    values = random_bits((2048, 2048))
    steps = [{"transpose": [1, 0]}, {"reshape": [-1, 512]}, {"transpose": [1, 0]}, {"reshape": [4096, 1024]}]
    source = write(tmp_path / "c", {"w": values}, "tf")
    with measured() as cost:
        bridge.convert(source, tmp_path / "out", to="tf", rules=Rules([Rule("w", steps=steps)]), memory="64KiB")
    assert_same(bridge.open(tmp_path / "out")["w"].read(), values.T.reshape(-1, 512).T.reshape(4096, 1024))
    assert cost.peak < 16 << 20
