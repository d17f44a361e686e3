"""A Keras model together with the files that hold it, which a write through a template copies."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bridge.core import limits, static_state
from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import some
from bridge.formats.keras import ASSETS, WEIGHTS
from bridge.keras_model import given_numbers, static_options
from bridge.keras_model.variables import KerasModel
from bridge.storage.extents import Extent

_VOCABULARY = re.compile(rf"{ASSETS}/(?!tokenizer/)(?:(.*)/)?vocabulary\.txt")


@dataclass(frozen=True, kw_only=True)
class KerasFile(KerasModel):
    weights: Extent  # the HDF5 file, or the first
    members: Mapping[str, Extent]  # of an archive or a folder, with the weights
    parts: Sequence[str] = (WEIGHTS,)  # the members that hold its tensors, which are several in shards or with a task

    def checkpoint(self, format: str, where: object, naming: Naming) -> CheckpointRecord:
        found = super().checkpoint(format, where, naming)
        found.left_behind = self._beside_the_weights()
        found.numbers = given_numbers.lines(self.config, self.version, self.holders())
        stored = {entry.key: entry.source for entry in self.entries}
        return static_state.added(found, static_options.groups(self.config, self._vocabularies(where), stored))

    def _vocabularies(self, where: object) -> dict[str, bytes]:
        """The text of each, by the place of its layer."""
        texts = {}
        for name, member in self.members.items():
            if found := _VOCABULARY.fullmatch(name):
                limits.check(member.size, limits.METADATA_BYTES, f"the size of {name}", where)
                texts[found[1] or ""] = b"".join(member.blocks(0, member.size))
        return texts

    def _beside_the_weights(self) -> tuple[str, ...]:
        """A KerasHub preset has its tokenizer among the assets."""
        assets = [name for name, member in self.members.items() if name.startswith(f"{ASSETS}/") and member.size]
        assets = [name for name in assets if not _VOCABULARY.fullmatch(name)]
        others = [name for name in self.members if name.endswith(".weights.h5") and name not in self.parts]
        return (some(assets + others, 4),) if assets or others else ()
