"""What a SavedModel's graph holds beside its variables: tables, statistics, constants, assets and LoRA's scales."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from math import prod
from typing import Any

from bridge.core import dtypes, static_state, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.composites import Lora
from bridge.core.errors import FormatError
from bridge.core.sources import Source
from bridge.core.static_state import Group
from bridge.core.tensor import TensorRecord
from bridge.formats.tensorflow import (
    baked_constants,
    baked_values,
    compiled_layers,
    flat_graph,
    frozen_weights,
    graph_constants,
    graph_file,
    graph_numbers,
    keras_operations,
    object_graph,
    stablehlo,
    static_tables,
    suspect_constants,
)
from bridge.formats.tensorflow.flat_graph import FlatGraph, GraphOp, Reach
from bridge.formats.tensorflow.graph_file import GraphFile
from bridge.formats.tensorflow.graph_needs import FunctionNeeds
from bridge.formats.tensorflow.keras_operations import Statistics
from bridge.formats.tensorflow.tf_keys import objects_of, tf_keys_of, variable_under
from bridge.keras_model import model_numbers
from bridge.keras_model.model_numbers import Number, NumberUse
from bridge.reads import views

# A graph with none of these in it, and no arrays or assets, has only numbers.
_SIGNS = (b"HashTable", b"Sqrt", b"Bucketize", b"lora_")
_PARTITION = re.compile(r"/part_[0-9]+$")  # of a TF1 variable, which is stored whole
_KERAS_EDGES = ("_misc_assets", "layer_with_weights-", "layer-")


class ServedGraph:
    """One of a SavedModel's graphs, beside the checkpoint of its variables."""

    def __init__(self, stored: GraphFile, meta: Any, checkpoint: CheckpointRecord, reach: Reach = Reach.ALL) -> None:
        self.file = stored.file
        self.checkpoint = checkpoint
        self.graph = FlatGraph.of_meta_graph(stored.file, meta, reach)
        self.saved_objects = meta.object_graph_def.nodes
        self.by_key = {tensor.key: tensor for tensor in checkpoint.tensors}

    def variable(self, op: GraphOp | None) -> TensorRecord | None:
        if op is None or op.kind not in flat_graph.VARIABLES:
            return None
        key = op.name if op.object_id is None else variable_under(self.checkpoint, op.object_id)
        return self.by_key.get(key or "") or self.by_key.get(_PARTITION.sub("", key or ""))

    @cached_property
    def used(self) -> list[GraphOp]:
        """The variables and constants that the model's outputs can depend on, in the graph's order."""
        found: dict[GraphOp, None] = {}
        for op in self.graph.served:
            for candidate in (op, *op.inputs):
                if candidate is not None and (candidate.kind == "Const" or candidate.kind in flat_graph.VARIABLES):
                    found[candidate] = None
        return list(found)

    def read(self) -> set[TensorRecord]:
        """A compiled call is given every variable, whether or not it needs them."""
        used = self.used
        if self.compiled_calls():
            used = [op for entry in self.graph.entries for op in FunctionNeeds(entry).variables] or used
        return set(filter(None, map(self.variable, used)))

    def set_when_loaded(self) -> Iterator[Group]:
        """TF1's local variables, which are not saved, and get a constant instead."""
        local = {op for op in self.used if op.kind in flat_graph.VARIABLES and op.object_id is None}
        for op in self.graph.top.values():
            if op.kind in ("Assign", "AssignVariableOp") and len(op.inputs) > 1 and (variable := op.inputs[0]) in local:
                value = op.origin(1)
                if variable and value and value.kind == "Const" and not self.variable(variable):
                    yield variable.name, {static_state.CONSTANT: self.source(value)}

    def trainable(self) -> set[TensorRecord]:
        """TF1's graphs do not say."""
        found = set()
        for number, saved in enumerate(self.saved_objects):
            if saved.variable.trainable and (tensor := self.variable(GraphOp("VarHandleOp", "", object_id=number))):
                found.add(tensor)
        return found

    def compiled_calls(self) -> list[bytes]:
        calls = [op for op in self.graph.served if op.kind == flat_graph.COMPILED_CALL]
        return [graph_file.attribute(op.node, "module").s for op in calls]

    def copied_by_keras(self) -> set[TensorRecord]:
        """A Normalization layer computes with copies, though a compiled call takes its variables too."""
        copied = ["mean", "variance"] if self.checkpoint.convention == "keras" and self.compiled_calls() else []
        if any(op.kind == "Bucketize" for op in self.graph.served):
            copied.append("summary")  # Keras 2's Discretization works its boundaries out from it
        return {t for t in self.checkpoint.tensors if self._name_in_tf(t).rpartition("/")[2] in copied}

    def source(self, constant: GraphOp) -> Source:
        return graph_constants.source_of(constant.node, self.file)

    @cached_property
    def tables(self) -> dict[GraphOp, Group]:
        found = {}
        contents = static_tables.contents(self.graph, self.file)
        layers = static_tables.users(self.graph)
        objects = objects_of(self.checkpoint) if contents else []
        trails = object_graph.trails(objects, self.file)[0] if objects else []
        for table in sorted(contents, key=lambda table: table.object_id or 0):
            owner = table.name
            if table.object_id is not None and table.object_id < len(trails) and trails[table.object_id]:
                owner = "/".join(trails[table.object_id][0])
            if any(edge in owner for edge in _KERAS_EDGES):
                owner = layers.get(table, owner)
            idf_weights = self.idf_weights.get(table)
            found[table] = owner, contents[table] | ({"idf_weights": idf_weights} if idf_weights else {})
        return found

    def numbers(self, statistics: Sequence[Group]) -> list[Number]:
        uses = graph_numbers.uses(self.graph, self.file, statistics, self.checkpoint.convention == "keras")
        copies = list(chain.from_iterable(self.compiled_copies.values()))
        users = static_tables.users(self.graph)
        tables = {users.get(table): owner for table, (owner, _) in self.tables.items()}  # some go by their paths
        found = [
            number._replace(owner=tables.get(number.owner, number.owner))
            if number.use in (NumberUse.LOOKED_UP, NumberUse.CALLED)
            else number
            for number in graph_numbers.without_copies(copies, graph_numbers.flattened(uses))
        ]
        for name, parts in self.set_when_loaded():
            found += suspect_constants.by_form(name, parts[static_state.CONSTANT])
        return [*found, *self._called_means(), *self._unserved(statistics)]

    def _unserved(self, given: Sequence[Group]) -> Iterator[Number]:
        """Keras makes a layer's copies of its variables when it adapts or loads, and not when they are assigned."""
        if self.checkpoint.convention != "keras":
            return
        held = [t for t in self.checkpoint.tensors if self._name_in_tf(t).rpartition("/")[2] in ("mean", "variance")]
        if not held:
            return
        for layer, *copies, _ in self.statistics:
            is_served = all(any(baked_values.is_a_copy(self.source(copy), t.source) for t in held) for copy in copies)
            if not is_served and layer not in dict(given):
                yield model_numbers.mark(layer, NumberUse.UNSERVED)
        if lacking := {variable for variable, compiled in self.compiled_copies.items() if not compiled}:
            for name in sorted(variable.name for variable in lacking - self.read()):
                yield model_numbers.mark(name, NumberUse.UNSERVED)

    @cached_property
    def compiled_copies(self) -> dict[TensorRecord, list[Source]]:
        """Of each statistic of an adapted layer, in whatever precision the call has it."""
        variables = self.copied_by_keras() if self.compiled_calls() else ()
        constants = [constant for call in self.compiled_calls() if variables for constant in stablehlo.arrays(call)]
        return {t: [c for c in constants if baked_values.is_a_copy(c, t.source)] for t in variables}

    def _called_means(self) -> Iterator[Number]:
        """Those of Keras 2's adapted layers, by their own names."""
        copies = {self.source(found.mean).read().tobytes() for found in self.statistics}
        if not copies:
            return
        for tensor in self.checkpoint.tensors:
            if self._name_in_tf(tensor) == "mean" and tensor.source.read().tobytes() in copies:
                yield model_numbers.mark(tensor.name, NumberUse.CALLED)

    @cached_property
    def statistics(self) -> list[Statistics]:
        return keras_operations.statistics(self.graph.served)

    def of_statistics(self) -> set[GraphOp]:
        return {constant for found in self.statistics for constant in (found.mean, found.variance)}

    def fixed_statistics(self) -> Iterator[Group]:
        """Those that were given to a layer, which then has no variables for them."""
        used = set(map(self.variable, self.used))
        spare = Counter(prod(t.shape) for t in self.checkpoint.tensors if t not in used and self._is_variance(t))
        for layer, mean, variance, _ in sorted(self.statistics, key=lambda found: not self._has_variables(found.layer)):
            size = prod(self.source(variance).shape)
            if spare[size]:
                spare[size] -= 1
            else:
                yield layer, {"mean": _squeezed(self.source(mean)), "variance": _squeezed(self.source(variance))}

    def _is_variance(self, tensor: TensorRecord) -> bool:
        return any(name.rpartition("/")[2] == "variance" for name in (tensor.name, self._name_in_tf(tensor)))

    def _name_in_tf(self, variable: TensorRecord) -> str:
        keys = tf_keys_of(self.checkpoint)
        return keys.variable_names.get(variable.key, "") if keys else ""

    def _has_variables(self, layer: str) -> bool:
        return any(tensor.name.endswith(f"{layer}/variance") for tensor in self.checkpoint.tensors)

    @cached_property
    def idf_weights(self) -> dict[GraphOp, Source]:
        return keras_operations.idf_weights(self.graph, self.file) if self.checkpoint.convention == "keras" else {}

    def mark_lora(self) -> None:
        """Keras computes with `base + scale * (a @ b)`. Its names cannot always tell whose the factors are."""
        if not any("lora_" in self._name_in_tf(tensor) for tensor in self.checkpoint.tensors):
            return
        for weights, scale in self._scaled_products():
            base, a, b = map(self.variable, weights)
            if base and a and b and "lora_" in self._name_in_tf(a) and "float" in scale.dtype and not scale.shape:
                value = float(scale.read().view(dtypes.to_numpy(scale.dtype)))
                base.lora = Lora(base.source, (a.source, b.source), value)

    def _scaled_products(self) -> Iterator[tuple[Sequence[GraphOp | None], Source]]:
        for op in self.graph.served:
            total = _operands(op, ("Add", "AddV2"))
            scaled = _operands(total[1], ("Mul",)) if total else []
            factors = _operands(scaled[1], ("MatMul", "BatchMatMulV2")) if scaled else []
            if factors and scaled[0].kind == "Const":
                yield (total[0], *factors), self.source(scaled[0])
            if op.kind == flat_graph.COMPILED_CALL:
                yield from compiled_layers.scaled_products(op)


