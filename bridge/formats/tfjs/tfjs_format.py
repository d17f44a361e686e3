"""TensorFlow.js, as the table of formats sees it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.formats.protocol import Format, StoredAs
from bridge.storage.location import Location

_START_OF_A_MANIFEST = re.compile(rb'\s*\[\s*\{\s*"(paths|weights)"\s*:\s*\[')
_KEY_OF_A_MODEL = re.compile(
    rb'"(modelTopology|weightsManifest|convertedBy)"\s*:|"format"\s*:\s*"(layers|graph)-model"'
)
_SHARD = re.compile(r"(shard\d+(of\d+)?(\.bin)?|weights\.bin)$")
_MARK = b"\xef\xbb\xbf"  # that editors on Windows put first


class TensorFlowJs(Format):
    """The `model.json` of a layers model or a graph model, or a manifest of weights alone."""

    name, title = "tfjs", "TensorFlow.js"
    stored_as = StoredAs.FILE
    is_export = True

    def sniff_file(self, file: Location, head: bytes) -> bool:
        head = head.removeprefix(_MARK).lstrip()
        return bool(_START_OF_A_MANIFEST.match(head) or (head.startswith(b"{") and _KEY_OF_A_MODEL.search(head)))

    def is_shard(self, name: str, siblings: Sequence[str]) -> bool:
        """Its bare numbers can pass for the start of any format."""
        return bool(_SHARD.search(name)) and any(sibling.endswith(".json") for sibling in siblings)

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats.tfjs import manifest

        return manifest.read(at, self.name)
