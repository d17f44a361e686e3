"""The inputs of two traces, and how to give both models another input in the layout that each takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np

from bridge.core.errors import BridgeError, some
from bridge.migration import opaque_calls
from bridge.migration.by_dataflow import ports
from bridge.migration.check.distances import distance
from bridge.migration.check.model_run import as_output
from bridge.migration.trace.input_kinds import InputKind, input_uses
from bridge.migration.trace.layer_graph import LayerGraph
from bridge.migration.trace.program import rounding_of
from bridge.migration.trace.traces import Traced

Arrays = Sequence[np.ndarray]
Layout = Callable[[np.ndarray], np.ndarray]

# From the source's input to the target's. Each raises a ValueError where it does not apply.
_ORDERS: Sequence[Layout] = (
    lambda x: x,
    lambda x: np.moveaxis(x, 1, -1),
    lambda x: np.moveaxis(x, -1, 1),
    lambda x: np.moveaxis(x, 0, -1),
    lambda x: np.moveaxis(x, -1, 0),
    lambda x: np.swapaxes(x, 0, 1),
)
_RANKS: Sequence[Layout] = (
    lambda x: x,
    lambda x: x[None],
    lambda x: x[..., None],
    lambda x: np.squeeze(x, 0),
    lambda x: np.squeeze(x, -1),
    lambda x: np.expand_dims(x, (1, 2)),
    lambda x: np.squeeze(x, (1, 2)),
)


class _Route(NamedTuple):
    """Where one of the target's inputs comes from."""

    position: int  # among the source's
    order: Layout
    rank: Layout


class PairedInputs:
    """`traced` has each side's inputs. `obstacle` says why no others can be made from them, if so."""

    def __init__(self, source: Traced, target: Traced, graphs: Sequence[LayerGraph]) -> None:
        self.traced = ports.telling_inputs(source, target)
        self.were_replaced = any(a is not b for a, b in zip(self.traced[0], source.inputs or (), strict=True))
        self.uses = input_uses(graphs[0], source.inputs or ())
        self._ports = source.program.inputs
        self._routes: dict[int, _Route] = {}
        paired = ports.paired(source.program.inputs, target.program.inputs)
        for ours, theirs in paired.pairs:
            here, there = source.program.inputs.index(ours), target.program.inputs.index(theirs)
            if route := _route(here, self.traced[0][here], self.traced[1][there]):
                self._routes[there] = route
        if opaque_calls.has_one(source.program):  # which does not show what its inputs are
            for there, use in enumerate(input_uses(graphs[1], target.inputs or ())):
                if there in self._routes and use.kind is not InputKind.OTHER:
                    self.uses[self._routes[there].position] = use
        self.differ = len(self._routes) < len(paired.pairs)
        self.obstacle = ""
        if self.differ:
            self.obstacle = "the two models were traced on different inputs"
        elif paired.source_only or paired.target_only:
            self.obstacle = "one model takes an input that the other does not"

    def target_position(self, position: int) -> int:
        return next(there for there, route in self._routes.items() if route.position == position)

    def for_both(self, arrays: Arrays) -> tuple[Arrays, Arrays] | None:
        """None if the target's layout has no room for them, as when it takes one example and these are a batch."""
        theirs = []
        for there, traced in enumerate(self.traced[1]):
            route = self._routes[there]
            try:
                theirs.append(route.rank(route.order(arrays[route.position])).astype(traced.dtype))
            except ValueError:
                return None
        return arrays, theirs

    def of_example(self, example: Any, name: str) -> list[np.ndarray]:
        """The arrays in one of the caller's examples, which is nested as the source's traced inputs are."""
        if self.obstacle:
            raise BridgeError(f"inputs= cannot be given to both models: {self.obstacle}. Trace both on the same")
        leaves = dict(_leaves(example if isinstance(example, tuple | list) else (example,), ()))
        labels = [port.label for port in self._ports]
        if leaves.keys() != set(labels):
            raise BridgeError(
                f"{name} has arrays at {some(sorted(leaves)) or 'no place'}, and the trace at {some(labels)}. "
                "Give each example as a tuple of the arguments that the first model was traced on"
            )
        arrays = []
        for label, traced in zip(labels, self.traced[0], strict=True):
            array = np.asarray(leaves[label])
            if traced.dtype.kind in "iub" and (array.astype(traced.dtype) != array).any():
                raise BridgeError(f"{name} has values at {label} that the trace's {traced.dtype} cannot hold")
            arrays.append(array.astype(object if traced.dtype.kind in "OSU" else traced.dtype))
        return arrays


def _route(position: int, ours: np.ndarray, theirs: np.ndarray) -> _Route | None:
    tolerance = max(1e-6, rounding_of(ours.dtype.name), rounding_of(theirs.dtype.name))
    for rank in _RANKS:
        for order in _ORDERS:
            try:
                moved = rank(order(ours))
            except ValueError:
                continue
            if moved.shape == theirs.shape and distance(as_output(moved), as_output(theirs)) <= tolerance:
                return _Route(position, order, rank)
    return None


def _leaves(nest: Any, path: tuple[object, ...]) -> Iterator[tuple[str, Any]]:
    """The arrays in a nest, under the labels that traces give them."""
    if hasattr(nest, "__array__"):
        yield "/".join(map(str, path)), nest
        return
    children: Mapping[Any, Any] = {}
    if isinstance(nest, Mapping):
        children = nest
    elif hasattr(nest, "_asdict"):
        children = nest._asdict()
    elif isinstance(nest, tuple | list):
        children = dict(enumerate(nest))
    elif is_dataclass(nest):
        children = {field.name: getattr(nest, field.name) for field in fields(nest)}
    for key, child in children.items():
        yield from _leaves(child, (*path, key))
