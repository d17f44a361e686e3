"""The items that Orbax saves beside a step's trees: JSON, such as a data iterator's position, and PRNG keys."""

from __future__ import annotations

from collections.abc import Sequence

from bridge.core import tree
from bridge.core.checkpoint import CheckpointRecord, of_tree
from bridge.core.errors import Malformed, parsing
from bridge.core.tensor import Kind
from bridge.core.tree import Container
from bridge.core.user_warnings import warn
from bridge.formats.orbax import files, step_record
from bridge.storage.location import Location

_JSON_FILES = ("metadata", "data.json", "metrics")
_OF_THE_KEY = "_metadata"


def is_side_item(folder: Location, entries: Sequence[str]) -> bool:
    names = _payload(entries)
    if len(names) == 2 and names[1] == names[0] + _OF_THE_KEY:
        return (folder / names[1] / _JSON_FILES[0]).is_file() and (folder / names[0]).is_dir()
    if len(names) != 1 or not (folder / names[0]).is_file():
        return False
    return names[0] in _JSON_FILES or "Json" in step_record.handlers(step_record.read(folder.parent)).get(
        folder.name, ""
    )


def _payload(entries: Sequence[str]) -> list[str]:
    return [name for name in entries if name not in (files.MARKER, files.STEP)]


def read(folder: Location, entries: Sequence[str]) -> CheckpointRecord:
    names = _payload(entries)
    return _json(folder / names[0]) if len(names) == 1 else _key(folder / names[0], folder / names[1])


def _json(file: Location) -> CheckpointRecord:
    from bridge.formats import numpy_trees
    from bridge.formats.schema import load_json

    with parsing(file):
        checkpoint = numpy_trees.present(load_json(file.read(), object, file))
    checkpoint.format, checkpoint.path = "orbax", file.parent.url
    return checkpoint


def _key(values: Location, about: Location) -> CheckpointRecord:
    from bridge.formats.orbax import stock_reader
    from bridge.formats.schema import load_json

    kind = load_json((about / _JSON_FILES[0]).read(), dict, about)
    checkpoint = stock_reader.read(values, values.names())
    checkpoint.path = values.parent.url
    if "typed" not in kind:  # NumPy's state, which is a tuple in its legacy form
        if kind.get("legacy") and checkpoint.containers.get(()) is Container.LIST:
            checkpoint.containers = {**checkpoint.containers, (): Container.TUPLE}
        return checkpoint
    if len(checkpoint) != 1 or (key := checkpoint.tensors[0]).source.dtype != "uint32" or not key.shape:
        raise Malformed("a PRNG key is not one array of uint32")
    key.path = tree.BARE_LEAF
    if kind["typed"]:
        key.kind, key.key_impl = Kind.PRNG_KEY, "threefry2x32" if key.shape[-1] == 2 else "rbg"
        if key.key_impl == "rbg":
            warn(f"{checkpoint.path} does not record its kind of key, which is taken to be 'rbg'. like= can say")
    return of_tree("orbax", checkpoint.path, [key], {(): Container.LEAF})
