"""The paths in a PyTreeDef that JAX serialized as a FlatBuffer. No type that it names is looked up."""

from __future__ import annotations

from contextlib import suppress
from enum import IntEnum

from bridge.core import limits
from bridge.core.errors import Malformed
from bridge.core.tensor import Path
from bridge.core.tree import Container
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
        self.data, self.where = data, where
        self.leaves: list[Path] = []
        self.containers: dict[Path, Container] = {}
        self.unspent = len(data)  # offsets can point at one thing many times, and so claim more than the file holds
        self._visit(self._follow(0), ())

    def _visit(self, table: int, path: Path) -> None:
        limits.check(len(path), limits.NESTING, "the nesting of the tree", self.where)
        at = self._field(table, _Field.KIND)
        kind = _NodeKind.LEAF if at is None else self._number(at, 1)
        if kind == _NodeKind.LEAF:
            self.leaves.append(path)
            return
        if kind > _NodeKind.CUSTOM:
            raise Malformed(f"its tree has a node of the unknown kind {kind}")
        children = self._items(table, _Field.CHILDREN)
        names = None
        if kind == _NodeKind.CUSTOM:
            names = self._field_names(table, len(children))
            container = Container.LIST if names is None else Container.DICT
            self.containers[path] = container if children else Container.NONE
        else:
            self.containers[path] = _CONTAINERS[_NodeKind(kind)]
        if kind == _NodeKind.DICT:
            names = [self._vector(name, 1).decode() for name in self._items(table, _Field.NAMES)]
            if len(names) != len(children):
                raise Malformed("a dict in its tree has more keys than values, or fewer")
        for position, child in enumerate(children):
            self._visit(child, (*path, position if names is None else names[position]))

    def _field_names(self, table: int, count: int) -> list[str] | None:
        """A namedtuple and an OrderedDict list theirs as JSON. Other classes store what they like."""
        if (at := self._field(table, _Field.CUSTOM_DATA)) is not None:
            data = self._vector(self._follow(at), 1)
            with suppress(Malformed):
                names: list[str] = load_json(data, [str], self.where)
                if len(names) == len(set(names)) == count:
                    return names
        return None

    def _number(self, at: int, width: int = 4, signed: bool = False) -> int:
        if not 0 <= at <= len(self.data) - width:
            raise Malformed("its tree points outside itself")
        return int.from_bytes(self.data[at : at + width], "little", signed=signed)

    def _follow(self, at: int) -> int:
        return at + self._number(at)

    def _field(self, table: int, field: _Field) -> int | None:
        layout, slot = table - self._number(table, signed=True), 4 + 2 * field
        offset = self._number(layout + slot, 2) if slot < self._number(layout, 2) else 0
        return table + offset if offset else None

    def _vector(self, at: int, width: int) -> bytes:
        size = self._number(at) * width
        self.unspent -= size
        if self.unspent < 0 or at + 4 + size > len(self.data):
            raise Malformed("its tree is larger than the bytes that hold it")
        return self.data[at + 4 : at + 4 + size]

    def _items(self, table: int, field: _Field) -> list[int]:
        if (at := self._field(table, field)) is None:
            return []
        vector = self._follow(at)
        return [self._follow(vector + 4 + offset) for offset in range(0, len(self._vector(vector, 4)), 4)]
