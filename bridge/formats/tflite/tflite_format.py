"""TFLite, as the table of formats sees it."""

from __future__ import annotations

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.formats.protocol import Format, StoredAs
from bridge.storage.location import Location


class TfLite(Format):
    """A `.tflite` file."""

    name, title = "tflite", "TFLite"
    stored_as = StoredAs.FILE
    is_export = True

    def sniff_file(self, file: Location, head: bytes) -> bool:
        return head[4:8] == b"TFL3"

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats.tflite import tflite_reader

        return tflite_reader.read(at, self.name)
