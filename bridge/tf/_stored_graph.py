"""The graph that lies with a checkpoint's files, with its signatures and the stored tensor of each variable."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from google.protobuf import message, text_format
from tensorflow.core.protobuf import saved_model_pb2

from bridge.core import limits
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, damaged, some
from bridge.core.regions import Region
from bridge.core.tensor import TensorRecord
from bridge.formats.tensorflow import graph_file
from bridge.formats.tensorflow.tf_formats import FrozenGraph, SavedModel
from bridge.formats.tensorflow.tf_keys import variable_under
from bridge.migration.trace import stored_graphs
from bridge.storage.location import Location
from bridge.tf import _saved_call
from bridge.tf._graphs import CALLS

_DEFAULT_SIGNATURES = ("serving_default", "default")
_MAIN_OPS, _INIT = ("saved_model_main_op", "legacy_init_op"), "__saved_model_init_op"
_PART = re.compile(r"(.+)/part_(\d+)")


class GraphSignature(NamedTuple):
    """The names of tensors in the graph, by what a SavedModel calls them."""

    inputs: dict[str, str]
    outputs: dict[str, str]


class StoredPart(NamedTuple):
    """What a variable holds."""

    tensor: TensorRecord
    region: Region | None = None  # None for all of it


class StoredGraph:
    """A SavedModel's graph, a checkpoint's `.meta`, or a frozen graph. It is only parsed."""

    def __init__(self, checkpoint: CheckpointRecord) -> None:
        self.checkpoint = checkpoint
        self.file = _graph_file(checkpoint)
        self.meta = _meta_graph(self.file, checkpoint.format)
        self.objects = _captured_objects(self.meta)  # the number of the SavedModel's object that a node stands for
        if not self._signature_names():
            self.objects |= _saved_call.add_as_signature(self.meta, checkpoint.path)
        self.graph_def = self.meta.graph_def
        self.nodes = {node.name: node for node in self.graph_def.node}
        for node in self.graph_def.node:
            if node.op in ("LookupTableFind", "LookupTableSize"):  # which took a reference, and not a handle
                node.op += "V2"
        self.functions = {function.signature.name: function for function in self.graph_def.library.function}
        self._by_key = {tensor.key: tensor for tensor in checkpoint.tensors}
        own_saver = _leading_to([self.meta.saver_def.restore_op_name], self.nodes)  # a graph may have others too
        self._restored = dict(_restores(self.nodes.values(), self.nodes)) | dict(_restores(own_saver, self.nodes))
        self._set_when_loaded = {node.input[0]: node.name for node in self._run_when_loaded() if _assigns(node)}
        for name, number in self.objects.items():
            if key := variable_under(checkpoint, number):
                self._restored[name] = (key, "")

    def _run_when_loaded(self) -> list[Any]:
        """What a SavedModel's loader runs once it has restored the variables."""
        names = [name for key in _MAIN_OPS for name in self.meta.collection_def[key].node_list.value]
        if _INIT in self.meta.signature_def:
            names += [output.name for output in self.meta.signature_def[_INIT].outputs.values()]
        return _leading_to(names, self.nodes) if self.checkpoint.format == SavedModel.name else []

    def _signature_names(self) -> list[str]:
        return sorted(key for key in self.meta.signature_def if not key.startswith("__saved_model"))

    def signature(self, name: str | None, is_needed: bool) -> GraphSignature | None:
        """By default the only one, or the one that TF would serve. None if there is no such one to go by."""
        names = self._signature_names()
        if name is None:
            name = next((key for key in names if key in _DEFAULT_SIGNATURES or len(names) == 1), None)
        if name is None and not (names and is_needed):
            return None
        if name not in names:
            listed = f"Give signature= as one of {some(names, 20)}" if names else "It has none, so leave signature= out"
            problem = "several signatures" if name is None else f"no signature {name!r}"
            raise BridgeError(f"{self.checkpoint.path} has {problem}. {listed}")
        found = self.meta.signature_def[name]
        inputs, outputs = (
            {key: info.name for key, info in sorted(side.items())} for side in (found.inputs, found.outputs)
        )
        return GraphSignature(inputs, outputs)

    def held_by(self, variable: Any) -> StoredPart:
        """As the graph's own saver would restore it. With no saver, as in a TF-Hub module, by its name."""
        if assignment := self._set_when_loaded.get(variable.name):
            raise BridgeError(
                f"{self.checkpoint.path} does not serve the stored value of {variable.name!r}: it runs {assignment!r} "
                "when it is loaded. Load it with TF, save a checkpoint of that session, and trace that"
            )
        key, spec = self._restored.get(variable.name, (variable.name, ""))
        if key not in self._by_key and variable.name in self._by_key:
            key, spec = variable.name, ""
        if key in self._by_key:
            return StoredPart(self._by_key[key], _region(spec, self._by_key[key]))
        if (part := _PART.fullmatch(key)) and part[1] in self._by_key:
            whole = self._by_key[part[1]]
            start = sum(self._rows(f"{part[1]}/part_{number}") for number in range(int(part[2])))
            return StoredPart(whole, ((start, start + self._rows(key)), *((0, size) for size in whole.shape[1:])))
        raise BridgeError(
            f"the outputs need the variable {variable.name!r}, and {self.checkpoint.path} has no value for it. "
            "Give it one with fixed=, or trace the checkpoint that was saved with this graph"
        )

    def _rows(self, variable: str) -> int:
        return (
            sum(dim.size for dim in self.nodes[variable].attr["shape"].shape.dim[:1]) if variable in self.nodes else 0
        )


