"""`bridge.suggest`. It sits above the frameworks' modules because either side may be a live object."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeWarning
from bridge.core.user_warnings import warn
from bridge.formats.tensorflow import keras_metadata
from bridge.migration import answers, loss_scale, opaque_calls, plain_weights
from bridge.migration.by_dataflow.dataflow_pairs import DataflowPairing
from bridge.migration.by_name import kernel_uses
from bridge.migration.by_name.answered_layers import TracedAnswers
from bridge.migration.by_name.layers import Settings
from bridge.migration.check import forward_check, training_check
from bridge.migration.check.check_result import Check
from bridge.migration.correspondence import TensorNames
from bridge.migration.given_rules import leaving_out
from bridge.migration.rules_draft import Evidence, RulesDraft
from bridge.migration.trace import stored_graphs
from bridge.migration.trace.keras_config import file_trace, found_configs
from bridge.migration.trace.traces import Trace, Traced, trace_record_of
from bridge.migration.training import state_evidence
from bridge.migration.training.trainee import Trainee
from bridge.rules import drafted_names
from bridge.rules.language import Rules
from bridge.storage.paths import PathLike
from bridge.transfer import opener
from bridge.transfer.options import ReadOptions
from bridge.transfer.public_checkpoint import Checkpoint


def suggest(
    src: Any,
    like: Any,
    *,
    pairs: Mapping[str, str] | None = None,
    rules: Rules | PathLike | None = None,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    optimizer: bool = True,
    ema: bool = False,
    step: int | None = None,
    item: str | None = None,
    names: str = "auto",
    inputs: Sequence[Any] = (),
    probes: bool = True,
) -> Rules:
    """Drafts the rules that take one model's state to another's.

    Given two traces, it pairs layers by what they compute, and checks the result if both can run. A Keras file that
    has its model's configuration does for one of the traces. Otherwise it goes by names and shapes.

    Args:
        src: A trace, a path, a checkpoint, a pytree or a TF object.
        like: The same, for the target. Its values do not matter.
        pairs: Answers to questions: a layer of the source, and the target's layer for it. Both may have placeholders.
        rules: Rules of your own, or the path of a rules file. They are kept as given, and the rest is drafted.
        include: As in `bridge.open`, for `src`. What it leaves out becomes `source_only`.
        exclude: The same.
        optimizer: False leaves both sides' optimizer state alone.
        ema: True takes the source's moving averages of its weights for the weights.
        step: As in `bridge.open`, for `src`.
        item: As in `bridge.open`, for `src`.
        names: As in `bridge.open`, for both sides.
        inputs: As in `bridge.check`: more examples to check on.
        probes: As in `bridge.check`: False checks only on the inputs given.

    Returns:
        The rules. What is uncertain is listed in `undecided`, and makes them an error to use. What rests on a
        guess is in `assumed`, and `check` has the result of the check, or None. After a guess or a failed check, they
        are an error to use until `accept()`.

    Example:
        >>> bridge.suggest({"head": {"w": np.ones((4, 2))}}, like={"head": {"kernel": np.ones((4, 2))}}).rules
        (Rule('head/w', to='head/kernel'),)
    """
    reading = ReadOptions.of({"step": step, "item": item, "names": names})
    chosen = ReadOptions.of({"rules": rules, "include": include, "exclude": exclude})
    source, source_settings = _presented(src, reading)
    target, target_settings = _presented(like, reading.naming_only)
    if not isinstance(src, Trace):
        source = plain_weights.for_drafting(source, target)
    given = leaving_out(chosen.rules or Rules(), source, chosen.include, chosen.exclude)
    drafted_names.refuse_other_names(source, given.source_model)
    drafted_names.refuse_other_names(target, given.target_model)
    settings = (source_settings, target_settings)
    old, new, remark = _traces(src, source, like, target)
    trainees = (Trainee(old), Trainee(new)) if old and new and old.step and new.step else None
    if optimizer:
        scales = [loss_scale.by_names(source), loss_scale.by_names(target)]
        for side, trainee in enumerate(trainees or ()):
            scales[side] = scales[side] or state_evidence.loss_scale_of(trainee)
        given = loss_scale.added_to(given, source, scales[0], target, scales[1])
    evidence = Evidence(given, answers.parsed(pairs))
    evidence = replace(evidence, export=opaque_calls.among(source, target, old, new))
    untraced = [state for side, state in ((src, source), (like, target)) if isinstance(side, str | os.PathLike)]
    if old is None or new is None:
        by_names = RulesDraft(source, target, settings, evidence, optimizer, ema).rules()
        return stored_graphs.advising_a_trace(_noting(by_names, remark), *untraced)
    pairing = DataflowPairing(old, new, () if evidence.export else evidence.answers)
    evidence = replace(evidence, traced_answers=TracedAnswers(pairing.used_answers, pairing.answered_tensors))

    def drafted(given: Rules, with_constants: bool = True) -> RulesDraft:
        known = replace(evidence, given=given)
        if not evidence.export:
            known = replace(known, traced=pairing.correspondence(source.by_name, target.by_name, with_constants))
        return RulesDraft(source, target, settings, known, optimizer, ema)

    if trainees and optimizer and pairing.can_run:
        with warnings.catch_warnings(action="ignore", category=BridgeWarning):  # of drafts that are only tried
            given = state_evidence.with_training_state(given, lambda rules: drafted(rules).rules(), *trainees)
    draft = drafted(given)
    if not pairing.can_run:
        remark = remark or "paired by structure alone: a trace is abstract, so nothing was run"
        return stored_graphs.advising_a_trace(_noting(draft.rules(), remark), *untraced)
    check = forward_check.of_draft(pairing.structure, old, new, draft.rules(), inputs, probes)
    if not check.ok and pairing.has_constants:
        # A constant that mends nothing may be the fault itself, and must not be hidden in a weight.
        plain = drafted(given, with_constants=False)
        plain_check = forward_check.of_draft(pairing.structure, old, new, plain.rules(), inputs, probes)
        if not _is_nearer(check, plain_check, old):
            draft, check = plain, plain_check
    forward = check
    check = training_check.added_to(forward, old, new, draft.rules())
    if trainees and optimizer and forward.ok and not check.ok:
        with warnings.catch_warnings(action="ignore", category=BridgeWarning):
            measured = state_evidence.with_measured_momentum(given, lambda rules: drafted(rules).rules(), *trainees)
        if measured is not None:
            second = drafted(measured)
            second_check = training_check.added_to(forward, old, new, second.rules())
            if second_check.ok:
                draft = second
                check = second_check
    if not check.ok:
        warn("the drafted rules fail their check: ", str(check))
    checked = draft.rules(check, TensorNames(*check.tested))
    notes = [*(" ".join(note.split()) for note in check.notes), *checked.notes]
    spans = check.trains_alike if check.training else given.trains_alike
    is_accepted = checked.accepted and spans == given.trains_alike
    return replace(checked, notes=notes, trains_alike=spans, accepted=is_accepted)


def _is_nearer(check: Check, other: Check, source: Traced) -> bool:
    """Whether the models agree up to a later layer in one failed check than in another, or far more closely."""
    positions = {node.layer: node.calls[0].result for node in source.graph.nodes}
    reached = [positions.get(found.first.source, 0) if found.first else 0 for found in (check, other)]
    return reached[0] > reached[1] or check.error < other.error / 10


def _traces(
    src: Any, source: CheckpointRecord, like: Any, target: CheckpointRecord
) -> tuple[Traced | None, Traced | None, str]:
    """Each side's trace, for which a Keras file may stand in, and a note on a file that cannot, or cannot run."""
    old = trace_record_of(src).now(source) if isinstance(src, Trace) else None
    new = trace_record_of(like).now(target) if isinstance(like, Trace) else None
    remark = ""
    if old is None and new is not None:
        old, remark = file_trace.of_file(source, new)
    elif new is None and old is not None:
        new, remark = file_trace.of_file(target, old)
    return old, new, remark


