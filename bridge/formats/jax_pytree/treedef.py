"""The paths in a PyTreeDef that JAX serialized as a FlatBuffer. No type that it names is looked up."""

from __future__ import annotations

import io
from contextlib import suppress
from enum import IntEnum

from bridge.core import limits
from bridge.core.errors import Malformed
from bridge.core.tensor import Path
from bridge.core.tree import Container
from bridge.formats import flatbuffer
from bridge.formats.flatbuffer import Table
from bridge.formats.schema import load_json


class _NodeKind(IntEnum):
    LEAF, NONE, TUPLE, LIST, DICT, CUSTOM = range(6)


class _Field(IntEnum):
    KIND, CHILDREN, NAMES, CUSTOM_NAME, CUSTOM_DATA = range(5)


_CONTAINERS = {
    _NodeKind.NONE: Container.NONE,
    _NodeKind.TUPLE: Container.TUPLE,
    _NodeKind.LIST: Container.LIST,
    _NodeKind.DICT: Container.DICT,
}


class TreeDef:
    """`leaves` has each leaf's path, in JAX's order."""

    def __init__(self, data: bytes, where: object) -> None:
        self.where = where
        self.leaves: list[Path] = []
        self.containers: dict[Path, Container] = {}
        self._visit(flatbuffer.root(io.BytesIO(data), len(data)), ())

    def _visit(self, table: Table, path: Path) -> None:
        limits.check(len(path), limits.NESTING, "the nesting of the tree", self.where)
        kind = table.number(_Field.KIND, "B")
        if kind == _NodeKind.LEAF:
            self.leaves.append(path)
            return
        if kind > _NodeKind.CUSTOM:
            raise Malformed(f"its tree has a node of the unknown kind {kind}")
        children = table.tables(_Field.CHILDREN)
        names = None
        if kind == _NodeKind.CUSTOM:
            names = self._field_names(table, len(children))
            container = Container.LIST if names is None else Container.DICT
            self.containers[path] = container if children else Container.NONE
        else:
            self.containers[path] = _CONTAINERS[_NodeKind(kind)]
        if kind == _NodeKind.DICT:
            names = table.texts(_Field.NAMES)
            if len(names) != len(children):
                raise Malformed("a dict in its tree has more keys than values, or fewer")
        for position, child in enumerate(children):
            self._visit(child, (*path, position if names is None else names[position]))

    def _field_names(self, table: Table, count: int) -> list[str] | None:
        """A namedtuple and an OrderedDict list theirs as JSON. Other classes store what they like."""
        if data := table.content(_Field.CUSTOM_DATA):
            with suppress(Malformed):
                names: list[str] = load_json(data, [str], self.where)
                if len(names) == len(set(names)) == count:
                    return names
        return None
