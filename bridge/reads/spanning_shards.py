"""Live tensors that span hosts, and that their framework can gather for a check, which needs them whole."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from bridge.core import regions
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.lazy import np
from bridge.core.regions import Region, Shape
from bridge.core.sources import InMemory, Shards, Source
from bridge.reads.shard_regions import is_held_whole, sources_under

Gather = Callable[[Sequence[Any]], "list[np.ndarray]"]  # of a framework's arrays; every process must call it


class SpanningShards(Shards):
    """This process's shards of `array`, which has others elsewhere."""

    def __init__(
        self, shape: Shape, dtype: str, parts: Sequence[tuple[Region, Source]], array: Any, gather: Gather
    ) -> None:
        super().__init__(shape, dtype, parts, [region for region, _ in parts])
        self.array = array
        self.gather = gather


def make_whole(checkpoint: CheckpointRecord) -> None:
    """Lets this process read all of a live model. Where it spans hosts, every process must call this."""
    spanning = sources_under((tensor.source for tensor in checkpoint.tensors), SpanningShards)
    partial = [source for source in spanning if not is_held_whole(source)]
    if not partial:
        return
    for source, values in zip(partial, partial[0].gather([source.array for source in partial]), strict=True):
        source.parts = [(regions.whole(source.shape), InMemory(values, source.dtype))]
