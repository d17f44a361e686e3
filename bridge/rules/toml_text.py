"""Writes the little of TOML that a rules file needs. The standard library only reads it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any


def table(header: str, fields: Mapping[str, Any]) -> str:
    lines = [header + "\n"]
    for name, value in fields.items():
        is_list_of_tables = isinstance(value, list) and any(isinstance(item, Mapping) for item in value)
        lines.append(tall_list(name, value) if is_list_of_tables else f"{_key(name)} = {_value(value)}\n")
    return "".join(lines)


def tall_list(name: str, items: Sequence[Any]) -> str:
    return f"{_key(name)} = [\n" + "".join(f"  {_value(item)},\n" for item in items) + "]\n"


def _key(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else _value(name)


def _value(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_key(name)} = {_value(item)}" for name, item in value.items()) + " }"
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else "".join(c if c.isprintable() else f"\\U{ord(c):08X}" for c in text)
