"""One scheduler serves writes, loads and comparisons, and a read that misses its plan says so."""

import logging

import numpy as np
import pytest

import bridge
from bridge.reads import planned_scans, views
from bridge.transfer.device_loads import LoadOptions, Request, fetch
from tests.reads.counters import record_of
from tests.support import write


def test_a_read_that_misses_its_plan_is_reported(tmp_path):
    values = np.arange(64.0).reshape(8, 8)
    stored = record_of(bridge.open(write(tmp_path / "c", {"w": values}, "npz")))["w"].source
    source = views.Transposed(stored, (1, 0))
    plan = planned_scans.Scans([[(source, source.blocks(64))]], 1 << 20)
    with pytest.warns(bridge.BridgeWarning, match="missed its plan"), plan.current():
        rows = [block.copy() for block in planned_scans.scan(source, source.blocks(128))]
    assert np.array_equal(np.concatenate(rows), values.T)


def test_writes_loads_and_comparisons_log_their_plan(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "bridge")
    path = write(tmp_path / "c", {"w": np.ones(4)})
    fetch([Request(record_of(bridge.open(path))["w"], [((0, 4),)])], LoadOptions())
    assert bridge.diff(path, path).equal
    assert sum(message.startswith("plan: 32 B in 1 job") for message in caplog.messages) == 3
