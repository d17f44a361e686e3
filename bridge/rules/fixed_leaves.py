"""A target's leaves that no write can change, such as a SavedModel's vocabulary. They must equal the source's."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from bridge.core import dtypes, static_state
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import RuleError
from bridge.core.lazy import np
from bridge.core.sources import Abstract
from bridge.core.static_state import BUCKETS, CONSTANT, CONTENT, DEFAULT, KEYS, ROWS, STRINGS, VALUES
from bridge.core.tensor import TensorRecord
from bridge.keras_model import model_numbers, static_digests, static_options
from bridge.keras_model.model_config import snake_case
from bridge.keras_model.model_numbers import SAMPLED, NumberUse, Standing
from bridge.keras_model.number_pools import NumberPool
from bridge.reads import views
from bridge.rules.known_weights import stem

_STATIC_DIFFERS = (
    "the target has another {what} than {theirs}, and keeps it outside its variables. Build or export the target "
    "with the checkpoint's {what}. If it is meant to keep its own, say so with exclude={pattern!r}"
)
_ONLY_A_PATH = (
    "the Keras file has only the path of this vocabulary, so nothing shows that the target's is the checkpoint's. "
    "If you know that it is, say so with exclude={pattern!r}"
)
_CONSTANT_DIFFERS = (
    "it is a constant of the target's graph, and cannot be given other values. Use a target with variables"
)
_KINDS = "|".join(map(snake_case, static_options.NUMBERS))
_NAMED_BY_KERAS = re.compile(rf"/(({_KINDS})(_[0-9]+)?|(_lookup_layer/)?lookup_table)$")
_KEYS_TEXT = "keys_text"  # what a graph computes a table's keys from
_IN_WORDS = {
    **dict.fromkeys((ROWS, KEYS, VALUES, _KEYS_TEXT, "values_text"), "vocabulary"),
    **dict.fromkeys((DEFAULT, BUCKETS), "id for unknown tokens"),
    STRINGS: "list of strings",
    CONTENT: "asset",
    "idf_weights": "set of IDF weights",
    "bin_boundaries": "set of boundaries",
}
Found = Mapping[TensorRecord, Sequence[TensorRecord]]  # the source's tensors for each of the target's leaves


@dataclass(eq=False)
class _LayerState:
    """One layer's static state."""

    owner: str
    parts: dict[str, TensorRecord]

    @property
    def kind(self) -> str:
        return KEYS if self.parts.keys() & {KEYS, VALUES, DEFAULT, ROWS} else min(self.parts)

    @cached_property
    def contents(self) -> dict[str, str]:
        return static_digests.of_layer({part: tensor.source for part, tensor in self.parts.items()})

    def differences(self, other: _LayerState) -> list[str]:
        shared = [part for part in self.contents if part in other.contents]
        if _KEYS_TEXT in self.parts.keys() ^ other.parts.keys():
            return [KEYS]  # nothing shows that they are the same
        if ROWS in shared:
            shared = [part for part in shared if part not in (KEYS, VALUES)]
        unequal = [part for part in shared if self.contents[part] != other.contents[part]]
        return [part for part in unequal if not _is_rounded(self.parts.get(part), other.parts.get(part))]


def _is_rounded(a: TensorRecord | None, b: TensorRecord | None) -> bool:
    """Under mixed precision, a graph has its constants in 16 bits. Against a digest, the model's numbers must tell."""
    if a is None or b is None:
        return False
    narrow, wide = (a, b) if a.source.dtype.endswith("float16") else (b, a)
    if not narrow.source.dtype.endswith("float16") or wide.source.dtype not in ("float32", "float64"):
        return False
    if isinstance(wide.source, Abstract):
        return prod(wide.shape) == prod(narrow.shape) <= SAMPLED
    return np.array_equal(wide.read().astype(narrow.dtype).reshape(-1), narrow.read().reshape(-1))


Layers = list[_LayerState]
Pairs = list[tuple[_LayerState, _LayerState]]  # the target's, and the source's


def problems(source: CheckpointRecord, found: Found, target_numbers: Sequence[str]) -> list[tuple[str, str]]:
    result = []
    for leaf, tensors in found.items():
        if leaf.is_fixed and not static_state.is_static(leaf) and tensors and not are_identical(tensors[0], leaf):
            result.append((leaf.name, _CONSTANT_DIFFERS))
    for ours, theirs in _counterparts(source, found):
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
            problem = _ONLY_A_PATH if has_a_path or static_options.PATH in ours.parts else _STATIC_DIFFERS
            result.append((ours.owner, problem.format(what=what, theirs=name, pattern=pattern)))
    return result


def require_as_drafted(source: CheckpointRecord, recorded: Sequence[str], is_carried: Callable[[str], bool]) -> None:
    """The other model has in its code the statistics that rules do not carry. Its ids may come from any vocabulary."""
    layers = [layer for layer in _by_layer(static_digests.as_tensors(recorded)) if layer.kind != KEYS]
    drafted = [tensor for layer in layers for tensor in layer.parts.values()]
    for ours, theirs in _counterparts(source, dict.fromkeys(drafted, ())):
        for part in ours.differences(theirs):
            if not is_carried(ours.parts[part].name):
                raise RuleError(
                    f"{theirs.parts[part].name} of {source.path} is not what it was when the rules were drafted, and "
                    "they do not carry it. Give the other model the new values and draft them again, or else say so "
                    f"with exclude={f'{theirs.owner}/{static_state.PREFIX}*'!r}"
                )


