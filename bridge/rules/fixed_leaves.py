"""A target's leaves that no write can change, such as a SavedModel's vocabulary. They must equal the source's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from math import prod

from bridge.core import dtypes, static_state
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import RuleError
from bridge.core.lazy import np
from bridge.core.sources import Abstract
from bridge.core.static_state import BUCKETS, CONSTANT, CONTENT, DEFAULT, KEYS, ROWS, STRINGS, VALUES
from bridge.core.tensor import TensorRecord
from bridge.keras_model import model_numbers, static_digests, static_options
from bridge.keras_model.model_numbers import SAMPLED, NumberUse, Standing
from bridge.keras_model.number_pools import NumberPool
from bridge.reads import views
from bridge.rules import called_layers
from bridge.rules.model_homes import Found
from bridge.rules.number_differences import doubt_between
from bridge.rules.static_pairs import KEYS_TEXT, Counterparts, LayerState

_STATIC_DIFFERS = (
    "the target has another {what} than {theirs}, and keeps it outside its variables. Build or export the target "
    "with the checkpoint's {what}. If it is meant to keep its own, say so with exclude={pattern!r}"
)
_ONLY_A_PATH = (
    "the Keras file has only the path of this vocabulary, so nothing shows that the target's is the checkpoint's. "
    "If you know that it is, say so with exclude={pattern!r}"
)
_NOT_IN_THE_FILE = (
    "the checkpoint has no tokens for this layer, as Keras 3's .h5 has none that were adapted, and the target has some "
    "outside its variables. If you know that they are those of the checkpoint's model, say so with exclude={pattern!r}"
)
_CONSTANT_DIFFERS = (
    "it is a constant of the target's graph, and cannot be given other values. Use a target with variables"
)
_IN_WORDS = {
    **dict.fromkeys((ROWS, KEYS, VALUES, KEYS_TEXT, "values_text"), "vocabulary"),
    **dict.fromkeys((DEFAULT, BUCKETS), "id for unknown tokens"),
    STRINGS: "list of strings",
    CONTENT: "asset",
    "idf_weights": "set of IDF weights",
    "bin_boundaries": "set of boundaries",
}


def problems(source: CheckpointRecord, found: Found, target_numbers: Sequence[str]) -> list[tuple[str, str]]:
    result = []
    for leaf, tensors in found.items():
        if leaf.is_fixed and not static_state.is_static(leaf) and tensors and not are_identical(tensors[0], leaf):
            result.append((leaf.name, _CONSTANT_DIFFERS))
    if any(isinstance(tensor.source, static_digests.Digested) for tensor in source.set_aside):
        unfilled = static_digests.of_adapted([leaf for leaf, tensors in found.items() if not tensors])
        found = {**found, **dict.fromkeys(unfilled.values(), ())}
    counterparts = Counterparts(source, found)
    for ours, theirs in counterparts.pairs:
        parts = ours.differences(theirs)
        if not parts or _is_made_from(ours, source.numbers) or _is_made_from(theirs, target_numbers):
            continue
        if not (theirs.parts.get(KEYS) in source.set_aside and _keeps_its_rows(ours, found)):
            what = " and ".join(dict.fromkeys(_IN_WORDS.get(part, part) for part in parts))
            name = theirs.parts.get(parts[0], next(iter(theirs.parts.values()))).name
            pattern = f"{theirs.owner}/{static_state.PREFIX}*" if static_state.PREFIX in name else name
            if any(isinstance(tensor.source, static_digests.Digested) for tensor in theirs.parts.values()):
                name = "the one that these weights go by"
            has_a_path = f"{theirs.owner}/{static_state.PREFIX}{static_options.PATH}" in source.by_name
            problem = _NOT_IN_THE_FILE if KEYS in theirs.parts and 0 in theirs.parts[KEYS].shape else _STATIC_DIFFERS
            problem = _ONLY_A_PATH if has_a_path or static_options.PATH in ours.parts else problem
            result.append((ours.owner, problem.format(what=what, theirs=name, pattern=pattern)))
    result = result or [(ours.owner, doubt_between(rival.owner)) for ours, rival in counterparts.rivals()]
    return result or called_layers.problems(source, found, target_numbers)


def require_as_drafted(source: CheckpointRecord, recorded: Sequence[str], is_carried: Callable[[str], bool]) -> None:
    """The other model has in its code the statistics that rules do not carry, and its ids go by their vocabularies."""
    drafted = static_digests.as_tensors(recorded)
    adapted = [copy for t, copy in static_digests.of_adapted(source.tensors).items() if not is_carried(t.name)]
    source = replace(source, set_aside=(*source.set_aside, *adapted))
    for ours, theirs in Counterparts(source, dict.fromkeys(drafted, ())).pairs:
        for part in ours.differences(theirs):
            if not is_carried(ours.parts[part].name):
                name = (
                    theirs.parts[part].name if part in theirs.parts else f"{theirs.owner}/{static_state.PREFIX}{KEYS}"
                )
                raise RuleError(
                    f"{name} of {source.path} is not what it was when the rules were drafted, and "
                    "they do not carry it. Give the other model the new values and draft them again, or else say so "
                    f"with exclude={f'{theirs.owner}/{static_state.PREFIX}*'!r}"
                )


def held_as_constants(tensors: Iterable[TensorRecord], target: CheckpointRecord) -> Iterator[TensorRecord]:
    """A frozen graph lists its statistics among its weights. The target needs no place for one that its graph has."""
    constants = [leaf for leaf in target.tensors if leaf.name.endswith(static_state.PREFIX + static_state.CONSTANT)]
    readable = [leaf for leaf in constants if not isinstance(leaf.source, Abstract)]
    for tensor in tensors:
        if tensor.is_fixed and any(leaf.shape == tensor.shape and are_identical(tensor, leaf) for leaf in readable):
            yield tensor


def are_identical(tensor: TensorRecord, leaf: TensorRecord) -> bool:
    if tensor.source.dtype in dtypes.OPAQUE or tensor.source.dtype != leaf.source.dtype:
        return tensor.dtype == leaf.dtype and np.array_equal(tensor.read(), leaf.read())
    return views.first_unlike([tensor.source, leaf.source]) is None


def _is_made_from(layer: LayerState, numbers: Sequence[str]) -> bool:
    """Whether it is a constant that the other model's code may work out from its options, as the root of a variance."""
    tensor = layer.parts.get(CONSTANT)
    if tensor is None or isinstance(tensor.source, Abstract) or prod(tensor.shape) > SAMPLED:
        return False
    options = [number for number in model_numbers.parsed(numbers) if number.use is NumberUse.OPTION]
    if not options or "float" not in tensor.source.dtype:
        return False
    number = model_numbers.of_values("", Standing.INNER, NumberUse.UNKNOWN, tensor.read())
    return not NumberPool(options).lacks(number)


def _keeps_its_rows(table: LayerState, found: Found) -> bool:
    """Whether the target keeps some weights, and none that is written could have a row for each of its tokens."""
    ids = table.parts.get(VALUES)
    if ids is None or not ids.nbytes or dtypes.integer_range(ids.source.dtype) is None:
        return False
    rows = int(ids.read().max()) + 1
    weights = [leaf for leaf in found if leaf.role is None and leaf.shape]
    written = [leaf for leaf in weights if found[leaf]]
    return len(written) < len(weights) and all(max(leaf.shape) < rows for leaf in written)
