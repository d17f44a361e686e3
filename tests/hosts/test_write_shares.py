"""The rarer ways of dividing a save, with threads for hosts. test_hosts.py has the usual ones, in real processes."""

import json
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import bridge
from bridge.core import regions, tree
from bridge.core.checkpoint import CheckpointRecord, of_tree
from bridge.core.sources import InMemory, Mosaic, Shards
from bridge.core.tensor import TensorRecord
from bridge.formats import destinations, table
from bridge.formats.protocol import SplitFormat, StoredAs
from bridge.formats.ranges import FileRange
from bridge.formats.writer_protocol import AppendTensors, Stored, Writer
from bridge.hosts import collective_save, relay_files
from bridge.hosts.channel import Channel, HostGroup, Runtime
from bridge.hosts.relay_files import ShardToRelay, WriteShards
from bridge.storage.bucket import BucketPath
from bridge.storage.paths import locate
from bridge.storage.task_files import receipt_for
from bridge.transfer.pending_saves import PendingSave
from bridge.transfer.save_request import SaveRequest
from tests.network import isolated
from tests.reads.counters import shards
from tests.support import VALUE, assert_holds, assert_same, random_bits


class KeyValues:
    def __init__(self):
        self.values, self.changed = {}, threading.Condition()

    def put(self, key, value):
        with self.changed:
            self.values[key] = value
            self.changed.notify_all()

    def get(self, key, milliseconds):
        with self.changed:
            self.changed.wait_for(lambda: key in self.values, milliseconds / 1000)
            return self.values[key]


def held_by(rank, size, model):
    """`model` has each tensor's values, and the axis that it is sharded on, if any."""
    tensors = []
    for name, (values, axis) in model.items():
        region = regions.whole(values.shape) if axis is None else shards(values.shape, axis, size)[rank]
        part = InMemory(values[regions.index(region)])
        tensors.append(TensorRecord(name, Shards(values.shape, part.dtype, [(region, part)], []), (name,)))
    return CheckpointRecord("pytree", "the tree", tensors, tree.arrange(tensors, "the tree"))


def bytes_written_by_this_thread():
    return int(Path("/proc/thread-self/io").read_text().split()[3])


def save(path, model, size=4, **options):
    """Returns the bytes that each host wrote, temporary ones too. The budget leaves each a single thread."""
    store = KeyValues()

    def host(rank):
        before = bytes_written_by_this_thread()
        runtime = Runtime(rank, size, store.put, store.get, bool)
        group = HostGroup(runtime, 60)
        for peer in [0] if rank else range(1, size):
            group.lines[peer] = Channel(runtime, f"{rank or peer}/", peer)
        request = SaveRequest.of(locate(path), options | {"memory": "32MiB"})
        collective_save.write_together(group, held_by(rank, size, model), request, PendingSave())
        return bytes_written_by_this_thread() - before

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(host, range(size)))


def values_of(model):
    return {name: values for name, (values, _) in model.items()}


@pytest.mark.parametrize("to", ["tf", "tf1", "orbax"])
@pytest.mark.parametrize("size", [2, 5, 16])
def test_shares_are_even(size, to, tmp_path):
    model = {"embedding": (random_bits((2003, 640)), None), "empty": (np.ones((0, 80), "f4"), None)}
    model |= {f"layer{n}": (random_bits((160, 320), seed=n), [0, 1, None][n % 3]) for n in range(6)}
    written = save(tmp_path / "c", model, size, to=to)
    assert max(written) < 1.25 * sum(values.nbytes for values in values_of(model).values()) / size
    assert_holds(bridge.open(tmp_path / "c"), values_of(model))


def test_tf_reads_every_type_whether_or_not_it_takes_slices_of_it(tmp_path):
    from tests.frameworks import tf

    types = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 bfloat16 float16 float64 complex64 complex128"
    model = {name: (random_bits((8, 12), name), 1) for name in [*types.split(), "float8_e5m2"]}
    model["nine axes"] = (random_bits((4, *[2] * 8)), 0)
    model["words"] = (np.array([b"a", b"", b"ccc", b"d"], object), 0)
    save(tmp_path / "c", model, to="tf")
    for name, values in values_of(model).items():
        dtype = tf.string if values.dtype == object else tf.as_dtype(values.dtype)
        (found,) = tf.raw_ops.RestoreV2(
            prefix=str(tmp_path / "c"), tensor_names=[name + VALUE], shape_and_slices=[""], dtypes=[dtype]
        )
        assert_same(found.numpy(), values)
    assert not [name for name in os.listdir(tmp_path) if "tmp" in name]


