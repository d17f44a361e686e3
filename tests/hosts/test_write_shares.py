"""The rarer ways of dividing a save, with threads for hosts. test_hosts.py has the usual ones, in real processes."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import bridge
from bridge.core import regions, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.sources import InMemory, Shards
from bridge.core.tensor import TensorRecord
from bridge.hosts import collective_write
from bridge.hosts.channel import Channel, HostGroup, Runtime
from bridge.storage.bucket import BucketPath
from bridge.storage.paths import locate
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
        with HostGroup(runtime, 60) as group:
            group.lines = (
                {0: Channel(runtime, rank, 0)} if rank else {n: Channel(runtime, n, 0) for n in range(1, size)}
            )
            request = SaveRequest.of(locate(path), options | {"memory": "32MiB"})
            collective_write.write(group, held_by(rank, size, model), request)
            group.broadcast()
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


def test_parts_that_fit_no_grid_of_chunks(tmp_path):
    model = {"a": (random_bits((4 * 251, 3)), 0), "b": (random_bits((4, 3), seed=1), 0)}
    save(
        tmp_path / "c",
        model,
        rules=bridge.Rules([bridge.Rule(["a", "b"], "both", concatenate={"axis": 0, "sizes": [1004, 4]})]),
    )
    assert_holds(bridge.open(tmp_path / "c"), {"both": np.concatenate(list(values_of(model).values()))})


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
