"""TF's formats, as the table of formats sees them."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import FormatError
from bridge.core.tensor import TensorRecord
from bridge.formats.protocol import Format, SplitFormat, SteppedFormat, StoredAs
from bridge.formats.tensorflow import slices, sstable, tf_files
from bridge.storage import links
from bridge.storage.location import Location

if TYPE_CHECKING:
    from bridge.formats.writer_protocol import Order, Writer

# A first node, and its name: in binary, two fields with their lengths.
_START_OF_A_GRAPH = re.compile(rb"\n[\x80-\xff]{0,4}[\x01-\x7f]\n[\x80-\xff]?[\x01-\x7f][\w./>-]+(\x12|$)")
_START_OF_A_TEXT_GRAPH = re.compile(rb"(\s|#.*\n)*node:? ?\{")


class _WrittenAsBundle(SteppedFormat, SplitFormat):
    """A format whose tensors are entries of a bundle. One that has several writers is stored in slices."""

    def can_split(self, tensor: TensorRecord) -> bool:
        return slices.can_be_sliced(tensor.source)


class Bundle(_WrittenAsBundle):
    name, title = "tf", "TF"
    stored_as = StoredAs.PREFIX
    keeps_metadata = True
    step_prefix = "ckpt-"
    continues = frozenset({"tf", "tf-v1"})

    def sniff_prefix(self, prefix: Location) -> bool:
        return prefix.suffixed(".index").is_file()

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats.tensorflow import bundle

        at.parent.pin(f"{at.name}.data-")
        return bundle.read(at, naming)

    def plan(self, checkpoint: CheckpointRecord, order: Order) -> Writer:
        from bridge.formats.tensorflow.bundle_writer import BundleWriter

        return BundleWriter(checkpoint, order)

    def replaces(self, destination: Location, file: Location) -> bool:
        prefix = links.stem_behind(destination, ".index")
        prefix = prefix.parent.resolved() / prefix.name
        return tf_files.OF_A_PREFIX.sub("", file.resolved().url) == prefix.url

    def is_ours(self, step: Location, template: Location | None) -> bool:
        from bridge.formats.tensorflow import prefix_files

        return prefix_files.is_ours(step)

    def is_remnant(self, step: Location, template: Location | None) -> bool:
        from bridge.formats.tensorflow import prefix_files

        return prefix_files.is_reserved(step)

    def remove(self, step: Location) -> None:
        from bridge.formats.tensorflow import prefix_files

        prefix_files.remove(step)

    def clear_after_kill(self, destination: Location) -> None:
        from bridge.formats.tensorflow import prefix_files

        prefix_files.remove_unindexed(destination)

    def announce(self, step: Location, pruned: Sequence[Location], is_newer: Callable[[str], bool]) -> None:
        from bridge.formats.tensorflow import state_file

        state_file.record(step.parent / tf_files.STATE_FILE, step.name, [old.name for old in pruned], is_newer)


class V1Table(Format):
    name, title = "tf-v1", "TF V1"
    stored_as = StoredAs.FILE

    def sniff_file(self, file: Location, head: bytes) -> bool:
        return sstable.is_table(file)

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats.tensorflow import v1

        if not v1.is_v1(at):
            raise FormatError(
                f"{at} is the index of a TF checkpoint. Name it PREFIX.index, after its PREFIX.data-* files"
            )
        shard = tf_files.V1_SHARD.fullmatch(at.name)
        if shard is None:
            return v1.read([at], naming)
        stem, count = shard.groups()
        return v1.read([at.parent / f"{stem}-{n:05d}-of-{count}" for n in range(max(1, int(count)))], naming)

    def as_template(self) -> Bundle:
        return Bundle()


class SavedModel(_WrittenAsBundle):
    name, title = "saved_model", "SavedModel"
    stored_as = StoredAs.FOLDER
    members = frozenset({*tf_files.GRAPHS, tf_files.FINGERPRINT, tf_files.KERAS_METADATA, tf_files.HUB_MODULE})
    needs_template = keeps_metadata = True
    wraps = Bundle.name
    markers = frozenset(tf_files.GRAPHS)
    continues = frozenset({"saved_model"})

    def sniff_folder(self, folder: Location, entries: Sequence[str]) -> bool:
        return any(name in entries for name in tf_files.GRAPHS)

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats.tensorflow import saved_model_reader

        prefix = at / tf_files.VARIABLES
        if Bundle().sniff_prefix(prefix):
            found = Bundle().read(prefix, naming)
            found.format = self.name
            found.path = at.url
            return saved_model_reader.with_graph(found, at)
        inside = prefix.parent.names()
        tf_files.refuse_data_without_index(prefix.parent, inside)
        for name in inside:
            if tf_files.V1_SHARD.fullmatch(name):
                return saved_model_reader.with_graph(V1Table().read(prefix.parent / name, naming), at)
        return saved_model_reader.without_variables(self.name, at, naming)

    def check_template(self, checkpoint: CheckpointRecord, template: Location) -> None:
        from bridge.formats.tensorflow import saved_model_reader

        saved_model_reader.refuse_baked_changes(checkpoint, template)

    def plan(self, checkpoint: CheckpointRecord, order: Order) -> Writer:
        from bridge.formats.tensorflow.saved_model_writer import SavedModelWriter

        return SavedModelWriter(checkpoint, order)

    def is_ours(self, step: Location, template: Location | None) -> bool:
        return Bundle().is_ours(step / tf_files.VARIABLES, None) and not tf_files.strangers_in_saved_model(
            step, template
        )

    def is_remnant(self, step: Location, template: Location | None) -> bool:
        return Bundle().is_remnant(step / tf_files.VARIABLES, None) and not tf_files.strangers_in_saved_model(
            step, template
        )


class FrozenGraph(Format):
    """A GraphDef whose weights are constants."""

    name, title = "frozen_graph", "frozen graph"
    stored_as = StoredAs.FILE
    is_export = True

    def sniff_file(self, file: Location, head: bytes) -> bool:
        if file.name == "tensorflowjs_model.pb":  # whose weights were moved to a manifest beside it
            return False
        return bool(_START_OF_A_GRAPH.match(head) or _START_OF_A_TEXT_GRAPH.match(head))

    def read(self, at: Location, naming: Naming) -> CheckpointRecord:
        from bridge.formats.tensorflow import frozen_weights

        return frozen_weights.read(at, self.name)