def test_only_the_shards_that_a_writer_lacks_are_relayed(tmp_path):
    model = {f"layer{n}": (random_bits((64, 256), "float16", n), n % 2) for n in range(8)}
    share = sum(values.nbytes for values in values_of(model).values()) / 2
    assert save(tmp_path / "c", model, 2, to="tf") == pytest.approx([1.5 * share] * 2, rel=0.03)
    assert_holds(bridge.open(tmp_path / "c"), values_of(model))


@pytest.mark.parametrize("to", ["tf", "orbax"])
def test_a_rule_that_reads_values_sees_the_shards_of_every_host(to, tmp_path):
    tied, other = random_bits((64, 64)), random_bits((512, 512))
    rules = bridge.Rules([bridge.Rule(["a", "b"], "tied", steps=[{"same": True}])])
    written = save(tmp_path / "c", {"a": (tied, 0), "b": (tied, 1), "other": (other, 0)}, to=to, rules=rules)
    assert_holds(bridge.open(tmp_path / "c"), {"tied": tied, "other": other})
    assert max(written) < 1.25 * other.nbytes / 4
    untied = tied.copy()
    untied.view("u4")[-1, 0] ^= 1  # one host has this element of `a`, and another that of `b`
    with pytest.raises(bridge.BridgeError, match="differ"):
        save(tmp_path / "failed", {"a": (tied, 0), "b": (untied, 1)}, to=to, rules=rules)
    assert not [name for name in os.listdir(tmp_path) if "tmp" in name or "failed" in name]


def test_replicas_on_other_hosts_are_compared(tmp_path):
    replicas = np.stack([random_bits((8, 8))] * 4)
    save(tmp_path / "c", {"w": (replicas, 0)}, unreplicate=True)
    assert_holds(bridge.open(tmp_path / "c"), {"w": replicas[0]})
    replicas[3, 0, 0] = 1
    with pytest.raises(bridge.BridgeError, match="replica 3 differs"):
        save(tmp_path / "failed", {"w": (replicas, 0)}, unreplicate=True)