def _operands(op: GraphOp, kinds: Sequence[str]) -> list[GraphOp]:
    """Both of them, if it is a binary operation of one of these kinds."""
    found = op.origins() if op.kind in kinds else []
    return found if len(found) == 2 else []


def _squeezed(source: Source) -> Source:
    return views.reshaped(source, tuple(size for size in source.shape if size != 1))


def completed(checkpoint: CheckpointRecord, stored: GraphFile) -> CheckpointRecord:
    """The checkpoint of a SavedModel's variables, with what its graphs hold."""
    is_frozen = not any(map(_is_weight, checkpoint.tensors))
    has_signs = is_frozen or any(sign in stored.outline for sign in _SIGNS)
    recorded: tuple[str, ...] = ()
    for meta in stored.message.meta_graphs:
        assets = dict.fromkeys(name for _, name in graph_file.assets(meta))
        has_state = has_signs or assets or baked_constants.may_have_any(meta.graph_def)
        served = ServedGraph(stored, meta, checkpoint, Reach.ALL if has_state else Reach.ENTRIES)
        served.mark_lora()
        statistics = list(served.fixed_statistics())
        groups = [*served.tables.values(), *statistics, *keras_operations.boundaries(served.graph.served)]
        groups += static_tables.other_assets(served.graph, assets, stored.file)
        if is_frozen:
            checkpoint = _with_frozen_weights(checkpoint, served)
        else:
            known = [*map(served.source, served.of_statistics()), *served.idf_weights.values()]
            known += [variable.source for variable in served.copied_by_keras()]
            known += chain.from_iterable(served.compiled_copies.values())
            groups += baked_constants.groups(served.graph.served, known, stored.file, served.graph.entries)
            groups += served.set_when_loaded()
        if served.graph.entries and not recorded:  # any later graph is for training or a TPU
            if is_frozen:
                recorded = frozen_weights.numbers(served.graph, stored.file)
            else:
                numbers = served.numbers(statistics)
                recorded = model_numbers.lines(numbers, graph_numbers.marks_of(numbers))
        checkpoint = static_state.added(checkpoint, groups)
    checkpoint.numbers = recorded
    return checkpoint


def _with_frozen_weights(checkpoint: CheckpointRecord, served: ServedGraph) -> CheckpointRecord:
    if served.compiled_calls() and not any(map(served.variable, served.used)):
        raise FormatError(
            f"{checkpoint.path} has no variables: any weights are constants in a call that JAX compiled, which "
            "cannot be read. Open the checkpoint that it was exported from"
        )
    statistics = served.of_statistics()
    constants = [op for op in served.used if op.kind == "Const" and op not in statistics]
    weights = frozen_weights.records(constants, served.graph.served, served.file)
    tensors = [*checkpoint.tensors, *(tensor for tensor in weights if tensor.name not in checkpoint.by_name)]
    containers = tree.arrange(tensors, checkpoint.path, checkpoint.containers)
    return replace(checkpoint, tensors=tensors, containers=containers)


def _is_weight(tensor: TensorRecord) -> bool:
    return tensor.role is None and dtypes.is_inexact(tensor.source.dtype)
