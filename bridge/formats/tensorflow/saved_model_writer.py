"""Writes a SavedModel: new variables, in a copy of a template's other files."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from bridge.core.errors import DamagedError, parsing
from bridge.core.sources import BLOCK_BYTES
from bridge.formats import destinations
from bridge.formats.tensorflow import protobufs, tf_files
from bridge.formats.tensorflow.bundle_writer import BundleWriter
from bridge.formats.tensorflow.farm_hash import fingerprint64
from bridge.formats.writer_protocol import Draft, Written
from bridge.storage import commits
from bridge.storage.location import Location
from bridge.storage.paths import locate

_MOST_DEPTH = 32


class SavedModelWriter(BundleWriter):
    def check(self) -> None:
        destination, overwrite = self.order.destination, self.order.overwrite
        strangers = partial(tf_files.strangers_in_saved_model, template=self.order.template)
        if destination.remote and (names := commits.contents(destination)):
            is_unfinished = not any(graph in names for graph in tf_files.GRAPHS) and not strangers(destination)
            if not (overwrite and is_unfinished):
                raise destinations.not_in_a_bucket(destination)
        else:
            destinations.check_folder(destination, overwrite, strangers)

    @contextmanager
    def staged(self) -> Iterator[Draft]:
        with (
            commits.new_folder(self.order.destination, self.check) as folder,
            self.staged_at(folder / tf_files.VARIABLES) as draft,
        ):
            yield draft

    def commit(self, draft: Draft, written: Written) -> None:
        """The graph comes last: in a bucket, it is what makes the folder a SavedModel."""
        super().commit(draft, written)
        prefix, template = locate(draft.root), self.order.template
        assert template is not None
        folder, names = prefix.parent.parent, set(commits.contents(template)) - {prefix.parent.name, ".git"}
        for name in sorted(names, key=lambda name: name in tf_files.GRAPHS):
            if name == tf_files.FINGERPRINT:
                (folder / name).write(_fingerprint(template / name, prefix.suffixed(".index")))
            else:
                _copy(template / name, folder / name, 0)


def _fingerprint(old: Location, index: Location) -> bytes:
    """TF loads a stale one without a word, and tools then take the new model for the old."""
    with parsing(old):
        fingerprint = protobufs.parse(protobufs.Fingerprint, old.read())
    fingerprint.checkpoint_hash = fingerprint64(index.read())
    fingerprint.uuid = str(int.from_bytes(os.urandom(8)))
    return bytes(fingerprint.SerializeToString())


def _copy(source: Location, destination: Location, depth: int) -> None:
    size = source.size()
    if size is not None:
        source.refuse_pointer(source.head())
        with destination.sink() as sink:
            for offset in range(0, size, BLOCK_BYTES):
                sink.write(source.read_range(offset, min(BLOCK_BYTES, size - offset)))
    elif depth > _MOST_DEPTH or not source.is_dir():
        raise DamagedError(f"{source} is a broken or circular link. Mend the template")
    else:
        destination.make_dir()
        for name in source.names():
            _copy(source / name, destination / name, depth + 1)
