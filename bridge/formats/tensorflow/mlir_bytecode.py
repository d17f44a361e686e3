"""MLIR's bytecode, as far as its attributes and the flow of its operations."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from bridge.core import limits
from bridge.core.byte_codecs import Cursor
from bridge.core.errors import Malformed

MAGIC = b"ML\xefR"
_STRINGS, _DIALECTS, _ENTRIES, _ENTRY_SIZES, _OPERATIONS, _PROPERTIES = 0, 1, 2, 3, 4, 8  # sections
# The bits that say which fields an operation has.
_ATTRIBUTES, _RESULTS, _OPERANDS, _SUCCESSORS, _REGIONS, _USE_ORDERS, _HAS_PROPERTIES = 1, 2, 4, 8, 16, 32, 64
Item = TypeVar("Item")


class MlirBlock(NamedTuple):
    """Its values are numbered, within the nearest operation that is isolated from those around it."""

    arguments: range
    types: list[int]  # of those
    operations: list[MlirOp]


class MlirOp(NamedTuple):
    name: str
    location: int  # an attribute
    attributes: list[int]  # its own, in the order of their names
    operands: list[int]
    results: range
    types: list[int]  # of those
    blocks: list[MlirBlock]


class Bytecode:
    """The numbers in the comparisons with `version` are those of the releases that changed the format."""

    def __init__(self, content: bytes) -> None:
        cursor = Cursor(content, len(MAGIC))
        self.version = number(cursor)
        cursor.take(content.find(b"\0", cursor.at) + 1 - cursor.at)  # the name of what wrote it
        self._sections: dict[int, bytes] = {}
        while cursor.at < len(content):
            kind, section = _section(cursor)
            self._sections[kind] = section
        self.attributes, self.types = self._entries()

    def _cursor(self, section: int) -> Cursor:
        return Cursor(self._sections.get(section, b""))

    def _entries(self) -> tuple[list[bytes], list[bytes]]:
        """The attributes and the types. One that is stored as text is given as empty."""
        sizes, data = self._cursor(_ENTRY_SIZES), self._cursor(_ENTRIES)
        attribute_count = number(sizes)
        number(sizes)  # of types
        entries = []
        while sizes.at < len(sizes.data):
            number(sizes)  # the dialect of a run of entries
            for size, is_binary in (divmod(entry, 2) for entry in numbers(sizes)):
                entry = data.take(size)
                entries.append(entry if is_binary else b"")
        return entries[:attribute_count], entries[attribute_count:]

    @cached_property
    def strings(self) -> list[str]:
        cursor = self._cursor(_STRINGS)
        return [cursor.take(size)[:-1].decode("utf-8", "replace") for size in reversed(numbers(cursor))]

    @cached_property
    def _names(self) -> list[str]:
        """Of the operations, without their dialects'."""
        cursor = self._cursor(_DIALECTS)
        for _ in range(number(cursor)):
            if number(cursor) % 2 and self.version >= 1:
                _section(cursor)  # the dialect's version
        if self.version >= 4:
            number(cursor)
        names = []
        while cursor.at < len(cursor.data):
            number(cursor)  # the dialect of a run of names
            names += [item_at(self.strings, entry >> (self.version >= 5)) for entry in numbers(cursor)]
        return names

    @cached_property
    def _properties(self) -> list[bytes]:
        cursor = self._cursor(_PROPERTIES)
        return [cursor.take(number(cursor)) for _ in range(number(cursor))]

    def top(self) -> MlirBlock:
        return self._block(self._cursor(_OPERATIONS), 0, 0, 0)[0]

    def _block(self, cursor: Cursor, value: int, end: int, depth: int) -> tuple[MlirBlock, int]:
        """With the number of the next value. Those inside its operations start at `end`."""
        count, has_arguments = divmod(number(cursor), 2)
        arguments = range(value, value + (number(cursor) if has_arguments else 0))
        types = []
        for _ in arguments:
            described, has_location = divmod(number(cursor), 2) if self.version >= 4 else (number(cursor), True)
            types.append(described)
            if has_location:
                number(cursor)
        if has_arguments and self.version >= 3 and cursor.take(1)[0]:
            _skip_use_orders(cursor, len(arguments))
        value = arguments.stop
        operations = []
        for _ in range(count):
            operations.append(self._operation(cursor, value, end, depth))
            value = operations[-1].results.stop
        return MlirBlock(arguments, types, operations), value

    def _operation(self, cursor: Cursor, value: int, end: int, depth: int) -> MlirOp:
        name = item_at(self._names, number(cursor))
        fields = cursor.take(1)[0]
        location = number(cursor)
        attributes = []
        if fields & _ATTRIBUTES:  # a dictionary's code and length, and then each name and value
            attributes = _all_numbers(item_at(self.attributes, number(cursor)))[3::2]
        if fields & _HAS_PROPERTIES:
            attributes = _all_numbers(item_at(self._properties, number(cursor)))
        results, operands, _ = (numbers(cursor) if fields & bit else [] for bit in (_RESULTS, _OPERANDS, _SUCCESSORS))
        if fields & _USE_ORDERS:
            _skip_use_orders(cursor, len(results))
        blocks = self._regions(cursor, end, depth + 1) if fields & _REGIONS else []
        return MlirOp(name, location, attributes, operands, range(value, value + len(results)), results, blocks)

    def _regions(self, cursor: Cursor, start: int, depth: int) -> list[MlirBlock]:
        if depth > limits.NESTING:
            raise Malformed("its compiled call is nested too deeply")
        count, is_isolated = divmod(number(cursor), 2)
        if is_isolated:
            start = 0
            cursor = Cursor(_section(cursor)[1]) if self.version >= 2 else cursor
        blocks = []
        for _ in range(count):
            block_count = number(cursor)
            value, end = start, start + (number(cursor) if block_count else 0)
            for _ in range(block_count):
                block, value = self._block(cursor, value, end, depth)
                blocks.append(block)
        return blocks


def _section(cursor: Cursor) -> tuple[int, bytes]:
    is_aligned, kind = divmod(cursor.take(1)[0], 128)
    size = number(cursor)
    if is_aligned:
        alignment = max(1, number(cursor))
        cursor.take(-cursor.at % alignment)
    return kind, cursor.take(size)


def _skip_use_orders(cursor: Cursor, values: int) -> None:
    for _ in range(number(cursor) if values > 1 else 1):
        if values > 1:
            number(cursor)
        for _ in range(number(cursor) // 2):
            number(cursor)


def item_at(items: Sequence[Item], position: int) -> Item:
    if position >= len(items):
        raise Malformed("its compiled call refers to an entry that it lacks")
    return items[position]


def numbers(cursor: Cursor) -> list[int]:
    """They follow their count."""
    return [number(cursor) for _ in range(number(cursor))]


def _all_numbers(content: bytes) -> list[int]:
    cursor = Cursor(content)
    found = []
    while cursor.at < len(content):
        found.append(number(cursor))
    return found


def number(cursor: Cursor) -> int:
    """The zeros at the low end of its first byte count the bytes that follow."""
    first = cursor.take(1)
    if not first[0]:
        return int.from_bytes(cursor.take(8), "little")
    length = (first[0] & -first[0]).bit_length()
    return int.from_bytes(first + cursor.take(length - 1), "little") >> length
