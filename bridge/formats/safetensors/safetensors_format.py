"""safetensors, as the table of formats sees it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.formats.protocol import StoredAs, WrittenFormat
from bridge.storage.location import Location

if TYPE_CHECKING:
    from bridge.formats.writing import Order, Writer

_INDEX = "safetensors.index.json"


class Safetensors(WrittenFormat):
    name = title = "safetensors"
    stored_as = StoredAs.FILE
    keeps_metadata = True

    def sniff_file(self, file: Location, head: bytes) -> bool:
        is_index = file.name.endswith(_INDEX) or (file.name.endswith(".json") and b'"weight_map"' in head)
        return _starts_with_header(head) or is_index

    def is_shard(self, name: str, siblings: Sequence[str]) -> bool:
        return bool(re.search(r"-of-\d+\.safetensors$", name)) and any(other.endswith(_INDEX) for other in siblings)

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats.safetensors import header

        return header.read(at) if _starts_with_header(at.head()) else header.read_sharded(at)

    def plan(self, checkpoint: CheckpointRecord, order: Order) -> Writer:
        from bridge.formats.one_file import OneFileWriter
        from bridge.formats.safetensors import header

        head, tensors = header.laid_out(checkpoint)
        return OneFileWriter(head, tensors, order, lambda file: _starts_with_header(file.head()))


def _starts_with_header(head: bytes) -> bool:
    return head[8:9] == b"{" and head[5:8] == bytes(3)
