"""`bridge.check`: whether two models compute the same, and if not, where they part."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from bridge.core import dtypes
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, MismatchError, RuleError, counted, some, table
from bridge.core.sources import InMemory
from bridge.migration.by_dataflow import ports, ties
from bridge.migration.by_dataflow.structure import Structure
from bridge.migration.check import stretches
from bridge.migration.check.causes import Explainer, Row
from bridge.migration.check.measurements import Errors, Measurer, Model
from bridge.migration.check.stretches import Stretch, short
from bridge.migration.trace import trial_weights
from bridge.migration.trace.layer_graph import Node
from bridge.migration.trace.operations import RandomOp
from bridge.migration.trace.program import BranchChangedError, Port
from bridge.migration.trace.traces import Trace, Traced, Weights, trace_record_of
from bridge.rules import target_fit
from bridge.rules.language import Rules, on_trial
from bridge.rules.target_fit import Fit
from bridge.storage.paths import PathLike
from bridge.transfer import opener
from bridge.transfer.options import ReadOptions

# For one layer's own error in float32, which rounding keeps near 1e-6. The second is for a layer whose traces show a
# cause. In narrower floats, both are some units of rounding.
_TOLERANCE, _TOLERANCE_WITH_A_CAUSE, _ROUNDINGS = 5e-5, 8e-6, 8
_CANNOT_RUN = (MismatchError, RuleError, BranchChangedError)


class Layers(NamedTuple):
    source: str
    target: str


class Tested(NamedTuple):
    """The tensors of each side that a passing check would have failed on, had they been misplaced."""

    source: frozenset[str] = frozenset()
    target: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Check:
    """What `bridge.check` found. Printing it says where the models part, and the likely cause.

    Attributes:
        ok: Whether they compute the same, layer by layer and at the outputs.
        error: The outputs' largest difference, relative to their size.
        first: None, or the first layer that differs, with its names in `source` and `target`.
        text: What printing it shows.
    """

    ok: bool
    error: float
    first: Layers | None
    text: str
    tested: Tested = field(default_factory=Tested)

    def __str__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        return self.ok


def check(old: Trace, new: Trace, *, rules: Rules | PathLike | None = None, rtol: float | None = None) -> Check:
    """Runs two traced models on their inputs, and compares them layer by layer. Neither is changed.

    Args:
        old: The trace of one model.
        new: The trace of the other, in either framework.
        rules: With these, a copy of `new` gets `old`'s values through them. Without, each runs on its own values.
        rtol: The largest relative difference to allow, at any layer or output. By default, what rounding explains.

    Returns:
        The check. It is true if it is `ok`.

    Example:
        >>> w, x = np.float32([[1, 2], [3, 4]]), np.float32([[1, 2]])
        >>> old = bridge.jax.trace({"w": w}, x, call=lambda tree, x: x @ tree["w"])
        >>> new = bridge.jax.trace({"kernel": w}, x, call=lambda tree, x: x @ tree["kernel"].T)
        >>> bridge.check(old, new).ok, bridge.check(old, new, rules=bridge.suggest(old, like=new)).ok
        (False, True)
    """
    source, target = _runnable(old, "old"), _runnable(new, "new")
    if rtol is not None and not (isinstance(rtol, int | float | np.floating) and rtol >= 0):
        raise BridgeError(f"rtol= is a number that is not negative, not {rtol!r}")
    weights = _weights(source, target, {}, ReadOptions.of({"rules": rules}).rules)
    structure = ties.structure_of(source, target)
    holder = dict.fromkeys(structure.source.nodes, weights[0]) | dict.fromkeys(structure.target.nodes, weights[1])

    def first_values(node: Node) -> Hashable:
        values = node.place.view(holder[node][node.place.tensor]).flat[:8]
        return values.real.astype(dtypes.to_numpy("bfloat16")).tobytes()

    ties.Settler(structure, source, target, first_values).settle()
    return _Judge(structure, source, target, weights, rtol).verdict()


def of_draft(structure: Structure, source: Traced, target: Traced, rules: Rules) -> Check:
    """On random values, since the rules are to fit any checkpoint of the source, and then on its own.

    Trained values can reach what random ones do not, such as the top of a ReLU6, or a tiny variance.
    """

    def on(drawn: Weights) -> Check:
        return _Judge(structure, source, target, _weights(source, target, drawn, rules), None).verdict()

    on_random = None
    with suppress(*_CANNOT_RUN):  # a rule may insist on zeros, and a model may branch on its weights
        on_random = on(trial_weights.random_weights(structure.source, source.state))
    if on_random is not None and not on_random.ok:
        return on_random
    if on_random is not None:
        sources = frozenset(node.place.tensor for match in structure.matches for node in match.sources)
        targets = frozenset(node.place.tensor for match in structure.matches for node in match.targets)
        on_random = replace(on_random, tested=Tested(sources, targets))
    try:
        on_own = on({})
    except _CANNOT_RUN as error:
        return on_random or Check(False, np.inf, None, f"the check could not run: {error}")
    return on_random if on_random is not None and on_own.ok else on_own


def _runnable(trace: object, name: str) -> Traced:
    if not isinstance(trace, Trace):
        raise BridgeError(
            f"check takes traces, and {name} is a {type(trace).__name__}. Use bridge.tf.trace or bridge.jax.trace"
        )
    record = trace_record_of(trace).now()
    if not record.can_run:
        raise BridgeError(f"{name} was traced on abstract inputs or weights, so it cannot run. Trace it on real ones")
    return record


def _weights(source: Traced, target: Traced, drawn: Weights, rules: Rules | None) -> tuple[Weights, Weights]:
    state = source.state
    ours = trial_weights.completed(drawn, source.program.weights, state)
    moved = {} if rules is None else _through(rules, _holding(state, ours), target)
    return ours, trial_weights.completed(moved, target.program.weights, target.state)


def _holding(state: CheckpointRecord, weights: Weights) -> CheckpointRecord:
    tensors = [
        replace(t, source=InMemory(weights[t.name], t.source.dtype)) if t.name in weights else t for t in state.tensors
    ]
    return replace(state, tensors=tensors)


def _through(rules: Rules, state: CheckpointRecord, target: Traced) -> Weights:
    mapped = opener.opened(state, ReadOptions.of({"rules": on_trial(rules)}))
    found = target_fit.match(mapped, target.state, "checked", Fit(partial=True, cast=True))
    return {leaf.name: tensor.read() for leaf, tensor in found.values.items() if leaf.name in target.program.weights}


class _Judge:
    def __init__(
        self,
        structure: Structure,
        source: Traced,
        target: Traced,
        weights: tuple[Weights, Weights],
        rtol: float | None,
    ) -> None:
        self.structure, self.rtol = structure, rtol
        inputs = ports.telling_inputs(source, target)
        self.has_new_inputs = any(a is not b for a, b in zip(inputs[0], source.inputs or (), strict=True))
        models = Model(source.program, weights[0], inputs[0]), Model(target.program, weights[1], inputs[1])
        self.rounding = _ROUNDINGS * max(source.program.rounding, target.program.rounding)
        self.tolerance = max(_TOLERANCE, self.rounding)
        matches = (structure.match_of.get(node) for node in structure.source.kernels)
        self.partner = {m.sources[0]: m.targets[0] for m in matches if m is not None and not m.is_tie}
        self.measurer = Measurer(*models, list(self.partner.items()), ports.outputs_of(structure))
        self.explainer = Explainer(structure, *models, self.tolerance)
        self.output_partner = dict(self.measurer.outputs.pairs)
        self.subtle = {
            place: list(stretches.subtle_differences(*both, self.explainer.sides)) for place, both in self._stretches()
        }

    def verdict(self) -> Check:
        errors = self.measurer.free()
        error = max((np.inf if e is None else e for e in errors.outputs.values()), default=np.inf)
        first, output = self._first_kernel(errors), self._first_output(errors)
        is_by_layer = False
        if first or output:
            guided = self.measurer.guided(self.tolerance)
            guided_first, guided_output = self._first_kernel(guided), self._first_output(guided)
            if guided_first or guided_output or self.rtol is None:
                errors, first, output, is_by_layer = guided, guided_first, guided_output, True
        lone = list(self._lone_outputs())
        if first is None and output is None and self._may_have_lone_outputs():
            how = f"outputs agree to {short(error)}"
            if is_by_layer and error > self.tolerance:
                how = f"outputs differ by {short(error)}, which is rounding that adds up"
            summary = f"{how}; {counted(len(errors.kernels), 'layer')} compared"
            return Check(True, error, None, summary + table([*lone, *self._remarks()]))
        where, rows = self._explained(errors, first, output)
        agreeing = list(errors.kernels).index(first) if first else len(errors.kernels)
        summary = (
            f"outputs differ by {short(error)}; {agreeing} of {counted(len(errors.kernels), 'layer')} agree, then:"
        )
        rows += [*lone, *self._lone_layers()]
        for side, graph in zip(self.explainer.sides, (self.structure.source, self.structure.target), strict=True):
            is_noisy = any(isinstance(op, RandomOp) for op in graph.program.ops)
            if is_noisy and all(cause != stretches.dropout_in(side) for _, cause in rows):
                rows.append(("also", stretches.dropout_in(side)))
        return Check(False, error, where, summary + table(rows))

    def _stretches(self) -> Iterator[tuple[Node | Port, tuple[Stretch, Stretch]]]:
        for source, target in self.partner.items():
            yield source, self.explainer.stretches(source, target)
        for port in self.output_partner:
            yield port, self._before_output(port)

    def _before_output(self, port: Port) -> tuple[Stretch, Stretch]:
        ours = stretches.before_output(self.structure.source, port.value)
        return ours, stretches.before_output(self.structure.target, self.output_partner[port].value)

    def _agrees(self, place: Node | Port, error: float | None) -> bool:
        allowed = max(_TOLERANCE_WITH_A_CAUSE, self.rounding) if self.subtle[place] else self.tolerance
        return error is not None and error <= (allowed if self.rtol is None else self.rtol)

    def _first_output(self, errors: Errors) -> Port | None:
        return next((port for port, error in errors.outputs.items() if not self._agrees(port, error)), None)

    def _first_kernel(self, errors: Errors) -> Node | None:
        """A kernel's results may differ and do no harm, as when one side scales before it and the other after."""
        differing = [node for node, error in errors.kernels.items() if not self._agrees(node, error)]
        right_outputs = {port.label for port, error in errors.outputs.items() if self._agrees(port, error)}
        harmless: set[Node] = set()
        for node in reversed(differing):
            error, children = errors.kernels[node], [child for child in node.children if child in errors.kernels]
            is_gross = error is None or error > max(0.01, 4 * self.tolerance)
            stops_here = node.outputs <= right_outputs and all(
                self._agrees(child, errors.kernels[child]) or (errors.kernels[child] is None and child in harmless)
                for child in children
            )
            if is_gross and stops_here and not self.explainer.of_weights(self.structure.match_of[node]):
                harmless.add(node)
        return next((node for node in differing if node not in harmless), None)

    def _explained(self, errors: Errors, first: Node | None, output: Port | None) -> tuple[Layers | None, list[Row]]:
        if first is not None:
            values = (self.measurer.source_values, errors.target_values)
            rows = self.explainer.of_kernel(first, self.partner[first], values, errors.kernels[first])
            return Layers(first.layer, self.partner[first].layer), rows
        if output is None:
            return None, []
        ours, theirs = self._before_output(output)
        error, sides = errors.outputs[output], self.explainer.sides
        if error is None:
            shape = np.shape(self.measurer.source_values[output.value])
            other = np.shape(errors.target_values[self.output_partner[output].value])
            found = f"has the shape {shape} in {sides[0]} and {other} in {sides[1]}"
        else:
            found = f"differs by {short(error)}" if np.isfinite(error) else "is not finite"
        before = sorted(self.structure.source.frontiers.get(output.value, ()), key=lambda node: node.number)
        paired = [node for node in (*before, *ours.layers) if node in self.structure.match_of]
        last = Layers(paired[-1].layer, self.structure.match_of[paired[-1]].targets[0].layer) if paired else None
        label = _output_name(output) + (f", after {last.source} = {last.target}" if last else "")
        return last, [(label, found), *self.explainer.of_stretch(ours, theirs, "between it and the last that agrees")]

    def _may_have_lone_outputs(self) -> bool:
        """Named extras, such as a cache, are no fault if every layer has a partner."""
        outputs = self.measurer.outputs
        if not (outputs.source_only or outputs.target_only):
            return bool(outputs.pairs)
        is_by_name = any(a.label == b.label and re.search(r"[^\d/]", a.label) for a, b in outputs.sure)
        return is_by_name and not (outputs.source_only and outputs.target_only) and not self.structure.unmatched_size

    def _lone_outputs(self) -> Iterator[Row]:
        outputs = self.measurer.outputs
        if outputs.guessed:
            yield "outputs whose names differ", some([f"{a.label} = {b.label}" for a, b in outputs.guessed])
        for side, lone in zip(self.explainer.sides, (outputs.source_only, outputs.target_only), strict=True):
            if lone:
                yield f"only {side} has", some([_output_name(port) for port in lone], 3)

    def _lone_layers(self) -> Iterator[Row]:
        for side, graph in zip(self.explainer.sides, (self.structure.source, self.structure.target), strict=True):
            if lone := list(dict.fromkeys(n.layer for n in graph.kernels if n not in self.structure.match_of)):
                yield f"only {side} has", some(lone)

    def _remarks(self) -> Iterator[Row]:
        for cause in dict.fromkeys(cause for causes in self.subtle.values() for cause in causes):
            yield "too small to show on these values", cause
        if self.has_new_inputs:
            yield "the input", "was all one number, so random values took its place"


def _output_name(port: Port) -> str:
    return f"output {port.label}" if port.label else "the output"
