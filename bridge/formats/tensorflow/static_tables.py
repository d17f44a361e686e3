"""The static hash tables of a SavedModel, from the constants and the asset files that initialize them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import prod
from typing import Any

from bridge.core import dtypes
from bridge.core.errors import Malformed
from bridge.core.lazy import np
from bridge.core.sources import InMemory, Source, objects
from bridge.core.static_state import BUCKETS, CONTENT, DEFAULT, KEYS, VALUES, Group
from bridge.formats import unreadable
from bridge.formats.ranges import FileRange
from bridge.formats.tensorflow import flat_graph, graph_constants, graph_file, protobufs
from bridge.formats.tensorflow.flat_graph import FlatGraph, GraphOp
from bridge.reads import views
from bridge.storage.location import Location

_FROM_TENSORS = frozenset({"InitializeTable", "InitializeTableV2", "LookupTableImport", "LookupTableImportV2"})
_FROM_FILE = frozenset({"InitializeTableFromTextFile", "InitializeTableFromTextFileV2"})
_MOST_STEPS = 1000
_WHOLE_LINE, _LINE_NUMBER = -2, -1


def contents(graph: FlatGraph, file: Location) -> dict[GraphOp, dict[str, Source]]:
    """Each table's parts. For a column that is computed, and is no range, it has the text that it is made from."""
    found: dict[GraphOp, dict[str, Source]] = {}
    for op in graph.ops:
        table = op.origin(0) if op.kind in _FROM_TENSORS or op.kind in _FROM_FILE else None
        if table is None or table.kind not in flat_graph.STATIC_TABLES or table in found:
            continue
        if op.kind in _FROM_FILE:
            found[table] = _from_asset(op, table, file)
            continue
        found[table] = _from_tensors(op, table, file)
    for table, parts in for_unknown_keys(graph, file).items():
        if found.get(table):
            found[table] |= parts
    return found


def _from_tensors(op: GraphOp, table: GraphOp, file: Location) -> dict[str, Source]:
    given = {KEYS: op.origin(1), VALUES: op.origin(2)}
    parts = {part: graph_constants.source_of(c.node, file) for part, c in given.items() if c and c.kind == "Const"}
    count = max((prod(column.shape) for column in parts.values()), default=0)
    for part, computed in given.items():
        if computed is None or part in parts:
            continue
        start, step = (_integer(computed.origin(position), file) for position in (0, 2))
        if computed.kind == "Range" and start is not None and step is not None and count:
            dtype = _dtype_of_column(table, part)
            parts[part] = InMemory((start + step * np.arange(count)).astype(dtypes.to_numpy(dtype)))
        elif computed.kind != "Range" and (texts := _texts_behind(computed, file)):
            parts[f"{part}_text"] = InMemory(objects(texts, (len(texts),)))
    return parts


def _integer(op: GraphOp | None, file: Location) -> int | None:
    source = graph_constants.source_of(op.node, file) if op and op.kind == "Const" else None
    return int(source.read()) if source and not source.shape and source.dtype in ("int32", "int64") else None


def _dtype_of_column(table: GraphOp, part: str) -> str:
    attribute = "key_dtype" if part == KEYS else "value_dtype"
    return protobufs.DTYPES.get(graph_file.attribute(table.node, attribute).type, "string")


def _texts_behind(computed: GraphOp, file: Location) -> list[bytes]:
    """An asset that is read on the way is listed by itself."""
    texts = []
    reached = [computed]
    for op in reached:
        if op.kind == "Const" and (source := graph_constants.source_of(op.node, file)).dtype == "string":
            texts += source.read().reshape(-1).tolist()
        elif op.kind != "ReadFile" and len(reached) < _MOST_STEPS:
            reached += [given for given in op.origins() if given not in reached]
    return texts


def for_unknown_keys(graph: FlatGraph, file: Location) -> dict[GraphOp, dict[str, Source]]:
    """A table that has buckets for them is looked up beside a hash."""
    hashes = {op.scope: op for op in graph.served if op.kind.startswith("StringToHashBucket") and op.scope}
    found: dict[GraphOp, dict[str, Source]] = {}
    for op in graph.served:
        if op.kind.startswith("LookupTableFind") and (table := op.origin(0)):
            parts = found.setdefault(table, {})
            default = op.origin(2)
            source = graph_constants.source_of(default.node, file) if default and default.kind == "Const" else None
            if source is not None and not source.shape:
                parts[DEFAULT] = views.reshaped(source, (1,))
            if hashed := hashes.get(op.scope.rpartition("/")[0]):
                parts[BUCKETS] = InMemory(np.array([graph_file.attribute(hashed.node, "num_buckets").i]))
    return found


def other_assets(graph: FlatGraph, names: Iterable[str], file: Location) -> list[Group]:
    """Those of these files that fill no table, such as a tokenizer's model."""
    in_tables = {_asset_name(op.origin(1)) for op in graph.ops if op.kind in _FROM_FILE}
    files = [_asset(name, file) for name in names if name not in in_tables]
    return [of_asset(asset) for asset in files if asset is not None]


def of_asset(asset: Location) -> Group:
    return asset.name, {CONTENT: FileRange(asset, 0, (asset.size() or 0,), "uint8")}


def users(graph: FlatGraph) -> dict[GraphOp, str]:
    """The layer that looks things up in each table."""
    layers: dict[GraphOp, str] = {}
    for op in graph.served:
        if op.kind.startswith("LookupTableFind") and op.layer and (table := op.origin(0)):
            layers.setdefault(table, op.layer)
    return layers


def _from_asset(op: GraphOp, table: GraphOp, file: Location) -> dict[str, Source]:
    asset = _asset(_asset_name(op.origin(1)), file)
    if asset is None:
        return {}
    options = {entry.key: entry.value for entry in op.node.attr}
    columns = {}
    for part, prefix in ((KEYS, "key"), (VALUES, "value")):
        index = graph_file.attribute(op.node, f"{prefix}_index").i
        columns[part] = _column(asset, index, _dtype_of_column(table, part), options)
    return columns


def _asset_name(given: GraphOp | None) -> str:
    name = given.name if given is not None and given.kind == flat_graph.ASSET else ""
    protobufs.require_text(name)
    return name


def _asset(name: str, file: Location) -> Location | None:
    """None for a file that the SavedModel does not hold."""
    if name in ("", ".", ".."):
        return None
    asset = file.parent / "assets" / name
    return asset if asset.is_file() else None


def _column(asset: Location, index: int, dtype: str, options: Mapping[str, Any]) -> Source:
    def read() -> Source:
        text = asset.read()
        asset.refuse_pointer(text[:512])
        lines = text.replace(b"\r", b"").removesuffix(b"\n").split(b"\n") if text else []
        if "vocab_size" in options and options["vocab_size"].i > 0:
            lines = lines[: options["vocab_size"].i]
        if index == _LINE_NUMBER:
            return InMemory(np.arange(len(lines), dtype=np.int64) + (options["offset"].i if "offset" in options else 0))
        delimiter = (options["delimiter"].s if "delimiter" in options else b"") or b"\t"
        try:
            cells = lines if index == _WHOLE_LINE else [line.split(delimiter)[index] for line in lines]
            if dtype == "string":
                return InMemory(objects(cells, (len(cells),)))
            number = float if dtypes.is_inexact(dtype) else int
            return InMemory(np.array([number(cell) for cell in cells], dtypes.to_numpy(dtype)))
        except (IndexError, ValueError, OverflowError) as error:
            raise Malformed(f"a line has no {dtype} in column {index}") from error

    return unreadable.deferring(asset, read)
