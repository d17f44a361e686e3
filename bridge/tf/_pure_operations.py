"""The operations that a graph from a file may run: those that only compute."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from bridge.core.errors import BridgeError, some
from bridge.formats.tensorflow.flat_graph import VARIABLES
from bridge.tf import _cudnn, _graphs, _private, _tensor_arrays

# The tracer itself does what these mean, and never runs their kernels.
_INTERPRETED = {
    *_graphs.CALLS, *_graphs.UNCHANGED, *_tensor_arrays.LOWERINGS, *_cudnn.OPS, "While", "StatelessWhile", "If",
    "StatelessIf", "Case", "StatelessCase", "Switch", "Merge", "LoopCond", "NoOp", "ControlTrigger", "Assert",
    "ReadVariableOp", "ResourceGather", "VariableShape", "Assign", "AssignAdd", "AssignSub", "AssignVariableOp",
    "AssignAddVariableOp", "AssignSubVariableOp", "DisableCopyOnRead",
}  # fmt: skip
_ALSO_PURE = {
    "DynamicPartition", "DynamicStitch", "ParallelDynamicStitch", "ResourceGatherNd", "LookupTableFindV2",
    "LookupTableSizeV2",
}  # fmt: skip
# These are among TF's operations on arrays, but can map a file, or send a tensor to one or to a server.
_IMPURE = ("ImmutableConst", "Debug", "Copy")


def require_pure(nodes: Iterable[Any], functions: Mapping[str, Any], path: str) -> None:
    """Looks into every function that the nodes can call."""
    refused: dict[str, str] = {}
    pending = list(nodes)
    seen = set()
    while pending:
        node = pending.pop()
        called = [node.op] if node.op in functions else []
        if not called and not _is_pure(node):
            refused.setdefault(node.op, node.name)
        for attribute in node.attr.values():
            called += [function.name for function in (attribute.func, *attribute.list.func)]
        for name in called:
            if name in functions and name not in seen:
                seen.add(name)
                pending += functions[name].node_def
    if refused:
        listed = some([f"{op} (at {name})" for op, name in sorted(refused.items())])
        raise BridgeError(
            f"{path} was not run: its outputs need {listed}, and only operations that are known to do nothing but "
            "compute are run from a file. Name a tensor after that in feeds=, or one before it in fetches=. If you "
            "trust the model, load it with TF and trace that"
        )


def _is_pure(node: Any) -> bool:
    if _private.op_definition(node.op) is None or node.op in VARIABLES:
        return False
    if node.op.removeprefix("Ref") in _INTERPRETED or node.op in _ALSO_PURE:
        return True
    if node.op == "XlaCallModule":  # as JAX exports. It reaches the host only by calling back
        return not node.attr["function_list"].list.func and b"callback" not in node.attr["module"].s
    return _private.is_mathematical(node.op) and not node.op.startswith(_IMPURE)
