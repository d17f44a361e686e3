"""What work in a bucket costs, in requests, round trips in turn, bytes and memory."""

import _thread
import contextvars
import threading
import time
import tracemalloc
from functools import partial

import h5py
import numpy as np
import pytest

import bridge
from bridge.storage import bucket_prefix, system
from bridge.transfer import device_loads
from bridge.transfer.public_checkpoint import record_of
from tests.storage.counted_bucket import counted_bucket
from tests.support import assert_holds, assert_same, random_bits

MIB = 1 << 20
FORMATS = ["orbax", "tf", "safetensors", "npz", "flax", "hdf5"]
LARGE = {f"w{n}": random_bits((2048, 2048), seed=n) for n in range(3)}
LARGE_BYTES = 48 * MIB
SMALL = {f"w{n}": np.full(1024, n, np.float32) for n in range(300)}


@pytest.fixture
def bucket(monkeypatch):
    return counted_bucket(monkeypatch)


def stored(bucket, values, to, folder):
    if to == "stock Orbax":
        import orbax.checkpoint as ocp  # not by way of tests.frameworks, which must come before JAX's first use

        ocp.PyTreeCheckpointer().save(folder / "c", values)
        return bucket.upload(folder, "in") + "/c"
    if to != "hdf5":
        bridge.convert(values, "s3://bucket/in/c", to=to)
        return "s3://bucket/in/c"
    with h5py.File(folder / "c.weights.h5", "w") as file:
        file.create_group("vars")
        for name, value in values.items():
            file[f"layers/{name}/vars/0"] = value
    return bucket.upload(folder, "in") + "/c.weights.h5"


def load(checkpoint, part=lambda rows, columns: ((0, rows), (0, columns))):
    """As a framework's load does, with one device."""
    requests = [device_loads.Request(tensor, [part(*tensor.shape)]) for tensor in record_of(checkpoint).tensors]
    return [parts[0] for parts in device_loads.fetch(requests, device_loads.LoadOptions(remote=True))]


def assert_same_values(arrays, wanted):
    assert sorted(array.tobytes() for array in arrays) == sorted(array.tobytes() for array in wanted)


