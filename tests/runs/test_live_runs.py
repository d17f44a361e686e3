"""Reading a run whose trainer saves and prunes at any moment of the read."""

import itertools
import os
import warnings
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest

import bridge
from bridge.formats import numpy_trees
from bridge.storage.local import LocalPath
from bridge.transfer import live_save


def save(run, step, to, keep=None):
    tree = numpy_trees.present({"w": np.full(2, step)})
    live_save.save(run, lambda naming: tree, True, {"step": step, "to": to, "keep": keep}, live_save.Saver())


def with_a_save_at_each_look(folder, to, read):
    """The run also has an old step that stays, which a reader must not fall back to."""
    for moment in itertools.count():
        run, looks = folder / str(moment), itertools.count()
        save(run, 1, "tf" if to == "orbax" else "orbax")
        save(run, 2, to)

        def interrupted(look, run=run, looks=looks, moment=moment):
            def wrapper(*arguments):
                if next(looks) == moment:
                    save(run, 3, to, keep=1)
                return look(*arguments)

            return wrapper

        wrappers = {name: interrupted(getattr(LocalPath, name)) for name in ("names", "size", "is_dir")}
        with mock.patch.multiple(LocalPath, **wrappers), warnings.catch_warnings(action="ignore"):
            found = read(run)
        if not any("3" in name for name in os.listdir(run)):
            assert moment > 5
            return
        yield found


@pytest.mark.parametrize("to", ["orbax", "tf"])
def test_the_steps_always_include_a_latest_one(tmp_path, to):
    assert {max(steps) for steps in with_a_save_at_each_look(tmp_path, to, bridge.steps)} <= {2, 3}


@pytest.mark.parametrize("to", ["orbax", "tf"])
def test_a_read_gives_a_latest_step_or_an_error(tmp_path, to):
    def read(run):
        with suppress(bridge.BridgeError):
            return bridge.open(run).tree()["w"][0]

    assert set(with_a_save_at_each_look(tmp_path, to, read)) <= {2, 3, None}