def test_a_shard_that_two_hosts_hold_must_be_the_same_in_both(tmp_path, monkeypatch):
    def held(rank, size, model):
        region = ((rank // 2, rank // 2 + 1),)
        source = Shards((2,), "float32", [(region, InMemory(np.float32([rank == 3])))], [])
        tensors = [TensorRecord("w", source, ("w",))]
        return CheckpointRecord("pytree", "the tree", tensors, tree.arrange(tensors, "the tree"))

    monkeypatch.setitem(globals(), "held_by", held)
    with pytest.raises(bridge.BridgeError, match=r"process 2 has w\[1:2\] with CRC .* process 3 has"):
        save(tmp_path / "c", {})
    assert not os.listdir(tmp_path)


def test_parts_that_fit_no_grid_of_chunks(tmp_path):
    model = {"a": (random_bits((4 * 251, 3)), 0), "b": (random_bits((4, 3), seed=1), 0)}
    save(
        tmp_path / "c",
        model,
        rules=bridge.Rules([bridge.Rule(["a", "b"], "both", concatenate={"axis": 0, "sizes": [1004, 4]})]),
    )
    assert_holds(bridge.open(tmp_path / "c"), {"both": np.concatenate(list(values_of(model).values()))})


class Tiles(SplitFormat):
    """A folder with a file for each part that a host writes, and a list of them. Rows are stored in pairs."""

    name = title = "tiles"
    stored_as = StoredAs.FOLDER

    def can_split(self, tensor):
        return tensor.name != "whole"

    def chunk_for(self, tensor, parts, most_bytes):
        return (2, tensor.shape[1])

    def sniff_folder(self, folder, entries):
        return "tiles.json" in entries

    def read(self, at, naming):
        tensors = []
        for name, shape, dtype, boxes in json.loads((at / "tiles.json").read()):
            parts = [
                (tuple(map(tuple, box)), FileRange(at / f"{name}-{box[0][0]}", 0, regions.extent(box), dtype))
                for box in boxes
            ]
            tensors.append(TensorRecord("", Mosaic(tuple(shape), dtype, parts), (name,)))
        return of_tree(self.name, at, tensors, {})

    def plan(self, checkpoint, order):
        return TilesWriter(checkpoint.tensors, order)


class TilesWriter(Writer):
    def __init__(self, tensors, order):
        self.tensors, self.order = tensors, order
        self.transaction = destinations.folder_transaction(order.destination, self.check)

    def check(self):
        assert not self.order.destination.names()

    def tasks(self, draft, share):
        tasks = []
        for tensor in self.tensors:
            for box, part in tensor.source.parts:
                file = self.task_file(draft, self.order.destination / f"{tensor.name}-{box[0][0]}")
                tasks.append(AppendTensors(file, 0, [Stored("", tensor.name, part, part.nbytes)], 4096))
        return tasks

    def commit(self, draft, written):
        listed = [(t.name, t.shape, t.source.dtype, [box for box, _ in t.source.writers]) for t in self.tensors]
        for tile in [f"{name}-{box[0][0]}" for name, _, _, boxes in listed for box in boxes]:
            self.transaction.add(tile, receipt_for(self.order.destination / tile, written))
        self.transaction.write({"tiles.json": json.dumps(listed).encode()})
        self.transaction.commit("tiles.json")


def test_hosts_share_the_writing_of_a_format_that_they_know_only_by_what_it_declares(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "FORMATS", [*table.FORMATS, Tiles()])
    model = {"rows": (random_bits((8, 64)), 0), "whole": (random_bits((8, 64), seed=1), 0)}
    model["replicated"] = (random_bits((101, 1001), seed=2), None)
    written = save(tmp_path / "c", model, to="tiles")
    assert_holds(bridge.open(tmp_path / "c"), values_of(model))
    assert max(written) < 1.25 * sum(written) / 4
    tiles = [name.split("-") for name in os.listdir(tmp_path / "c") if name != "tiles.json"]
    assert Counter(name for name, _ in tiles) == {"rows": 4, "whole": 1, "replicated": 4}
    assert all(int(first_row) % 2 == 0 for _, first_row in tiles)


def test_an_integer_that_a_template_narrows_is_checked_in_every_shard(tmp_path):
    bridge.convert({"ids": np.zeros(8, "i1")}, tmp_path / "template")
    save(tmp_path / "c", {"ids": (np.arange(8), 0)}, like=tmp_path / "template")
    assert_holds(bridge.open(tmp_path / "c"), {"ids": np.arange(8, dtype="i1")})
    with pytest.raises(bridge.BridgeError, match="does not fit int8"):
        save(tmp_path / "failed", {"ids": (np.arange(8) * 20, 0)}, like=tmp_path / "template")


def test_a_relayed_shard_is_checked_when_it_is_read(tmp_path):
    values = random_bits((700, 512))
    shard = ShardToRelay("0", "w", InMemory(values), values.nbytes)
    receipt = WriteShards(locate(tmp_path / "file"), [shard])(bool)["0"]
    with open(tmp_path / "file", "r+b") as file:
        file.write(bytes(8))
    relayed = relay_files.source_of(receipt, locate(tmp_path), shard.source)
    assert_same(relayed.read(((600, 650), (5, 9))), values[600:650, 5:9])
    with pytest.raises(bridge.DamagedError):
        relayed.read(((500, 650), (5, 9)))


def test_each_round_is_logged_with_its_rank_before_and_after_the_wait(tmp_path, caplog):
    with caplog.at_level("DEBUG", "bridge"):
        save(tmp_path / "c", {"w": (random_bits((8, 8)), 0)}, 2)
    assert [line for line in caplog.messages if line.startswith("process 0 of 2: round 'written'")] == [
        "process 0 of 2: round 'written': waiting for process 1",
        "process 0 of 2: round 'written': heard from process 1",
    ]
    assert "process 1 of 2: round 'committed': waiting for process 0" in caplog.messages


def scenario_relaying_in_a_bucket(folder):
    from tests.storage.test_buckets import Server

    server, sink, urls = Server("s3"), BucketPath.sink, []
    BucketPath.sink = lambda file, *arguments: (urls.append(file.url), sink(file, *arguments))[1]
    half = random_bits((64, 256), "float16")
    model, rules = (
        {"a": (half, 0), "b": (half, 1)},
        bridge.Rules([bridge.Rule(["a", "b"], "w", steps=[{"same": True}])]),
    )
    server.put("store/shards.orbax-checkpoint-tmp-bridge-0123456789ab-01234567/1-0-0", b"of a save that was killed")
    for path, prefix, options in [
        ("store", "store/", {}),
        ("run", "run/", {"to": "tf", "step": 1}),
        ("tf/ckpt", "tf/ckpt.", {"to": "tf"}),
    ]:
        urls.clear()
        save(f"{server.url}/{path}", model, 2, rules=rules, **options)
        assert any("-tmp-" in url for url in urls) and all(url.startswith(f"{server.url}/{prefix}") for url in urls)
        assert not [key for key in server.keys(prefix) if "-tmp-" in key]
        assert_same(bridge.open(f"{server.url}/{path}")["w"][10:40, 100:], half[10:40, 100:])


def test_temporary_files_in_a_bucket_lie_under_the_destination(tmp_path):
    isolated(scenario_relaying_in_a_bucket, tmp_path)
