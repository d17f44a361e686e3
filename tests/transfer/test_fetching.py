"""How a load reads ahead, reports and stops."""

import signal
import threading
import time

import numpy as np
import pytest

import bridge
from bridge.core import regions
from bridge.core.cancellation import stopped_by
from bridge.core.sources import Source
from bridge.core.tensor import TensorRecord
from bridge.reads import views
from bridge.transfer.device_loads import BufferUse, LoadOptions, Request, fetch
from tests.reads.counters import measured, shards, source_of
from tests.support import random_bits

MIB = 1 << 20


class Counted(Source):
    dtype = "uint8"

    def __init__(self, rows, on_read=lambda: None):
        self.shape, self.on_read, self.bytes_read = (rows, MIB), on_read, 0

    def read_into(self, region, out):
        self.bytes_read += out.nbytes
        self.on_read()
        out[...] = 1


def whole(source, copies=1):
    return Request(TensorRecord("w", source), [regions.whole(source.shape)] * copies)


def to_a_device(requests, memory):
    """The most bytes that had been read and not yet put."""
    sources, put_bytes, most = [request.tensor.source for request in requests], 0, 0

    def put(positions, buffers):
        nonlocal put_bytes, most
        time.sleep(0.002)  # for the readers to get ahead
        most = max(most, sum(source.bytes_read for source in sources) - put_bytes)
        put_bytes += sum(buffer.nbytes for buffer in buffers)
        assert all(buffer.all() for buffer in buffers)
        return positions

    done = fetch([request._replace(use=BufferUse.COPIED, put=put) for request in requests], LoadOptions(memory=memory))
    assert done == [list(range(len(request.regions))) for request in requests]
    return most


def test_no_more_than_the_budget_is_read_ahead():
    assert to_a_device([whole(Counted(4)) for _ in range(20)], "12MiB") <= 12 * MIB


def test_a_shard_over_the_budget_is_read_alone():
    assert to_a_device([whole(Counted(8)) for _ in range(3)], "1MiB") == 8 * MIB


def test_a_tensor_over_the_budget_goes_shard_by_shard():
    source = Counted(64)
    assert to_a_device([Request(TensorRecord("w", source), shards(source.shape, 0, 16))], "16MiB") <= 16 * MIB
    assert source.bytes_read == 64 * MIB


def test_layers_over_the_budget_are_taken_in_the_order_of_their_stack(tmp_path):
    values = random_bits((32, 256, 256))
    stack = source_of("zstd", tmp_path / "w", values)
    order = sorted(range(32), key=str, reverse=True)
    requests = [whole(views.picked(stack, 0, n))._replace(use=BufferUse.COPIED) for n in order]
    with measured() as cost:
        layers = fetch(requests, LoadOptions(memory="1MiB"))
    assert np.array(layers).tobytes() == values[order].tobytes() and cost.read <= 1.05 * values.nbytes


def test_progress_rises_within_a_tensor_and_ends_at_the_total():
    calls = []
    requests = [whole(Counted(32)), whole(Counted(1), copies=2), whole(views.Converted(Counted(1), "float32"))]
    fetch(requests, LoadOptions(progress=lambda *call: calls.append(call)))
    assert calls == sorted(calls) and calls[-1] == (38 * MIB, 38 * MIB) and len(calls) > 8


@pytest.mark.parametrize("options", [{"progress": True}, {"memory": "plenty"}])
def test_bad_options_are_named(options):
    with pytest.raises(bridge.BridgeError, match=f"{next(iter(options))}="):
        fetch([], LoadOptions(**options))


@pytest.mark.parametrize("transposed", [False, True])
def test_ctrl_c_waits_for_no_read_and_starts_no_other(transposed):
    """The first read hangs, as on a dead network, until the interrupt has reached the caller."""
    released, readers = threading.Event(), []

    def hang():
        if not readers:
            readers.append(threading.current_thread())
            time.sleep(0.1)  # until the caller waits
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)  # any thread may be the one to get it
        released.wait(60)

    source = Counted(64, hang)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fetch([whole(views.Transposed(source, [1, 0]) if transposed else source)], LoadOptions())
        assert readers[0].is_alive()
    finally:
        signal.signal(signal.SIGINT, before)
        released.set()
    readers[0].join()
    assert source.bytes_read <= 4 * MIB


@pytest.mark.parametrize("kind", ["untiled", "npz", "zstd"])
def test_a_stop_reaches_a_read_that_is_skipping_or_checking(kind, tmp_path):
    """Before it gives its last row, the source goes through all the others."""
    source, looks = source_of(kind, tmp_path / "w", random_bits((2048, 2048))), []

    def stop_at_the_third_look(nbytes):
        looks.append(nbytes)
        if len(looks) == 3:
            raise KeyboardInterrupt

    with measured() as cost, stopped_by(stop_at_the_third_look), pytest.raises(KeyboardInterrupt):
        source.read(((2047, 2048), (0, 2048)))
    assert cost.read <= 4 * MIB


def test_replicas_have_buffers_of_their_own():
    ((first, second),) = fetch([whole(Counted(1), copies=2)], LoadOptions())
    assert first.all() and second.all() and not np.shares_memory(first, second)
