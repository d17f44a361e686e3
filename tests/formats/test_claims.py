"""A tiny file that claims millions of things is refused before any work is done for them."""

import json

import numpy as np
import pytest
import tensorstore

import bridge
from bridge.core.byte_codecs import varints
from bridge.formats.zarr import ocdbt
from bridge.storage.local import LocalPath
from tests.reads.counters import measured
from tests.support import assert_same


def sparse_array(folder, length, dtype="<f4", compressor=None):
    metadata = {"zarr_format": 2, "shape": [length], "chunks": [1], "dtype": dtype, "compressor": compressor}
    folder.mkdir()
    (folder / ".zarray").write_text(json.dumps(metadata | {"fill_value": 0, "order": "C", "filters": None}))
    return folder


@pytest.mark.parametrize(
    "claim", [(15_000_000, "<f4"), (3_000_000, "|u1"), (3_000_000, "|u1", {"id": "blosc"})], ids=str
)
def test_millions_of_missing_chunks_are_not_visited(claim, tmp_path, monkeypatch):
    folder, looks, size = sparse_array(tmp_path / "w", *claim), [], LocalPath.size
    monkeypatch.setattr(LocalPath, "size", lambda file: looks.append(file) or size(file))
    assert "nearly all of them are missing" in str(bridge.verify(folder))
    for read in (lambda: bridge.open(folder).tree(), lambda: bridge.convert(folder, tmp_path / "out")):
        with pytest.raises(bridge.DamagedError, match=f"claims {claim[0]:,} chunks"):
            read()
    assert len(looks) < 200


def test_many_chunks_that_are_there_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr("bridge.core.limits.FREE_CHUNKS", 10)
    values = np.arange(1, 401, dtype="f4").reshape(20, 20)
    grid = {"chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [1, 1]}}}
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(tmp_path / "w")}, "metadata": grid}
    tensorstore.open(spec, create=True, dtype=values.dtype, shape=values.shape).result().write(values).result()
    assert_same(bridge.open(tmp_path / "w")["w"].read(), values)


def database(folder, nodes):
    """Its root is the last of the nodes, each of which is a level above the one before."""
    (folder / "d").mkdir()
    (folder / "d/n").write_bytes(b"".join(nodes))
    config = bytes(16) + varints((0, 1024, 100_000_000, 4, 0))
    version = varints((1, 1, len(nodes) - 1, 0, sum(map(len, nodes[:-1])), len(nodes[-1])))
    manifest = ocdbt._sealed(ocdbt._MANIFEST_MAGIC, [config, ocdbt._pack_strings([b"d/n"], True), version])
    (folder / "manifest.ocdbt").write_bytes(manifest)
    return folder


def node(*parts):
    return ocdbt._sealed(ocdbt._NODE_MAGIC, parts)


def test_millions_of_keys_are_not_decoded(tmp_path):
    count = 3_000_000
    folder = database(tmp_path, [node(b"\0\0", varints([count]), bytes(4 * count))])
    with measured(memory=True) as cost, pytest.raises(bridge.FormatError, match="the number of keys"):
        bridge.open(folder)
    assert cost.peak < 10 * count


def test_a_node_is_not_read_once_for_each_path_to_it(tmp_path):
    nodes = [node(b"\0\0\0")]
    for height in range(1, 30):
        children = varints([0] * 4 + [sum(map(len, nodes[:-1]))] * 4 + [len(nodes[-1])] * 4)
        tables = ocdbt._pack_strings([b"d/n"], True) + ocdbt._pack_strings([b"a", b"b", b"c", b"d"], True)
        nodes.append(node(bytes([height]), tables, children))
    with pytest.raises(bridge.DamagedError, match="two parents"):
        bridge.open(database(tmp_path, nodes))
