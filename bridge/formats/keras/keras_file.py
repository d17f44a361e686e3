"""A Keras model together with the files that hold it, which a write through a template copies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import some
from bridge.keras_model.variables import KerasModel
from bridge.storage.extents import Extent

# The members of a `.keras` archive or folder.
CONFIG = "config.json"
METADATA = "metadata.json"
WEIGHTS = "model.weights.h5"
ASSETS = "assets"


@dataclass(frozen=True, kw_only=True)
class KerasFile(KerasModel):
    weights: Extent  # the HDF5 file
    members: Mapping[str, Extent]  # of an archive or a folder, with the weights

    def checkpoint(self, format: str, where: object, naming: Naming) -> CheckpointRecord:
        found = super().checkpoint(format, where, naming)
        found.left_behind = self._beside_the_weights()
        return found

    def _beside_the_weights(self) -> tuple[str, ...]:
        """Vocabularies are assets, and a KerasHub preset has its task's weights in a file of their own."""
        assets = [name for name, member in self.members.items() if name.startswith(f"{ASSETS}/") and member.size]
        others = [name for name in self.members if name.endswith(".weights.h5") and name != WEIGHTS]
        return (some(assets + others, 4),) if assets or others else ()
