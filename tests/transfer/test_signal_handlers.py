"""The state that a signal handler saves is the newest, wherever the signal finds another save."""

import itertools
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import bridge
from tests.frameworks import tf

pytestmark = pytest.mark.filterwarnings("ignore::bridge.BridgeWarning")
OPTIONS = {
    "one path": lambda step: {"overwrite": True},
    "one file": lambda step: {"overwrite": True, "to": "safetensors"},
    "one step": lambda step: {"step": 5},
    "TF's steps": lambda step: {"step": step, "to": "tf", "keep": 1},
}


def save(path, kind, step, **more):
    return bridge.jax.save(path, {"w": np.full(2, step)}, **OPTIONS[kind](step), **more)


def assert_newest(path, kind):
    assert bridge.open(path)["w"].read().tolist() == [2, 2]
    if kind == "TF's steps":
        assert tf.train.latest_checkpoint(str(path)).endswith("ckpt-2")


@pytest.fixture
def on_signal():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, lambda *_: handler())
    signal.signal(signal.SIGUSR1, before)


def calls_during(work, signal_at=None):
    """Counts the calls of our functions on this thread, from the time that the save has been entered in the list."""
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        is_ours = frame.f_globals.get("__name__", "").startswith("bridge.")
        if event == "call" and is_ours and (calls or frame.f_code.co_name == "refuse_unknown"):
            calls += 1
            if calls == signal_at:
                signal.raise_signal(signal.SIGUSR1)

    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("kind", OPTIONS)
def test_a_signal_at_any_time_before_the_commit(kind, tmp_path, on_signal):
    save(tmp_path / "imports", kind, 1)
    calls = calls_during(lambda: save(tmp_path / "count", kind, 1))
    for moment in range(1, calls - 10, calls // 12):
        path = tmp_path / f"at {moment}"
        on_signal(lambda path=path: save(path, kind, 2))
        calls_during(lambda path=path: save(path, kind, 1), moment)
        assert_newest(path, kind)
    assert not [name for name in os.listdir(tmp_path) if "tmp" in name]


@pytest.mark.parametrize("kind", ["one path", "one file", "TF's steps"])
def test_a_signal_during_the_commit(kind, tmp_path, on_signal, monkeypatch):
    fsync = os.fsync
    for moment in itertools.count():
        path, syncs, handled = tmp_path / f"at {moment}", itertools.count(), threading.Event()

        def interrupted(descriptor, moment=moment, syncs=syncs, handled=handled):
            if next(syncs) == moment:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
                handled.wait(2)  # a signal that comes just before a wait is handled after it
                time.sleep(0.02)  # in which a handler that did not wait for the commit would get ahead of it
            fsync(descriptor)

        on_signal(lambda path=path, handled=handled: (handled.set(), save(path, kind, 2)))
        monkeypatch.setattr(os, "fsync", interrupted)
        save(path, kind, 1)
        if not handled.is_set():
            break
        assert_newest(path, kind)
    assert moment > 1


def test_a_background_save_that_was_waiting_for_its_turn_is_overtaken(tmp_path, on_signal):
    handled = threading.Event()

    def hold_until_handled(*_):
        if not handled.is_set():
            time.sleep(0.2)  # while the next save comes to wait
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            handled.wait(30)

    on_signal(lambda: (handled.set(), save(tmp_path / "c", "one path", 2)))
    save(tmp_path / "c", "one path", 0, wait=False, progress=hold_until_handled)
    with pytest.warns(bridge.BridgeWarning, match="a signal handler saved a newer state"):
        assert save(tmp_path / "c", "one path", 1, wait=False).result().tensors == 0
    assert_newest(tmp_path / "c", "one path")


def test_a_save_goes_on_if_the_handlers_failed_or_was_of_another_item(tmp_path, on_signal):
    def handler():
        bridge.jax.save(tmp_path, {"w": 2}, step=1, item="data")
        with pytest.raises(bridge.BridgeError):
            bridge.jax.save(tmp_path, {"w": object()}, step=1, item="state")

    on_signal(handler)
    calls_during(lambda: bridge.jax.save(tmp_path, {"w": 1}, step=1, item="state"), signal_at=1)
    assert [bridge.jax.load(tmp_path, item=item) for item in ("state", "data")] == [{"w": 1}, {"w": 2}]
