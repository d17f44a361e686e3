"""A name from a file stays text, and a file over the limits is refused before it is built."""

import json
import pickle
import struct

import msgpack
import numpy as np
import pytest

import bridge
from bridge.cli.main import main
from bridge.formats.msgpack import msgpack_scanner

NAME = "\x1b[31m\n  forged"


def test_a_name_stays_text_in_an_error(tmp_path, capsys):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"w": f"{NAME}.safetensors"}}))
    with pytest.raises(bridge.BridgeError, match=r"\\x1b\[31m\\n  forged") as caught:
        bridge.open(index)
    assert str(caught.value).isprintable()
    assert main(["ls", str(index)]) == 2 and len(capsys.readouterr().err.splitlines()) == 1


def test_an_error_keeps_its_rows_in_another_process(tmp_path):
    with pytest.raises(bridge.MismatchError) as caught:
        bridge.convert({"w": np.ones(1)}, tmp_path / "a")
        bridge.convert({NAME: np.ones(1)}, tmp_path / "b", like=tmp_path / "a")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), copy.problems) == (bridge.MismatchError, str(caught.value), caught.value.problems)
    assert len(str(copy).splitlines()) == 1 + len(copy.problems)


def as_list(count, item):
    return b"\xdd" + struct.pack(">I", count) + item * count


def as_tuple(content):
    return b"\xc9" + struct.pack(">Ib", len(content), 4) + content


@pytest.mark.parametrize("wrap", [lambda content: content, as_tuple])
@pytest.mark.parametrize("rows", [1, 2100])
def test_a_msgpack_file_over_the_limit_is_not_built(tmp_path, monkeypatch, rows, wrap):
    (tmp_path / "a.msgpack").write_bytes(b"\x81\xa1a" + wrap(as_list(rows, as_list(2_100_000 // rows, b"\1"))))
    parsed = []
    value = msgpack_scanner._Scanner.value
    monkeypatch.setattr(msgpack_scanner._Scanner, "value", lambda *given: parsed.append(1) or value(*given))
    with pytest.raises(bridge.FormatError, match="over the limit of 2,000,000"):
        bridge.open(tmp_path / "a.msgpack")
    assert len(parsed) < 100_000


def test_a_large_msgpack_file_under_the_limit_opens(tmp_path):
    tree = {f"k{n}": {"text": "x" * (n % 300), "numbers": [n * 1000, -n, n / 3]} for n in range(3000)}
    (tmp_path / "a.msgpack").write_bytes(msgpack.packb(tree))
    assert bridge.open(tmp_path / "a.msgpack").tree() == tree
