"""The graph among a checkpoint's files, which `bridge.tf.trace` can take. Nothing here needs TF."""

from __future__ import annotations

from dataclasses import replace

from bridge.core.checkpoint import CheckpointRecord
from bridge.formats.tensorflow import tf_files
from bridge.formats.tensorflow.tf_formats import Bundle, FrozenGraph, SavedModel, V1Table
from bridge.rules.language import Rules
from bridge.storage.location import Location
from bridge.storage.paths import locate


def file_of(checkpoint: CheckpointRecord) -> Location | None:
    if checkpoint.format not in (Bundle.name, V1Table.name, SavedModel.name, FrozenGraph.name):
        return None
    at = locate(checkpoint.path)
    if checkpoint.format == SavedModel.name:
        files = [at / name for name in tf_files.GRAPHS]
    else:
        files = [at if checkpoint.format == FrozenGraph.name else at.suffixed(".meta")]
    return next((file for file in files if file.is_file()), None)


def advising_a_trace(rules: Rules, *files: CheckpointRecord) -> Rules:
    """Where a draft from these leaves questions that their graphs could answer, it says so."""
    if not rules.undecided:
        return rules
    advice = [
        f"{file.path} has a graph, which can answer the questions: draft from bridge.tf.trace({file.path!r}, x) and a "
        "trace of the other model"
        for file in files
        if file_of(file) is not None
    ]
    return replace(rules, notes=[*advice, *rules.notes])