@pytest.mark.parametrize("to", FORMATS)
def test_large_tensors_travel_together_on_one_core(to, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(system, "core_count", lambda: 1)
    checkpoint = bridge.open(stored(bucket, LARGE, to, tmp_path))
    for work in (
        lambda: assert_same_values(load(checkpoint), LARGE.values()),
        lambda: bridge.convert(checkpoint, tmp_path / "out"),
        lambda: bridge.verify(checkpoint),
        lambda: [tensor.read() for tensor in checkpoint.values()],
    ):
        with bucket.counting() as cost:
            work()
        assert cost.round_trips <= 3 and cost.requests <= 30, cost
        assert LARGE_BYTES <= sum(cost.fetched) <= 1.01 * LARGE_BYTES
    assert_same_values([tensor.read() for tensor in bridge.open(tmp_path / "out").values()], LARGE.values())


@pytest.mark.parametrize("to", [*FORMATS, "tf1", "stock Orbax"])
def test_requests_follow_the_bytes_and_not_the_tensors(to, bucket, tmp_path):
    path = stored(bucket, SMALL, to, tmp_path)
    with bucket.counting() as cost:
        checkpoint = bridge.open(path)
    assert cost.round_trips <= 12, cost
    with bucket.counting() as cost:
        assert_same_values(load(checkpoint, lambda size: ((0, size),)), SMALL.values())
        bridge.convert(checkpoint, tmp_path / "out")
        assert bridge.diff(checkpoint, tmp_path / "out").equal
    assert cost.requests <= 6, cost


@pytest.mark.parametrize(("to", "page"), [("orbax", 1000), ("orbax", 100), ("tf", 1000)])
def test_a_run_takes_as_few_round_trips_however_long_it_is(to, page, bucket, monkeypatch):
    monkeypatch.setattr(bucket_prefix, "_KEYS_IN_A_PAGE", page)
    values = {"w": np.ones(3)}
    for step in range(30):
        bridge.jax.save("s3://bucket/run", values, step=step, to=to)
    with bucket.counting() as cost:
        bridge.open("s3://bucket/run")
    assert cost.round_trips <= 12, cost
    with bucket.counting() as cost:
        assert bridge.steps("s3://bucket/run") == list(range(30))
    assert cost.round_trips <= 12, cost
    with bucket.counting() as cost:
        bridge.jax.save("s3://bucket/run", values, step=30, to=to, keep=30)
    assert cost.round_trips <= 12, cost
    assert bridge.steps("s3://bucket/run") == list(range(1, 31))


def test_a_step_that_is_saved_and_one_that_is_pruned_while_the_run_is_opened(bucket):
    bridge.jax.save("s3://bucket/run", {"w": np.zeros(3)}, step=1)

    def trainer_goes_on(request):
        if request == "LIST run/1/*":
            bucket.before_answer = lambda request: None
            save = partial(bridge.jax.save, "s3://bucket/run", {"w": np.ones(3)}, step=2, keep=1)
            contextvars.Context().run(save)

    bucket.before_answer = trainer_goes_on
    assert_holds(bridge.open("s3://bucket/run"), {"w": np.ones(3)})


def test_shards_are_opened_together(bucket):
    bridge.convert(dict(list(SMALL.items())[:25]), "s3://bucket/hub/model.safetensors", max_shard_size=4096)
    with bucket.counting() as cost:
        assert len(bridge.open("s3://bucket/hub")) == 25
    assert cost.round_trips <= 5, cost


def rows(height, width):
    return (height // 4, height // 2), (0, width)


def columns(height, width):
    return (0, height), (width // 4, width // 2)


@pytest.mark.parametrize(("to", "part"), [("orbax", rows), ("orbax", columns), ("tf", rows), ("safetensors", rows)])
def test_a_host_fetches_its_quarter(to, part, bucket, tmp_path):
    checkpoint = bridge.open(stored(bucket, LARGE, to, tmp_path))
    with bucket.counting() as cost:
        loaded = load(checkpoint, part)
    box = tuple(slice(*span) for span in part(2048, 2048))
    assert_same_values(loaded, [value[box] for value in LARGE.values()])
    assert sum(cost.fetched) <= 1.01 * LARGE_BYTES / 4 and min(cost.fetched) >= MIB and cost.round_trips <= 2, cost


@pytest.mark.parametrize("part", [rows, columns])
def test_a_quarter_of_a_wide_kernel_is_a_quarter_of_its_chunks(part, bucket, tmp_path):
    checkpoint = bridge.open(stored(bucket, {"w": LARGE["w0"].reshape(1024, 4096)}, "orbax", tmp_path))
    with bucket.counting() as cost:
        load(checkpoint, part)
    assert sum(cost.fetched) <= 1.01 * 4 * MIB


@pytest.mark.parametrize("part", [rows, columns])
def test_a_quarter_of_small_kernels_is_a_quarter_of_their_chunks(part, bucket, tmp_path):
    shapes = [(768, 768), (768, 3072), (3072, 768), (12_000, 256)]
    values = {f"w{n}": random_bits(shape, seed=n) for n, shape in enumerate(shapes)}
    checkpoint = bridge.open(stored(bucket, values, "orbax", tmp_path))
    with bucket.counting() as cost:
        loaded = load(checkpoint, part)
    wanted = [value[tuple(slice(*span) for span in part(*value.shape))] for value in values.values()]
    assert_same_values(loaded, wanted)
    assert sum(cost.fetched) <= 1.01 * sum(value.nbytes for value in wanted), cost


def blocks_of_a_transformer(count):
    sizes = {"query": 1, "key": 1, "value": 1, "out": 1, "up": 3, "down": 3}
    block = {name: {"bias": np.zeros(256, "f4"), "kernel": np.zeros((400 * n, 256), "f4")} for name, n in sizes.items()}
    return {f"block{number}": block for number in range(count)}


def test_the_headers_of_layers_that_repeat_are_fetched_together(bucket, tmp_path):
    path = stored(bucket, blocks_of_a_transformer(16), "flax", tmp_path)
    with bucket.counting() as cost:
        assert len(bridge.open(path)) == 16 * 12
    assert cost.round_trips <= 20 and cost.requests <= 130, cost


def test_the_groups_of_an_hdf5_file_are_fetched_together(bucket, tmp_path):
    with h5py.File(tmp_path / "c.weights.h5", "w") as file:
        file.create_group("vars")
        for block, layers in blocks_of_a_transformer(16).items():
            for name, layer in layers.items():
                file[f"layers/{block}/{name}/vars/0"] = layer["kernel"]
                file[f"layers/{block}/{name}/vars/1"] = layer["bias"]
    with bucket.counting() as cost:
        assert len(bridge.open(bucket.upload(tmp_path, "in") + "/c.weights.h5")) == 16 * 12
    assert cost.round_trips <= 14, cost


def test_columns_of_long_rows_are_fetched_alone(bucket, tmp_path):
    values = {"w": LARGE["w0"].reshape(4, -1)}
    checkpoint = bridge.open(stored(bucket, values, "safetensors", tmp_path))
    with bucket.counting() as cost:
        assert_same(load(checkpoint, columns)[0], values["w"][:, MIB // 4 : MIB // 2])
    assert cost.fetched == [MIB] * 4 and cost.round_trips == 1


def test_small_requests_do_not_use_up_the_sockets(bucket, tmp_path):
    values = {f"w{n}": np.full((4, 16384), n, np.float32) for n in range(150)}
    checkpoint = bridge.open(stored(bucket, values, "safetensors", tmp_path))
    with bucket.counting() as cost:
        load(checkpoint, rows)
    assert cost.requests == 150 and 64 <= max(map(len, cost.rounds)) <= 64 + 16, cost


def test_rearranged_tensors_are_fetched_once(bucket, tmp_path):
    path = stored(bucket, LARGE, "orbax", tmp_path)
    checkpoint = bridge.open(path, rules=bridge.Rules([bridge.Rule("w{i}", transpose=[1, 0])]))
    with bucket.counting() as cost:
        bridge.convert(checkpoint, tmp_path / "out", to="safetensors")
    assert sum(cost.fetched) <= 1.01 * LARGE_BYTES and cost.round_trips <= 3, cost
    assert_holds(bridge.open(tmp_path / "out"), {name: value.T for name, value in LARGE.items()})


@pytest.mark.parametrize("to", ["orbax", "tf", "safetensors"])
def test_parts_are_sent_together(to, bucket):
    with bucket.counting() as cost:
        bridge.convert(LARGE, "s3://bucket/c", to=to)
    assert sum(any(request.startswith("PART") for request in together) for together in cost.rounds) == 1, cost
    assert_holds(bridge.open("s3://bucket/c"), LARGE)


def test_bucket_to_bucket_keeps_to_the_budget(bucket):
    bridge.convert({"w": np.zeros(128 * MIB, np.uint8)}, "s3://bucket/in.safetensors")
    sent = []
    bucket.put_part = lambda key, upload, number, data: (time.sleep(0.01), sent.append(len(data)), {})[-1]
    bucket.complete_upload = lambda *arguments: None
    tracemalloc.start()
    try:
        bridge.convert("s3://bucket/in.safetensors", "s3://bucket/out.safetensors", memory="48MiB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(sent) > 128 * MIB and peak < 56 * MIB


def test_one_slow_request_does_not_hold_up_the_others(bucket, tmp_path):
    checkpoint = bridge.open(stored(bucket, LARGE, "safetensors", tmp_path))
    arrived, last_has_come = [], threading.Event()

    def first_waits_for_the_rest(request):
        arrived.append(request)
        if len(arrived) == 8:
            last_has_come.set()
        assert request != arrived[0] or last_has_come.wait(30)

    bucket.before_answer = first_waits_for_the_rest
    bridge.convert(checkpoint, tmp_path / "out")
    assert_holds(bridge.open(tmp_path / "out"), LARGE)


@pytest.mark.parametrize("stuck", ["GET", "PART"])
def test_ctrl_c_waits_for_no_request(stuck, bucket, tmp_path):
    checkpoint = bridge.open(stored(bucket, LARGE, "tf", tmp_path))
    pressed, released, answered = threading.Lock(), threading.Event(), []

    def hangs(request):
        if request.startswith(stuck):
            if pressed.acquire(blocking=False):
                _thread.interrupt_main()
            released.wait(30)
            answered.append(request)

    bucket.before_answer = hangs
    with pytest.raises(KeyboardInterrupt):
        bridge.convert(checkpoint, "s3://bucket/out", memory="128MiB")
    assert not answered
    released.set()
    with pytest.raises(bridge.FormatError):
        bridge.open("s3://bucket/out")


def test_a_truncated_file_is_blamed_on_the_tensors_that_it_cuts(bucket, tmp_path):
    path = stored(bucket, SMALL, "safetensors", tmp_path)
    bucket.store("in/c", bucket.objects["in/c"][0][:-10])
    assert len(bridge.verify(path).problems) == 1


def test_two_versions_of_one_path_share_no_request(bucket):
    bridge.convert({"a": np.zeros(4), "b": np.zeros(4)}, "s3://bucket/c.safetensors")
    old = bridge.open("s3://bucket/c.safetensors")
    bridge.convert({"a": np.ones(4), "b": np.ones(4)}, "s3://bucket/c.safetensors", overwrite=True)
    with pytest.raises(bridge.DamagedError, match="changed after"):
        bridge.diff("s3://bucket/c.safetensors", old)
