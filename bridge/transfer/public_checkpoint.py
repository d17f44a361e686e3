"""`bridge.Checkpoint` and `bridge.Tensor`: what users see of the records."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from bridge.core import regions, tree
from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.layout import Layout
from bridge.core.lazy import np
from bridge.core.regions import Region
from bridge.core.tensor import TensorRecord, reading


class Tensor:
    """One array of a checkpoint. Nothing is read until `read()` or an index asks for it.

    Example:
        >>> tensor = bridge.open({"w": np.ones((8, 4))})["w"]
        >>> tensor.shape, tensor[0].tolist()
        ((8, 4), [1.0, 1.0, 1.0, 1.0])
    """

    def __init__(self, record: TensorRecord) -> None:
        self._record = record

    @property
    def name(self) -> str:
        """The name that its checkpoint lists it under."""
        return self._record.name

    @property
    def key(self) -> str:
        """The key that its file stores it under."""
        return self._record.key

    @property
    def aliases(self) -> tuple[str, ...]:
        """Its other names, such as further paths to a tied variable."""
        return self._record.aliases

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each dimension."""
        return self._record.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """Its NumPy dtype. Strings and variants are object arrays of bytes."""
        return self._record.dtype

    @property
    def nbytes(self) -> int:
        """Its size in bytes, uncompressed."""
        return self._record.nbytes

    @property
    def layout(self) -> Layout | None:
        """How it was sharded when it was saved, or None."""
        return self._record.layout

    @layout.setter
    def layout(self, layout: Layout | None) -> None:
        self._record.layout = layout

    def read(self) -> np.ndarray:
        """Reads all of it, and checks it as far as its format allows.

        Returns:
            A new NumPy array.
        """
        return self._read(regions.whole(self.shape))

    def __getitem__(self, index: Any) -> Any:
        """NumPy's basic indexing. Only the box around the selection is held in memory."""
        box, within = self._box_around(index)
        return self._read(box)[within]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(), dtype)

    def __repr__(self) -> str:
        return repr(self._record)

    def _read(self, region: Region) -> np.ndarray:
        from bridge.reads import stored_ranges

        with stored_ranges.fetched_ahead([(self._record.source, region)]):
            return self._record.read(region)

    def _box_around(self, index: Any) -> tuple[Region, tuple[Any, ...]]:
        """The region that an index touches, and the index that picks the same values from that region."""
        parts = list(index) if isinstance(index, tuple) else [index]
        spare = len(self.shape) - sum(part is not None and part is not ... for part in parts)
        if spare < 0:
            raise IndexError(f"too many indices for {self!r}")
        at = next((i for i, part in enumerate(parts) if part is ...), len(parts))
        parts[at : at + 1] = [slice(None)] * spare
        box: list[tuple[int, int]] = []
        within: list[Any] = []
        for part in parts:
            if part is None:
                within.append(None)
            elif isinstance(part, slice):
                picked = range(self.shape[len(box)])[part]
                box.append((min(picked[0], picked[-1]), max(picked[0], picked[-1]) + 1) if picked else (0, 0))
                within.append(slice(None, None, picked.step))
            elif isinstance(part, bool) or not hasattr(part, "__index__"):
                raise IndexError(f"{self.name} takes integers and slices; for other indices, read() it first")
            else:
                position = range(self.shape[len(box)])[operator.index(part)]
                box.append((position, position + 1))
                within.append(0)
        return tuple(box), tuple(within)


class Checkpoint(Mapping[str, Tensor]):
    """Maps each tensor's name, once, to the tensor. A lookup also takes a stored key or any alias.

    `bridge.open` makes one. If its values are in files, it can be pickled and sent to another process.
    """

    def __init__(self, record: CheckpointRecord) -> None:
        self._record = record
        self._handed_out: dict[str, Tensor] = {}

    @property
    def format(self) -> str:
        """The name of its format, such as "orbax", "tf" or "saved_model"."""
        return self._record.format

    @property
    def path(self) -> str:
        """The folder, file or prefix that was opened, after any step and item were chosen."""
        return self._record.path

    @property
    def metadata(self) -> dict[str, Any]:
        """What was given as `metadata=`, or as Orbax's `custom_metadata`, when it was saved. Empty if nothing was."""
        return dict(self._record.metadata)

    def tree(self) -> Any:
        """Reads everything.

        Returns:
            Nested dicts, lists and tuples of NumPy arrays. Python scalars and strings come back as they were saved.
        """
        values = _read_all(self._record.tensors)
        leaves = ((tensor.path, tensor.as_saved(values[tensor])) for tensor in self._record.tensors)
        return tree.build(leaves, self._record.containers)

    def __getitem__(self, name: str) -> Tensor:
        record = self._record[name]
        return self._handed_out.setdefault(record.name, Tensor(record))

    def __contains__(self, name: object) -> bool:
        return name in self._record

    def __iter__(self) -> Iterator[str]:
        return iter(self._record)

    def __len__(self) -> int:
        return len(self._record)

    def __repr__(self) -> str:
        return repr(self._record)


def _read_all(tensors: Sequence[TensorRecord]) -> dict[TensorRecord, np.ndarray]:
    """Layers that are cut from one stack share a pass over it."""
    from bridge.reads import families, planned_scans, stored_ranges

    values = {}
    with stored_ranges.fetched_ahead(stored_ranges.whole_of(tensor.source for tensor in tensors)):
        for numbers in families.grouped([[tensor.source] for tensor in tensors]):
            first, *others = family = [tensors[number] for number in numbers]
            if not others:
                values[first] = first.read()
                continue
            with reading(first.name):
                arrays = planned_scans.read_together([tensor.source for tensor in family])
            values |= {tensor: array.view(tensor.dtype) for tensor, array in zip(family, arrays, strict=True)}
    return values


def record_of(checkpoint: Checkpoint) -> CheckpointRecord:
    return checkpoint._record


class Live:
    """Something of the user's that reads as a checkpoint of its present state."""

    def __init__(self, present: Callable[[Naming], CheckpointRecord]) -> None:
        self._present = present


def state_of(live: Live, naming: Naming) -> CheckpointRecord:
    return live._present(naming)
