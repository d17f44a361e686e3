"""`bridge.check`: whether two models compute the same, and if not, where they part."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from bridge.core import dtypes
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, MismatchError, RuleError, some
from bridge.core.sources import InMemory, Source
from bridge.core.static_state import is_static
from bridge.migration import opaque_calls
from bridge.migration.by_dataflow import ties
from bridge.migration.by_dataflow.structure import Structure
from bridge.migration.check import like_weights, training_check
from bridge.migration.check.check_result import Check, Coverage, Tested
from bridge.migration.check.checked_pair import CheckedPair
from bridge.migration.check.examination import Examination
from bridge.migration.check.layer_table import LayerTable
from bridge.migration.check.probes import Probe
from bridge.migration.trace import trial_weights
from bridge.migration.trace.layer_nodes import Node
from bridge.migration.trace.program import BranchChangedError
from bridge.migration.trace.traces import Trace, Traced, Weights, trace_record_of
from bridge.rules import target_fit
from bridge.rules.language import Rules, on_trial
from bridge.rules.target_fit import Fit
from bridge.storage.paths import PathLike
from bridge.transfer import opener
from bridge.transfer.options import ReadOptions

_CANNOT_RUN = (MismatchError, RuleError, BranchChangedError)
_NO_PROBES = "not tried: any probe, since probes=False"


def check(
    old: Trace,
    new: Trace,
    *,
    rules: Rules | PathLike | None = None,
    rtol: float | None = None,
    inputs: Sequence[Any] = (),
    probes: bool = True,
) -> Check:
    """Runs two traced models in float32, and compares them layer by layer. Neither is changed.

    Args:
        old: The trace of one model.
        new: The trace of the other, in either framework.
        rules: With these, a copy of `new` gets `old`'s values through them. Without, each runs on its own values.
        rtol: The largest relative difference to allow, at any layer or output. By default, what rounding explains.
        inputs: More examples, each a tuple of the arguments that `old` was traced on. Their shapes may differ.
        probes: Whether to try longer, padded and larger inputs too, and larger weights.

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
    rules = ReadOptions.of({"rules": rules}).rules
    weights = _weights(source, target, {}, rules)
    structure = ties.structure_of(source, target)
    holder = dict.fromkeys(structure.source.nodes, weights[0]) | dict.fromkeys(structure.target.nodes, weights[1])

    def first_values(node: Node) -> Hashable:
        values = node.place.read(holder[node][node.place.tensor], count=8)
        return values.real.astype(dtypes.to_numpy("bfloat16")).tobytes()

    ties.Settler(structure, source, target, first_values).settle()
    pair = CheckedPair(structure, (source, target), weights)
    found = Examination(pair, "the model's own weights", rtol).check(_examples(pair, inputs), probes)
    # A model's own zeros and ones would have hidden a misplaced tensor.
    return training_check.added_to(_finished(replace(found, tested=Tested()), probes), source, target, rules)


def of_draft(
    structure: Structure, source: Traced, target: Traced, rules: Rules, inputs: Sequence[Any] = (), probes: bool = True
) -> Check:
    """On random values, since the rules are to fit any checkpoint of the source, and then on its own.

    Trained values can reach what random ones do not, such as a tiny variance.
    """

    def on(drawn: Weights, name: str) -> Check:
        pair = CheckedPair(structure, (source, target), _weights(source, target, drawn, rules))
        found = Examination(pair, name, is_second=on_random is not None).check(_examples(pair, inputs), probes)
        return _without_like_weights(found, pair) if found.ok and drawn else found

    on_random: Check | None = None
    with suppress(*_CANNOT_RUN):  # a rule may insist on zeros, and a model may branch on its weights
        on_random = on(_random_weights(structure, source), "random weights")
    if on_random is not None and not on_random.ok:
        return _finished(on_random, probes)
    try:
        on_own = on({}, "the model's own weights")
    except _CANNOT_RUN as error:
        if on_random is None:
            return Check(False, np.inf, None, f"the check could not run: {error}")
        return _finished(on_random, probes, "not tried: the model's own weights, which the rules or the traces refuse")
    if on_random is None:
        untried = "not tried: random weights, which the rules or the traces refuse"
        return _finished(replace(on_own, tested=Tested()), probes, untried)
    covered = Coverage([*on_random.covered, *on_own.covered])
    if not on_own.ok:
        return _finished(replace(on_own, covered=covered), probes)
    return _finished(replace(on_random, covered=covered, layers=_worst(on_random.layers, on_own.layers)), probes)