def _leading_to(names: Iterable[str], nodes: Mapping[str, Any]) -> list[Any]:
    found = {}
    pending = list(names)
    while pending:
        name = pending.pop().removeprefix("^").partition(":")[0]
        if name in nodes and name not in found:
            found[name] = nodes[name]
            pending += nodes[name].input
    return list(found.values())


def _assigns(node: Any) -> bool:
    return bool(node.op.startswith("Assign") and len(node.input) > 1)


def _restores(among: Iterable[Any], nodes: Mapping[str, Any]) -> Iterator[tuple[str, tuple[str, str]]]:
    """Each variable that TF1's saver restores, with its key and its slice."""
    for node in filter(_assigns, among):
        if read := _read_by(node.input[1], nodes):
            yield node.input[0], read


def _read_by(tensor: str, nodes: Mapping[str, Any]) -> tuple[str, str] | None:
    """The key and the slice that a tensor is read from, if it comes from a checkpoint."""
    node = None
    for _ in range(limits.NESTING):
        node = nodes.get(tensor.partition(":")[0])
        if node is None or node.op != "Identity" or not node.input:
            break
        tensor = node.input[0]
    if node is None or node.op not in ("RestoreV2", "RestoreSlice", "Restore"):
        return None
    position = int(tensor.rpartition(":")[2]) if ":" in tensor else 0
    keys, slices = (_strings(nodes, node.input[at : at + 1]) for at in (1, 2))
    if position >= len(keys):
        return None
    return keys[position], slices[position] if position < len(slices) else ""


def _strings(nodes: Mapping[str, Any], tensors: Sequence[str]) -> list[str]:
    node = nodes.get(tensors[0].partition(":")[0]) if tensors else None
    if node is None or node.op != "Const":
        return []
    return [text.decode("utf-8", "replace") for text in node.attr["value"].tensor.string_val]


def _region(spec: str, tensor: TensorRecord) -> Region | None:
    """From the whole shape and then a start and a length for each axis, as in `10 4 0,5:-`."""
    if not spec:
        return None
    region = []
    for span, size in zip(spec.split()[-1].split(":"), tensor.shape, strict=True):
        start, length = (0, size) if span == "-" else map(int, span.split(","))
        region.append((start, start + length))
    return tuple(region)


def _captured_objects(meta: Any) -> dict[str, int]:
    """What a function captures comes last among its arguments."""
    functions = meta.object_graph_def.concrete_functions
    objects: dict[str, int] = {}
    for node in meta.graph_def.node:
        if node.op in CALLS and node.attr["f"].func.name in functions:
            bound = functions[node.attr["f"].func.name].bound_inputs
            arguments = [name for name in node.input if not name.startswith("^")]
            objects.update(zip(reversed(arguments), reversed(bound), strict=False))
    return objects


def _graph_file(checkpoint: CheckpointRecord) -> Location:
    if (file := stored_graphs.file_of(checkpoint)) is None:
        raise BridgeError(
            f"{checkpoint.path} has no graph to trace: it is no SavedModel, frozen graph or TF1 checkpoint with a "
            ".meta file. Trace the model's own code, or give the path itself to bridge.suggest"
        )
    return file


def _meta_graph(file: Location, format: str) -> Any:
    if format == FrozenGraph.name:
        return tf.compat.v1.MetaGraphDef(graph_def=_parsed(file, tf.compat.v1.GraphDef()))
    if format != SavedModel.name:
        return _parsed(file, tf.compat.v1.MetaGraphDef())
    graphs = _parsed(file, saved_model_pb2.SavedModel()).meta_graphs
    if not graphs:
        raise damaged(file, "it holds no graph")
    # The one for inference on any device.
    return min(graphs, key=lambda graph: len(set(graph.meta_info_def.tags) - {"serve"}))


def _parsed(file: Location, empty: Any) -> Any:
    content = file.read()
    file.refuse_pointer(content[:512])
    try:
        if graph_file.is_text(content[:512]):
            return text_format.Parse(content, empty)
        empty.ParseFromString(content)
    except (message.DecodeError, text_format.ParseError, UnicodeDecodeError) as error:
        raise damaged(file, f"it does not parse as a graph ({error})") from error
    return empty
