"""Inputs of the traced shapes: larger values, other ids and padding."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from bridge.migration.by_dataflow import ports
from bridge.migration.check import thresholds
from bridge.migration.check.checked_pair import CheckedPair
from bridge.migration.check.distances import is_discrete
from bridge.migration.check.edge_values import EdgeProber
from bridge.migration.check.probes import Probe, ProbeGroup
from bridge.migration.trace.input_kinds import InputKind

_MOST_SPECIAL_IDS = 3


class InputProber:
    """Makes the probes that change the values of a pair's inputs."""

    def __init__(self, pair: CheckedPair) -> None:
        self.pair, self.graphs = pair, pair.graphs
        self.arrays = pair.inputs.traced[0]
        self.kinds = [use.kind for use in pair.inputs.uses]
        self.random = np.random.default_rng(0)
        self.edges = [EdgeProber(pair, position) for position in range(len(self.arrays))]
        self.special = [edge.special for edge in self.edges]

    # Other values

    def magnified(self, factor: float) -> Probe | None:
        arrays = list(self.arrays)
        for position, array in enumerate(arrays):
            if self.kinds[position] is InputKind.DATA and array.dtype.kind not in "iub":
                arrays[position] = (ports.as_numbers(array) * factor).astype(array.dtype)
        if all(a is b for a, b in zip(arrays, self.arrays, strict=True)):
            return None
        return Probe(f"inputs {factor:.3g} times as large", arrays, is_magnified=True)

    def other_ids(self) -> Iterator[ProbeGroup]:
        """The second is for a model that adds to an input before it looks it up, as it does to an offset."""
        if InputKind.INDICES in self.kinds:
            whole = Probe("ids from the whole of each table", self._ids(1))
            yield ProbeGroup("other ids", [whole, Probe("ids from the first half of each table", self._ids(0.5))])

    def shuffled(self) -> Iterator[ProbeGroup]:
        """Whole numbers may have a symmetry that hides a fault, as the edges of an undirected graph do."""
        arrays = list(self.arrays)
        for position, array in enumerate(arrays):
            is_plain = self.kinds[position] in (InputKind.DATA, InputKind.OTHER) and array.dtype.kind in "iubf"
            if not (is_plain and array.ndim and is_discrete(array) and (array[..., 1:] < array[..., :-1]).any()):
                continue  # sorted ones may have to stay so
            if array.max() <= 1:
                arrays[position] = self.random.permuted(array, axis=-1)  # a one-hot row stays one
            else:
                picks = self.random.integers(array.shape[-1], size=array.shape)
                arrays[position] = np.take_along_axis(array, picks, -1)
        if any(a is not b for a, b in zip(arrays, self.arrays, strict=True)):
            yield ProbeGroup("another order", [Probe("inputs with their whole numbers shuffled", arrays)])

    def _ids(self, share: float) -> list[np.ndarray]:
        arrays = list(self.arrays)
        for position, use in enumerate(self.pair.inputs.uses):
            if use.kind is InputKind.INDICES:
                array = arrays[position]
                ids = np.linspace(int(share * (use.rows - 1)), 0, array.size).astype(array.dtype)
                arrays[position] = self.unpadded(position, self.random.permutation(ids).reshape(array.shape))
        return arrays

    def unpadded(self, position: int, array: np.ndarray) -> np.ndarray:
        """With ordinary values in place of any that may mean padding."""
        special = self.special[position]
        if self.kinds[position] is InputKind.INDICES and self.pair.inputs.uses[position].rows > 2:
            special = [0, *special]
        if not special:
            return array
        ordinary = self.arrays[position][~np.isin(self.arrays[position], special)]
        if not ordinary.size:
            return array
        return np.where(np.isin(array, special), self.random.choice(ordinary, array.shape), array)

    # Padding

    def padded(self, arrays: Sequence[np.ndarray]) -> Iterator[ProbeGroup]:
        sequences = [position for position in range(len(arrays)) if self._can_pad(position, arrays[position])]
        if not sequences:
            return
        empty = ProbeGroup("an empty row", [self._padded("a row that is all padding", arrays, sequences, _first_row)])
        if all(self.kinds[position] is InputKind.INDICES and self._is_unmasked(position) for position in sequences):
            yield empty  # no id is special, though a table's first row may be
            return
        yield ProbeGroup("padding at the end", [self._padded("inputs padded at the end", arrays, sequences, _at_end)])
        for choice in range(1, min(_MOST_SPECIAL_IDS, max(len(self.special[position]) for position in sequences))):
            probe = self._padded("inputs that end in an id that the traces name", arrays, sequences, _at_end, choice)
            yield ProbeGroup("a special id", [probe])
        masking = [position for position in sequences if self.kinds[position] is InputKind.MASK]
        masking = masking or [position for position in sequences if self.special[position]]
        if len(masking) > 1:  # one sequence's mask may have been taken for another's
            yield ProbeGroup("one padded input", [self._padded("one input padded", arrays, masking[:1], _at_end)])
        if InputKind.LENGTHS not in self.kinds:
            probe = self._padded("inputs padded at the start or in the middle", arrays, sequences, _at_start)
            yield ProbeGroup("padding at the start", [probe])
            yield empty

    def padding_in(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Of the caller's own inputs, the positions that both models mask."""
        found = []
        for position, array in enumerate(arrays):
            if array.ndim > 1 and array.size and self._can_pad(position, array) and self._both_mask(position):
                is_a_mask = self.kinds[position] is InputKind.MASK
                is_padding = np.isin(array, [not self.kept(position)] if is_a_mask else self.special[position])
                found.append(np.asarray(is_padding.reshape(*array.shape[:2], -1).all(-1)))
        return [padding for padding in found if padding.any()]

    def masked_at_end(self) -> Probe | None:
        """None unless both models mask some padding."""
        sequences = [position for position, array in enumerate(self.arrays) if self._can_pad(position, array)]
        probe = self._padded("inputs padded at the end", self.arrays, sequences, _at_end)
        return probe if probe.padding else None

    def _is_unmasked(self, position: int) -> bool:
        there = self.pair.inputs.target_position(position)
        return all(map(thresholds.is_only_looked_up, self.graphs, (position, there))) and not self.special[position]

    def _can_pad(self, position: int, array: np.ndarray) -> bool:
        kind = self.kinds[position]
        if kind in (InputKind.MASK, InputKind.LENGTHS):
            return True
        return array.ndim > 1 and (kind is InputKind.INDICES or bool(self.special[position]))

    def _padded(
        self,
        name: str,
        arrays: Sequence[np.ndarray],
        sequences: Sequence[int],
        pattern: Callable[[int, int], np.ndarray],
        choice: int = 0,
    ) -> Probe:
        """`choice` picks among the numbers that an input is compared with."""
        padded = list(arrays)
        masked = []
        for position in sequences:
            array, kind = arrays[position], self.kinds[position]
            if kind is InputKind.LENGTHS:
                padding = pattern(len(array), next(other.shape[1] for other in arrays if other.ndim > 1))
                padded[position] = (~padding).sum(1).astype(array.dtype)
            elif kind is InputKind.MASK:
                axis = 1 if array.shape[-1] == 1 else -1
                padding = pattern(len(array), array.shape[axis])
                padded[position] = np.full_like(array, self.kept(position))
                np.moveaxis(padded[position], axis, 1)[padding] = not self.kept(position)
            else:
                padding = pattern(*array.shape[:2])
                special = self.special[position] or [0]
                padded[position] = self.unpadded(position, array).copy()
                padded[position][padding] = special[min(choice, len(special) - 1)]
            if self._both_mask(position):
                masked.append(padding)
        has_constant = any(thresholds.has_mask_constant(graph.program) for graph in self.graphs)
        empty_row = 0 if pattern is _first_row and masked and has_constant else None
        return Probe(name, padded, is_padded=True, padding=masked, empty_row=empty_row)

    def kept(self, position: int) -> bool:
        """What a mask holds for a position that is not padding."""
        return bool(self.arrays[position].any())

    def _both_mask(self, position: int) -> bool:
        there = self.pair.inputs.target_position(position)
        if self.kinds[position] is InputKind.DATA:
            return bool(
                thresholds.compared_with(self.graphs[0], position) and thresholds.compared_with(self.graphs[1], there)
            )
        return not thresholds.is_only_looked_up(self.graphs[0], position) and not thresholds.is_only_looked_up(
            self.graphs[1], there
        )


def _at_end(rows: int, length: int) -> np.ndarray:
    """Each row keeps another number of its positions, and at least one."""
    kept = np.maximum(1, (length // 2 + np.arange(rows)) % length)
    return np.asarray(np.arange(length) >= kept[:, None])


def _at_start(rows: int, length: int) -> np.ndarray:
    """The last of several rows has a gap instead."""
    padding = _at_end(rows, length)[:, ::-1].copy()
    if rows > 1:
        padding[-1] = np.arange(length) == length // 2
    return padding


def _first_row(rows: int, length: int) -> np.ndarray:
    return np.broadcast_to(np.arange(rows)[:, None] == 0, (rows, length))
