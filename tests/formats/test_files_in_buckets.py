"""npz, msgpack and sharded safetensors on moto's S3 server, in an isolated network."""

import io
import json
import os
from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors.numpy import load

import bridge
from tests.network import isolated
from tests.storage.test_buckets import Server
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


def scenario_too_large(folder):
    """Sparse and broadcast values take no room, and no server listens: the refusal comes before any request."""
    os.environ.update(AWS_ENDPOINT_URL="http://127.0.0.1:9000", AWS_EC2_METADATA_DISABLED="true")
    os.environ.update(AWS_DEFAULT_REGION="us-east-1", AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy")
    values, template = {"w": np.broadcast_to(np.float32(1), (3, 1 << 29))}, Path(folder, "t.weights.h5")
    with h5py.File(template, "w") as file:
        file.create_group("vars")
        file.create_dataset("w", values["w"].shape, "f4")[-1, -1] = 1
    for name, options in [
        ("m.safetensors", {}),
        ("m.safetensors", {"max_shard_size": "1GB"}),
        ("m.npz", {}),
        ("m.msgpack", {}),
        ("m.weights.h5", {"like": template}),
    ]:
        with pytest.raises(bridge.DestinationError, match="one upload takes at most 5,368,709,120"):
            bridge.convert(values, f"s3://bucket/{name}", dry_run=True, **options)
    template.unlink()


def test_a_file_too_large_for_one_upload_is_refused_before_it_is_read(tmp_path):
    isolated(scenario_too_large, tmp_path)
