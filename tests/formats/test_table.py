"""A format is one class in one table, and anything that drives writers drives it."""

import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bridge
from bridge.cli.main import main
from bridge.core.checkpoint import of_tree
from bridge.core.tensor import TensorRecord
from bridge.formats import table
from bridge.formats.one_file import OneFileWriter
from bridge.formats.protocol import StoredAs, WrittenFormat
from bridge.formats.ranges import FileRange
from bridge.storage.local import LocalPath
from bridge.storage.paths import locate
from tests.support import assert_holds, random_bits, write

VALUES = {"a": random_bits((30, 20)), "b": random_bits((5,), "int8")}


class Toy(WrittenFormat):
    """A line of JSON, then the bytes."""

    name = title = "toy"
    stored_as = StoredAs.FILE

    def sniff_file(self, file, head):
        return head.startswith(b"TOY")

    def read(self, at, naming):
        line, tensors = at.open().readline(), []
        offset = len(line)
        for name, shape, dtype in json.loads(line[3:]):
            tensors.append(TensorRecord("", FileRange(at, offset, tuple(shape), dtype), (name,)))
            offset += tensors[-1].nbytes
        return of_tree(self.name, at, tensors, {})

    def plan(self, checkpoint, order):
        header = f"TOY{json.dumps([(t.name, t.shape, t.source.dtype) for t in checkpoint.tensors])}\n".encode()
        return OneFileWriter(header, checkpoint.tensors, order, lambda file: self.sniff_file(file, file.head()))


def test_one_entry_adds_a_format_everywhere(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "FORMATS", [*table.FORMATS, Toy()])
    assert main(["convert", str(write(tmp_path / "source", VALUES)), str(tmp_path / "run/toy"), "--to", "toy"]) == 0
    assert_holds(bridge.open(tmp_path / "run"), VALUES)
    with ThreadPoolExecutor() as executor:
        bridge.convert(VALUES, tmp_path / "again", like=tmp_path / "run/toy", executor=executor)
    assert bridge.open(tmp_path / "again").format == "toy"
    (tmp_path / "other").write_text("something else")
    for call in (lambda: bridge.open(tmp_path / "other"), lambda: bridge.convert(VALUES, tmp_path / "x", to="?")):
        with pytest.raises(bridge.BridgeError, match="toy$"):
            call()


def test_the_seekable_view_lets_zipfile_read_lazily(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("large", bytes(8 << 20)), archive.writestr("small", b"text")
    sizes, read_into = [], LocalPath.read_into
    monkeypatch.setattr(LocalPath, "read_into", lambda *call: (sizes.append(len(call[2])), read_into(*call)))
    assert zipfile.ZipFile(locate(tmp_path / "a.zip").open()).read("small") == b"text"
    assert 0 < sum(sizes) < 1 << 20


def mutations(value):
    """The value with each part in turn left out, or replaced by something of another type."""
    yield from (None, "x", -1, 1.5, [], {}, [None], [[]])
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for changed in mutations(value[key]):
            copy = value.copy()
            copy[key] = changed
            yield copy
        copy = value.copy()
        del copy[key]
        yield copy


@pytest.mark.filterwarnings("ignore::bridge.BridgeWarning")
@pytest.mark.parametrize("kind", ["store", "zarr2", "zarr3"])
def test_json_of_the_wrong_shape_is_the_files_fault(kind, tmp_path):
    from bridge.formats import description
    from tests.frameworks import jax, jax_mesh, orbax_save, sharded

    tree = {"a": [sharded(np.ones(2, "f4"), jax_mesh(x=2), "x")], "s": "text", "k": jax.random.key(0), "n": None}
    if kind == "store":
        bridge.jax.save(tmp_path / "c", tree)
    else:
        orbax_save(tmp_path / "c", tree, use_ocdbt=False, use_zarr3=kind == "zarr3")
    names = (
        ["bridge.json"]
        if kind == "store"
        else ["_METADATA", "_sharding", "_strings.json", "process_0", ".zarray", "zarr.json"]
    )
    refused = 0
    for file in [file for name in names for file in (tmp_path / "c").rglob(name)]:
        original = file.read_bytes()
        content = {key: value for key, value in json.loads(original).items() if key != "crc32c"}
        for changed in mutations(content):
            is_sealed = kind == "store" and changed and isinstance(changed, dict)
            file.write_bytes(description.dumps(changed) if is_sealed else json.dumps(changed).encode())
            try:
                bridge.open(tmp_path / "c").tree()
            except bridge.BridgeError:
                refused += 1
        file.write_bytes(original)
    assert refused > 100