def are_identical(tensor: TensorRecord, leaf: TensorRecord) -> bool:
    if tensor.source.dtype in dtypes.OPAQUE or tensor.source.dtype != leaf.source.dtype:
        return tensor.dtype == leaf.dtype and np.array_equal(tensor.read(), leaf.read())
    return views.first_unlike([tensor.source, leaf.source]) is None


def _is_made_from(layer: _LayerState, numbers: Sequence[str]) -> bool:
    """Whether it is a constant that the other model's code may work out from its options, as the root of a variance."""
    tensor = layer.parts.get(CONSTANT)
    if tensor is None or isinstance(tensor.source, Abstract) or prod(tensor.shape) > SAMPLED:
        return False
    options = [number for number in model_numbers.parsed(numbers) if number.use is NumberUse.OPTION]
    if not options or "float" not in tensor.source.dtype:
        return False
    number = model_numbers.of_values("", Standing.INNER, NumberUse.UNKNOWN, tensor.read())
    return not NumberPool(options).lacks(number)


def _keeps_its_rows(table: _LayerState, found: Found) -> bool:
    """Whether the target keeps some weights, and none that is written could have a row for each of its tokens."""
    ids = table.parts.get(VALUES)
    if ids is None or not ids.nbytes or dtypes.integer_range(ids.source.dtype) is None:
        return False
    rows = int(ids.read().max()) + 1
    weights = [leaf for leaf in found if leaf.role is None and leaf.shape]
    written = [leaf for leaf in weights if found[leaf]]
    return len(written) < len(weights) and all(max(leaf.shape) < rows for leaf in written)


def _counterparts(source: CheckpointRecord, found: Found) -> Pairs:
    """Names come first, then order among the layers of a kind, and last the shapes of plain constants."""
    fixed = _by_layer(leaf for leaf in found if leaf.is_fixed)
    if not fixed:
        return []
    claimed = {tensor for tensors in found.values() for tensor in tensors}
    spare = _by_layer(tensor for tensor in (*source.tensors, *source.set_aside) if tensor not in claimed)
    pairs = []
    unnamed = []
    for ours in fixed:
        if named := {part: found[leaf][0] for part, leaf in ours.parts.items() if found[leaf]}:
            pairs.append((ours, _LayerState(_owner(next(iter(named.values()))), named)))
        else:
            unnamed.append(ours)
    for key in (_exact_name, _place, _own_name, _likely_name):
        for left, right in _alike(unnamed, spare, key):
            if len(left) == len(right) == 1:
                pairs.append((left[0], right[0]))
                unnamed.remove(left[0])
                spare.remove(right[0])
    for left, right in _alike(unnamed, spare, lambda layer: layer.kind):
        if left[0].kind not in (CONSTANT, STRINGS):
            pairs += zip(left, right, strict=True) if len(left) == len(right) else _without_equals(left, right)
    paired = {layer for pair in pairs for layer in pair}
    constants = [_as_constants(layer for layer in side if layer not in paired) for side in (unnamed, spare)]
    for left, right in _alike(constants[0], constants[1], _shape):
        pairs += _without_equals(left, right)
    return pairs


def _place(layer: _LayerState) -> Hashable:
    """A layer in a dict is under its key in a live model, whatever Keras called it, and in tf-keras's export."""
    return _NAMED_BY_KERAS.sub("", layer.owner), layer.kind


def _own_name(layer: _LayerState) -> Hashable:
    return layer.owner.rpartition("/")[2], layer.kind


def _exact_name(layer: _LayerState) -> Hashable:
    return layer.owner, layer.kind


def _likely_name(layer: _LayerState) -> Hashable:
    """A graph may number a layer's name, and rules may put it under another root."""
    return stem(layer.owner.rpartition("/")[2]), layer.kind


def _shape(layer: _LayerState) -> Hashable:
    source = layer.parts[CONSTANT].source
    if source.dtype == "string":
        return prod(source.shape)
    return dtypes.is_inexact(source.dtype), tuple(size for size in source.shape if size != 1)


def _alike(ours: Layers, theirs: Layers, key: Callable[[_LayerState], Hashable]) -> list[tuple[Layers, Layers]]:
    """Each side's layers that have one key, for every key that both sides have."""
    groups: dict[Hashable, tuple[Layers, Layers]] = defaultdict(lambda: ([], []))
    for side, layers in enumerate((ours, theirs)):
        for layer in layers:
            groups[key(layer)][side].append(layer)
    return [(left, right) for left, right in groups.values() if left and right]


def _without_equals(ours: Layers, theirs: Layers) -> Pairs:
    """Those that nothing on the other side equals, in order. A side that has more of them may have its own."""
    ours_alone = [layer for layer in ours if all(map(layer.differences, theirs))]
    theirs_alone = [layer for layer in theirs if all(map(layer.differences, ours))]
    return list(zip(ours_alone, theirs_alone, strict=False))


def _as_constants(layers: Iterable[_LayerState]) -> Layers:
    """What one model has as a layer's statistics, another may have as plain constants."""
    found = []
    for layer in layers:
        for part, tensor in layer.parts.items():
            if part not in (KEYS, VALUES, DEFAULT, BUCKETS, ROWS, CONTENT):
                found.append(_LayerState(layer.owner, {CONSTANT: tensor}))
    return found


def _by_layer(tensors: Iterable[TensorRecord]) -> Layers:
    layers = static_digests.by_layer(tensors)
    return [_LayerState(_owner(next(iter(parts.values()))), parts) for parts in layers.values()]


def _owner(tensor: TensorRecord) -> str:
    return tensor.name.rpartition("/")[0] or tensor.name
