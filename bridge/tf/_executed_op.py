"""One execution of one of TF's operations, with what is known of its operands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge.migration.trace.op_readers import FrameworkOp, NotInGraphError
from bridge.migration.trace.operations import Padding, Value


@dataclass
class ExecutedOp(FrameworkOp):
    """A node of a graph."""

    arrays: Mapping[Value, Any]  # the values that are known

    def known(self, position: int) -> Any:
        """An operand as Python numbers."""
        if self.inputs[position] not in self.arrays:
            raise NotInGraphError
        return np.asarray(self.arrays[self.inputs[position]]).tolist()

    def ranks(self) -> list[int]:
        """An operand of unknown shape is data, whose leading axes matter little."""
        shapes = [self.program.shapes[value] for value in self.inputs]
        return [2 if shape is None else len(shape) for shape in shapes]

    @property
    def is_channels_first(self) -> bool:
        return bool(self.attributes.get("data_format", b"").startswith((b"NC", b"CHANNELS_FIRST")))

    def spatial(self, sizes: Sequence[int]) -> Sequence[int]:
        return sizes[2:] if self.is_channels_first else sizes[1:-1]

    def data_axes(self, rank: int) -> list[int]:
        """Batch, feature, then the spatial ones."""
        return list(range(rank)) if self.is_channels_first else [0, rank - 1, *range(1, rank - 1)]

    @property
    def strides(self) -> Sequence[int]:
        return self.spatial(self.attributes["strides"])

    @property
    def dilations(self) -> Sequence[int]:
        return self.spatial(self.attributes.get("dilations", ())) or [1] * len(self.strides)

    def padding(self, window: Sequence[int]) -> Padding | None:
        kind = self.attributes["padding"]
        if kind == b"EXPLICIT":
            amounts = self.attributes["explicit_paddings"]
            return tuple(zip(amounts[::2], amounts[1::2], strict=True))
        if kind == b"VALID":
            return ()
        shape = self.program.shapes[self.inputs[0]]
        if shape is None:
            return None
        padding = []
        for size, width, stride, dilation in zip(
            self.spatial(shape), window, self.strides, self.dilations, strict=False
        ):
            total = max(0, (width - 1) * dilation + 1 - (size % stride or stride))
            padding.append((total // 2, total - total // 2))
        return tuple(padding)
