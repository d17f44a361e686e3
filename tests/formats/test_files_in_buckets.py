"""npz, msgpack and sharded safetensors on moto's S3 server, in an isolated network."""

import io
import json

import numpy as np
import pytest
from safetensors.numpy import load

import bridge
from tests.network import isolated
from tests.storage.servers import Server
from tests.support import assert_holds, assert_same, random_bits

VALUES = {"a": random_bits((300, 200)), "b": random_bits((5,), "int8")}


def scenario_files(folder):
    server = Server("s3")
    np.savez_compressed(deflated := io.BytesIO(), **VALUES)
    server.put("theirs.npz", deflated.getvalue())
    for name in ("m.npz", "m.msgpack"):
        bridge.convert(f"{server.url}/theirs.npz", f"{server.url}/{name}")
        assert_holds(bridge.open(f"{server.url}/{name}"), VALUES)
    assert_same(np.load(io.BytesIO(server.get("m.npz")))["a"], VALUES["a"])

    there = f"{server.url}/hub/model.safetensors"
    bridge.convert({name: np.zeros_like(value) for name, value in VALUES.items()}, there, max_shard_size=10)
    with pytest.raises(bridge.DestinationError, match="exists"):
        bridge.convert(VALUES, there, max_shard_size=10)
    bridge.convert(VALUES, there, max_shard_size=10, overwrite=True)
    shard_of = json.loads(server.get("hub/model.safetensors.index.json"))["weight_map"]
    assert_same(load(server.get(f"hub/{shard_of['a']}"))["a"], VALUES["a"])
    assert len(server.keys("hub/")) == 3
    assert_holds(bridge.open(f"{server.url}/hub"), VALUES)


def test_files_in_a_bucket(tmp_path):
    isolated(scenario_files, tmp_path)
