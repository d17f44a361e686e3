"""The JSON index with which Hugging Face's libraries tie a model's shards together, whatever their format."""

from __future__ import annotations

import re
from collections.abc import Sequence

from bridge.storage.location import Location

SUFFIX = ".index.json"
_OF_WEIGHTS = re.compile(rb'(\.(?:safetensors|msgpack|bin|pth?|h5))(?:"|\.index\.json$)')


def is_index(file: Location, head: bytes) -> bool:
    is_named_so = file.name.endswith(SUFFIX) and bool(suffix_of_shards(file, b""))
    return is_named_so or (file.name.endswith(".json") and b'"weight_map"' in head)


def suffix_of_shards(index: Location, head: bytes) -> str:
    """Such as ".msgpack", by the index's own name or its first entry. Empty where neither tells."""
    found = _OF_WEIGHTS.search(index.name.encode(errors="replace")) or _OF_WEIGHTS.search(head)
    return found[1].decode() if found else ""


def has_index(name: str, siblings: Sequence[str], suffix: str) -> bool:
    """Whether a file is named as a shard, and lies beside an index of its kind."""
    is_numbered = re.search(rf"-of-\d+{re.escape(suffix)}$", name) is not None
    return is_numbered and any(other.endswith(suffix[1:] + SUFFIX) for other in siblings)