def _without_like_weights(found: Check, pair: CheckedPair) -> Check:
    tested, covered = list(found.tested), list(found.covered)
    for side, model in enumerate(pair.models(Probe(""))):
        if opaque_calls.has_one(model.program) and (names := like_weights.not_told_apart(model, tested[side])):
            tested[side] -= names
            covered.append(f"not tried: {some(sorted(names))}: on the traced input, others could take their places")
    return replace(found, tested=Tested(*tested), covered=Coverage(covered))


def _random_weights(structure: Structure, source: Traced) -> Weights:
    """A graph's constant that has no partner keeps its values: the other model may have it written in its code."""
    is_compiled = opaque_calls.has_one(source.program)
    matches = [] if is_compiled else structure.matches  # such a call has its own copies
    paired = {node.place.tensor for match in matches for node in match.sources}
    drawn = trial_weights.random_weights(structure.source, source.state, is_compiled)
    return {name: array for name, array in drawn.items() if name in paired or not _may_be_in_code(source.state, name)}


def _may_be_in_code(state: CheckpointRecord, name: str) -> bool:
    """Ports often write the statistics of Keras's Normalization as constants."""
    tensor = state[name]
    words = {spelled.rpartition("/")[2] for spelled in (name, tensor.identity.variable if tensor.identity else "")}
    return tensor.is_fixed or (state.convention == "keras" and not words.isdisjoint(("mean", "variance")))


def _worst(on_random: LayerTable, on_own: LayerTable) -> LayerTable:
    if len(on_random) != len(on_own):
        return on_random  # a longer probe has reached more layers
    rows = []
    for row, own in zip(on_random, on_own, strict=True):
        is_worse = own.error * row.allowed > row.error * own.allowed
        rows.append(own._replace(probe=f"{own.probe}, with the model's own weights") if is_worse else row)
    return LayerTable(rows)


def _finished(found: Check, probes: bool, *untried: str) -> Check:
    lines = [*found.covered, *untried, *([] if probes else [_NO_PROBES]), training_check.NO_TRAINING]
    return replace(found, covered=Coverage(sorted(dict.fromkeys(lines), key=lambda line: line.startswith("not"))))


def _examples(pair: CheckedPair, inputs: Sequence[Any] | None) -> list[list[np.ndarray]]:
    if not isinstance(inputs, list | tuple | None):
        raise BridgeError("inputs= is a list of examples, each a tuple of arguments: inputs=[(x2,), (x3,)]")
    return [pair.inputs.of_example(example, f"inputs[{number}]") for number, example in enumerate(inputs or ())]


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
    sources: dict[Source, Source] = {}
    tensors = []
    for tensor in state.tensors:
        source = InMemory(weights[tensor.name], tensor.source.dtype) if tensor.name in weights else tensor.source
        sources[tensor.source] = source
        tensors.append(replace(tensor, source=source))
    for tensor in tensors:
        if lora := tensor.lora:
            factors = tuple(sources.get(factor, factor) for factor in lora.factors)
            tensor.lora = lora._replace(base=sources.get(lora.base, lora.base), factors=factors)
    return replace(state, tensors=tensors)


def _through(rules: Rules, state: CheckpointRecord, target: Traced) -> Weights:
    mapped = opener.opened(state, ReadOptions.of({"rules": on_trial(rules)}))
    # The outputs will tell, and the check can say where.
    mapped = replace(mapped, numbers=(), target_only=(*mapped.target_only, is_static))
    found = target_fit.match(mapped, target.state, "checked", Fit(partial=True, cast=True))
    used = {leaf.name: tensor for leaf, tensor in found.values.items() if leaf.name in target.program.weights}
    return {name: trial_weights.values_of(tensor) for name, tensor in used.items()}
