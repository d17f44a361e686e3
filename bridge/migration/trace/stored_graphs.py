"""Whether a checkpoint's files hold a graph that `bridge.tf.trace` can take. Nothing here needs TF."""

from __future__ import annotations

from dataclasses import replace

from bridge.core.checkpoint import CheckpointRecord
from bridge.formats.tensorflow.tf_formats import Bundle, FrozenGraph, SavedModel, V1Table
from bridge.rules.language import Rules
from bridge.storage.paths import locate


def has_graph(checkpoint: CheckpointRecord) -> bool:
    if checkpoint.format in (Bundle.name, V1Table.name):
        return locate(checkpoint.path).suffixed(".meta").is_file()
    return checkpoint.format in (SavedModel.name, FrozenGraph.name)


def advising_a_trace(rules: Rules, *files: CheckpointRecord) -> Rules:
    """Where a draft from these leaves questions that their graphs could answer, it says so."""
    if not rules.undecided:
        return rules
    advice = [
        f"{file.path} has a graph, which can answer the questions: draft from bridge.tf.trace({file.path!r}, x) and a "
        "trace of the other model"
        for file in files
        if has_graph(file)
    ]
    return replace(rules, notes=[*advice, *rules.notes])
