""".npz and Equinox's .eqx, as the table of formats sees them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.formats.npy import MAGIC
from bridge.formats.protocol import Format, StoredAs, WrittenFormat
from bridge.storage.location import Location

if TYPE_CHECKING:
    from bridge.formats.writer_protocol import Order, Writer

_ZIP_MEMBER, _EMPTY_ZIP = b"PK\x03\x04", b"PK\x05\x06"
_LONGEST_FIRST_LINE = 1 << 20


class Npz(WrittenFormat):
    name = title = "npz"
    stored_as = StoredAs.FILE
    suffixes = (".npz",)

    def sniff_file(self, file: Location, head: bytes) -> bool:
        if not head.startswith(_ZIP_MEMBER):
            return head.startswith(_EMPTY_ZIP) and file.name.endswith(".npz")
        end_of_name = 30 + int.from_bytes(head[26:28], "little")
        start = head if end_of_name <= len(head) else file.head(end_of_name)
        return start[:end_of_name].endswith(b".npy") or file.name.endswith(".npz")

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats.npy import npz_reader

        return npz_reader.read(at)

    def plan(self, checkpoint: CheckpointRecord, order: Order) -> Writer:
        from bridge.formats.npy.npz_writer import NpzWriter

        return NpzWriter(checkpoint, order, lambda file: self.sniff_file(file, file.head()))


class Equinox(Format):
    name, title = "equinox", "Equinox"
    stored_as = StoredAs.FILE
    suffixes = (".eqx",)

    def sniff_file(self, file: Location, head: bytes) -> bool:
        return not file.name.endswith(".npy") and _start_of_leaves(file, head) is not None

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats.npy import equinox_leaves

        return equinox_leaves.read(at, _start_of_leaves(at, at.head()) or 0)


def _start_of_leaves(file: Location, head: bytes) -> int | None:
    """Equinox's manual has people write a line of JSON first, with the model's hyperparameters."""
    if head.startswith(MAGIC):
        return 0
    if not head.startswith(b"{"):
        return None
    line, _, rest = (file.head(_LONGEST_FIRST_LINE) if file.name.endswith(".eqx") else head).partition(b"\n")
    return len(line) + 1 if rest.startswith(MAGIC) else None
