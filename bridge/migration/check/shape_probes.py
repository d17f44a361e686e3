"""Inputs of other shapes than the traced ones: longer, wider, and in a larger batch."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from math import ceil, prod

import numpy as np

from bridge.migration.by_dataflow import ports
from bridge.migration.check import thresholds
from bridge.migration.check.distances import is_discrete
from bridge.migration.check.input_probes import InputProber
from bridge.migration.check.probes import Probe, ProbeGroup
from bridge.migration.trace.input_kinds import InputKind, upstream
from bridge.migration.trace.weight_use import WeightRole

_LONG = 131  # odd, and past the usual small windows and buckets, which a trace may not show
_FAR = 523  # past the usual tables of positions too
_FAR_ELEMENTS = 5e7  # that a model may compute on so many steps
_ROUTED_ROWS = 256  # enough to fill an expert
_MOST_ELEMENTS = 3e8  # that a larger probe may compute in all, if the traced call computed fewer
_SMALL_IMAGE = 32
_IMAGE_GROWTH = 4


class ShapeProber:
    """Each new shape costs a compilation, so one probe grows in as many ways as it can."""

    def __init__(self, prober: InputProber) -> None:
        self.prober = prober
        self.graphs = prober.graphs
        self.arrays = prober.arrays
        self.kinds = prober.kinds
        self.random = prober.random
        self.batch = next((len(array) for array in self.arrays if array.ndim), 0)
        self.length_axes = [self._length_axes(position) for position in range(len(self.arrays))]
        self.lengths = {
            array.shape[axis] for array, axes in zip(self.arrays, self.length_axes, strict=True) for axis in axes
        }
        self.has_images = any(len(axes) > 1 for axes in self.length_axes)
        self.routes = any(thresholds.routes(graph.program) for graph in self.graphs)
        self.untried: list[str] = []

    def larger(self) -> ProbeGroup:
        return ProbeGroup("longer inputs" if self.lengths else "a larger batch", self._larger())

    def larger_batch(self) -> ProbeGroup:
        return ProbeGroup("a larger batch", [self._grown(self._batch_for(1), {})])

    def unequal(self) -> Iterator[ProbeGroup]:
        """Queries and keys are often traced on one length, and then served on two."""
        sequences = [position for position, axes in enumerate(self.length_axes) if len(axes) == 1]
        if len(sequences) == 2 and len(self.lengths) == 1 and self._have_own_layers(sequences):
            for position in sequences:
                yield ProbeGroup("two lengths", self._with_one_longer(position))

    def _have_own_layers(self, positions: Sequence[int]) -> bool:
        """Tokens and their types are added up before any kernel reads them."""
        program = self.graphs[0].program
        inputs = {program.inputs[position].value for position in positions}
        reads = [upstream(program, [node.calls[0].data]) for node in self.graphs[0].kernels]
        return any(len(inputs & read) == 1 for read in reads)

    def _with_one_longer(self, position: int) -> Iterator[Probe]:
        """With each choice of its mask. The source refuses one that is the other sequence's."""
        sizes = {length: _of_other_parity(length + 1) for length in self.lengths}
        masks = [at for at, kind in enumerate(self.kinds) if kind is InputKind.MASK]
        for mask in (*masks, None):
            yield self._grown(self.batch, sizes, only=(position, mask))

    def repeated(self, arrays: Sequence[np.ndarray]) -> ProbeGroup:
        """Every row goes to the same experts, which fills them whatever their capacity."""
        repeated = list(arrays)
        for position, array in enumerate(arrays):
            if self.kinds[position] in (InputKind.DATA, InputKind.INDICES) and array.ndim:
                first = array[
                    tuple(slice(1 if n in (0, *self.length_axes[position]) else None) for n in range(array.ndim))
                ]
                repeated[position] = self._varied(np.broadcast_to(first, array.shape).copy(), 0.98)
        return ProbeGroup("one row repeated", [Probe("one row repeated", repeated)])

    def _larger(self) -> Iterator[Probe]:
        if not self.lengths:
            yield from self.larger_batch().probes
            return
        longest = max(self.lengths)
        if self.has_images and (image := self._oblong_image(longest)):
            yield image
        choices = [dict.fromkeys(self.lengths, length) for length in self._long_lengths(longest)]
        choices.append({length: _of_other_parity(length) for length in self.lengths})
        if self._cost(2 * longest, longest) < _MOST_ELEMENTS:
            choices.append({length: 2 * length for length in self.lengths})  # for a model that cuts patches
        if len(self.lengths) > 1:  # an encoder may take one length only, and its decoder any
            shortest = min(self.lengths)
            lengths = [*self._long_lengths(shortest), _of_other_parity(shortest)]
            choices += [{shortest: length} for length in lengths]
        for sizes in choices:
            yield self._grown(self._batch_for(max(sizes.values())), sizes)
        for sizes in choices:  # a call may have its batch size written into it
            yield self._grown(self.batch, sizes)

    def _oblong_image(self, side: int) -> Probe | None:
        """A small one grows several times, past the size that it may be resized to."""
        factor = min(_IMAGE_GROWTH, max(1, _SMALL_IMAGE // side))
        if self._cost(factor * side, side) > _MOST_ELEMENTS:
            factor = 1
        sizes = {length: _of_other_parity(factor * length) for length in self.lengths}
        return self._grown(self._batch_for(max(sizes.values())), sizes, wider_by=8) if len(sizes) == 1 else None

    def _long_lengths(self, length: int) -> list[int]:
        """Past each threshold in the traces, then as far as a table of positions may reach. The longest first."""
        if self.has_images:
            return []
        aimed = [limit + 3 for limit in thresholds.lengths(self.graphs) if limit >= length]
        is_recurrent = any(len(node.calls) >= max(length, 2) for node in self.graphs[0].kernels)
        if is_recurrent:  # its loop is unrolled, so each step costs as much as a layer
            return [limit for limit in aimed if _of_other_parity(length) < limit <= _LONG][-1:]
        budget = max(_MOST_ELEMENTS, 1.2 * self._cost(length, length))
        too_long = [limit - 3 for limit in aimed if self._cost(limit, length) > budget]
        if too_long:
            self.untried.append(f"a length past {min(too_long)}, a number in the traces: it would take too long")
        tables = set()
        for node in self.graphs[0].others:
            if len(node.place.shape) > 1 and (
                node.role is not WeightRole.TABLE or not node.inputs or len(self.arrays) > 1
            ):
                tables.add(prod(node.place.shape[:-1]))
        usual = [_LONG, _FAR] if self._cost(_FAR, length) < _FAR_ELEMENTS else [_LONG]
        longest = max(*usual, *aimed, 0)
        found = {*usual, *aimed[-2:], *([size for size in tables if size < longest] or [32])}
        longer = [size for size in sorted(found, reverse=True) if size > _of_other_parity(length)]
        return [size for size in longer if self._cost(size, length) <= budget]

    def _cost(self, length: int, traced: int) -> float:
        """About how many elements a run would compute with this length for a traced one, and the traced batch."""
        graph = self.graphs[0]
        total = 0.0
        for op in graph.program.ops:
            shape = graph.program.shapes[op.output] or ()
            if graph.has_data(op.output):
                total += prod(shape) * (length / traced) ** min(2, shape[1:].count(traced))
        return total

    def _batch_for(self, length: int) -> int:
        wanted = self.batch + 1
        if self.routes:
            rows = max(_ROUTED_ROWS, 4 * max(thresholds.lengths(self.graphs), default=0))
            affordable = int(self.batch * _MOST_ELEMENTS / max(self._cost(length, max(self.lengths, default=1)), 1))
            wanted = max(wanted, min(ceil(rows / length), affordable))
        return wanted

    def _length_axes(self, position: int) -> list[int]:
        """The axes of an input that are neither its batch nor its features."""
        array, kind = self.arrays[position], self.kinds[position]
        axes = list(range(1, array.ndim))
        if kind is InputKind.MASK:
            return []  # it follows the others
        if kind is InputKind.INDICES or (array.ndim == 2 and array.dtype.kind in "iu"):
            return axes[:1]
        features = self._first_features()
        if array.ndim < 3:
            is_waveform = len(self.arrays) == 1 and features == {1}
            return axes if is_waveform else []
        is_channels_first = array.shape[-1] not in features and array.shape[1] in features
        return axes[1:] if is_channels_first else axes[:-1]

    def _first_features(self) -> set[int]:
        """The numbers of features that the first kernels read."""
        found = set()
        for node in self.graphs[0].kernels:
            call = node.calls[0]
            if not node.parents and call.data is not None and (shape := self.graphs[0].program.shapes[call.data]):
                found.add(prod(shape[axis] for axis in call.input_axes))
        return found

    def _grown(self, batch: int, sizes: dict[int, int], wider_by: int = 0, only: Collection[int | None] = ()) -> Probe:
        arrays = []
        for position, array in enumerate(self.arrays):
            if only and position not in only:
                arrays.append(array)
                continue
            kind = self.kinds[position]
            shape = list(array.shape)
            axes = range(1, array.ndim) if kind is InputKind.MASK else self.length_axes[position]
            for axis in axes:
                shape[axis] = sizes.get(shape[axis], shape[axis])
            if len(axes) > 1:
                shape[axes[1]] += wider_by
            if array.ndim and shape[0] == self.batch:
                shape[0] = batch
            if kind is InputKind.MASK:
                arrays.append(np.full(shape, self.prober.kept(position), array.dtype))
            elif kind is InputKind.LENGTHS:
                arrays.append(np.full(shape, min(sizes.values(), default=array.max()), array.dtype))
            else:
                arrays.append(self._varied(self.prober.unpadded(position, self._resampled(array, shape)), 0.6))
        name = "inputs of the shape " + " and ".join(dict.fromkeys(str(a.shape) for a in arrays))
        # The rounding of a position's angle grows with it, and no nudge reaches a table that NumPy made.
        return Probe(name, arrays, leeway=_FAR / _LONG if _FAR in sizes.values() else 1)

    def _resampled(self, array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """Each new position takes the features of one of the old, so that they stay in their own range."""
        grown = [axis for axis in range(array.ndim) if shape[axis] != array.shape[axis]]
        if not grown or not array.size:
            return array
        picks = tuple(self.random.integers(array.shape[axis], size=[shape[n] for n in grown]) for axis in grown)
        front = range(len(grown))
        return np.moveaxis(np.moveaxis(array, grown, front)[picks], front, grown)

    def _varied(self, array: np.ndarray, least: float) -> np.ndarray:
        """Equal rows would tie in a ranking, where rounding then decides."""
        if array.dtype.kind in "iubOSU" or is_discrete(ports.as_numbers(array)):
            return array
        return np.asarray(ports.as_numbers(array) * self.random.uniform(least, 1, array.shape), array.dtype)


def _of_other_parity(length: int) -> int:
    """An even size grows to one that stays odd when it is halved, and an odd size to one that stays even."""
    return (length + 7) // 8 * 8 + 1 - length % 2
