"""The little of TOML that a rules file needs. The standard library only reads it."""

from __future__ import annotations

import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

# A name that is not UTF-8 has lone surrogates, which TOML cannot hold. No pattern can mean anything else by {U+DC80}.
_SURROGATE = re.compile("[\ud800-\udfff]")
_SPELLED_OUT = re.compile(r"\{\{|\{U\+(D[89A-F][0-9A-F]{2})\}")


def parsed(text: str) -> dict[str, Any]:
    fields = tomllib.loads(text.removeprefix("\ufeff"))
    return {name: _with_surrogates(value) for name, value in fields.items()}


def _with_surrogates(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_surrogates(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_surrogates(item) for item in value]
    if isinstance(value, str):
        return _SPELLED_OUT.sub(lambda found: chr(int(found[1], 16)) if found[1] else found[0], value)
    return value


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
    if isinstance(value, tuple):
        return "[" + ", ".join("inf" if item == inf else _value(item) for item in value) + "]"
    text = _SURROGATE.sub(lambda found: f"{{U+{ord(found[0]):X}}}", json.dumps(value, ensure_ascii=False))
    return text if text.isprintable() else "".join(c if c.isprintable() else f"\\U{ord(c):08X}" for c in text)
