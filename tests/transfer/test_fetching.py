"""How a load reads ahead, reports and stops."""

import os
import signal
import threading

import numpy as np
import pytest

import bridge
from bridge.core import regions, views
from bridge.core.sources import Source
from bridge.core.tensor import TensorRecord
from bridge.transfer.fetching import fetch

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
    return TensorRecord("w", source), [regions.whole(source.shape)] * copies


def test_no_more_than_the_budget_is_read_ahead():
    sources = [Counted(2) for _ in range(20)]
    for taken, (buffer,) in enumerate(fetch([whole(source) for source in sources], False, memory="6MiB")):
        assert buffer.all()
        assert sum(source.bytes_read for source in sources) <= taken * 2 * MIB + 6 * MIB


def test_a_tensor_over_the_budget_is_read_alone():
    sources = [Counted(8) for _ in range(3)]
    for taken, _ in enumerate(fetch([whole(source) for source in sources], False, memory="1MiB"), 1):
        assert sum(source.bytes_read for source in sources) == taken * 8 * MIB


def test_progress_rises_within_a_tensor_and_ends_at_the_total():
    calls = []
    requests = [whole(Counted(32)), whole(Counted(1), copies=2), whole(views.Cast(Counted(1), "float32"))]
    list(fetch(requests, False, progress=lambda *call: calls.append(call)))
    assert calls == sorted(calls) and calls[-1] == (38 * MIB, 38 * MIB) and len(calls) > 8


@pytest.mark.parametrize("options", [{"progress": True}, {"memory": "plenty"}])
def test_bad_options_are_named(options):
    with pytest.raises(bridge.BridgeError, match=f"{next(iter(options))}="):
        list(fetch([], False, **options))


@pytest.mark.parametrize("transposed", [False, True])
def test_ctrl_c_waits_for_no_read_and_starts_no_other(transposed):
    """The first read hangs, as on a dead network, until the interrupt has reached the caller."""
    released, readers = threading.Event(), []

    def hang():
        if not readers:
            readers.append(threading.current_thread())
            os.kill(os.getpid(), signal.SIGINT)
        released.wait(60)

    source = Counted(64, hang)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(fetch([whole(views.Transposed(source, [1, 0]) if transposed else source)], False))
        assert readers[0].is_alive()
    finally:
        signal.signal(signal.SIGINT, before)
        released.set()
    readers[0].join()
    assert source.bytes_read <= 4 * MIB


def test_replicas_have_buffers_of_their_own():
    ((first, second),) = fetch([whole(Counted(1), copies=2)], False)
    assert first.all() and second.all() and not np.shares_memory(first, second)