def _noting(rules: Rules, remark: str) -> Rules:
    return replace(rules, notes=[remark, *rules.notes]) if remark else rules


def _presented(model: Any, reading: ReadOptions) -> tuple[CheckpointRecord, Settings]:
    has_values = isinstance(model, Trace) and trace_record_of(model).inputs is not None
    if isinstance(model, Trace):
        model = trace_record_of(model).model
    if isinstance(model, str | os.PathLike | Checkpoint):
        checkpoint = opener.opened(model, reading)
        keras_model = found_configs.model_of(checkpoint)
        if keras_model is not None:
            return checkpoint, keras_model.settings
        return checkpoint, keras_metadata.keras_settings(checkpoint) or kernel_uses.settings(checkpoint)
    if sys.modules.get("tensorflow") and not _holds_keras_on_jax(model):
        from bridge.tf import _static_state
        from bridge.tf._trackables import PresentedRoot, holds_trackables

        if holds_trackables(model):
            objects = PresentedRoot(model, True, reading.naming)
            return opener.opened(_static_state.with_static_state_aside(objects), reading), objects.keras_settings()
    from bridge.jax._live_trees import live_tree

    pytree = live_tree(model).present(has_values, reading.naming)
    return opener.opened(pytree.checkpoint, reading), pytree.settings


def _holds_keras_on_jax(model: Any) -> bool:
    if "keras" not in sys.modules or "jax" not in sys.modules:
        return False
    from bridge.jax._live_trees import holds_keras

    return holds_keras(model)
