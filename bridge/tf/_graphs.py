"""Flattens a TF graph into a program: calls are inlined, loops unrolled, and no variable is ever written."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from bridge.core.errors import BridgeError
from bridge.migration.trace.operations import Value
from bridge.migration.trace.program import BranchChangedError, Instruction
from bridge.tf import _cudnn, _operations, _tensor_arrays
from bridge.tf._executed_op import ExecutedOp
from bridge.tf._graph_nodes import CONTROL, GraphNode, GraphParser, TensorName, WhileFrame
from bridge.tf._graph_values import GraphValues, Operand, Scope, Variable, value_of

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# A program runs on one device.
UNCHANGED = (
    "Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot", "EnsureShape", "PlaceholderWithDefault",
    "CheckNumerics", "DTensorLayout", "Relayout", "RelayoutLike", "CopyToMesh", "XlaSharding", "Enter", "Exit",
    "NextIteration",
)  # fmt: skip
_OF_SHAPE_ALONE = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
_MOST_ITERATIONS = 100_000
_ITERATIONS_TO_SEE_A_LOOP = 2  # the second shows what each step takes from the one before
_HAS_RUN = -1  # what a scope holds for a node's control output

Step = GraphNode | WhileFrame
# An output that is None is not computed, as on the side of a TF1 conditional that is not taken.
Lowering = Callable[[GraphNode, list[Operand]], Sequence[Operand | None]]


class GraphLowering:
    """A builder that adds the nodes of one graph to a program, and runs them as far as their inputs are known."""

    def __init__(self, values: GraphValues, parser: GraphParser) -> None:
        self.values = values
        self.program = values.program
        self._parser = parser
        self._special: dict[str, Lowering] = {
            "Const": self._constant,
            **dict.fromkeys(UNCHANGED, lambda node, inputs: inputs[: len(node.shapes)]),
            **dict.fromkeys((*CALLS, *self._parser.functions), self._called),
            **dict.fromkeys(("While", "StatelessWhile"), self._while),
            **dict.fromkeys(("If", "StatelessIf"), self._if),
            **dict.fromkeys(("Case", "StatelessCase"), self._case),
            "Switch": self._switch,
            "Merge": lambda node, inputs: inputs[:1],
            **dict.fromkeys(("Variable", "VariableV2"), _refuse_reference_variable),
            **dict.fromkeys(("Assign", "AssignVariableOp"), _assign),
            **dict.fromkeys(("AssignAdd", "AssignSub"), lambda node, inputs: inputs[:1]),
            **dict.fromkeys(_cudnn.OPS, self._cudnn),
            **{op: partial(lower, values, self.inline) for op, lower in _tensor_arrays.LOWERINGS.items()},
        }

    def run(
        self, nodes: Iterable[Any], feeds: Mapping[TensorName, Operand], fetches: Sequence[TensorName]
    ) -> list[Operand]:
        """Of these NodeDefs, any whose first output is fed is left out."""
        steps = self._parser.steps(node for node in nodes if TensorName(node.name) not in feeds)
        results = self.evaluate(steps, dict(feeds), fetches)
        self.program.rounding = max(self.program.rounding, self._parser.rounding)
        return results

    def inline(
        self, function: Callable[..., Sequence[Any]], inputs: Sequence[Value], dtypes: Sequence[Any]
    ) -> list[Value]:
        """Adds a Python function of tensors, which stands for an operation that hides what it does."""
        specs = [tf.TensorSpec(self.program.shapes[value], dtype) for value, dtype in zip(inputs, dtypes, strict=True)]
        concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
        graph_def = concrete.graph.as_graph_def(add_shapes=True)
        feeds = {TensorName.parse(tensor.name): value for tensor, value in zip(concrete.inputs, inputs, strict=True)}
        fetches = [TensorName.parse(tensor.name) for tensor in concrete.outputs]
        lowering = GraphLowering(self.values, GraphParser(graph_def))
        return list(map(value_of, lowering.run(graph_def.node, feeds, fetches)))

    def _call(self, name: str, arguments: Sequence[Operand]) -> list[Operand]:
        function = self._parser.functions[name]
        steps, results = self._parser.body_of(name)
        names = [TensorName(argument.name) for argument in function.signature.input_arg]
        return self.evaluate(steps, dict(zip(names, arguments, strict=True)), results)

    def evaluate(self, steps: Sequence[Step], scope: Scope, results: Sequence[TensorName]) -> list[Operand]:
        kept = {*scope, *results}
        last_reader = {tensor: step for step in steps for tensor in step.inputs if tensor not in kept}
        with self.values.holding(scope):
            for step in steps:
                self._step(step, scope)
                for tensor in step.inputs:
                    if last_reader.get(tensor) is step:
                        scope.pop(tensor, None)
                self.values.release_unheld()
        if missing := [tensor for tensor in results if tensor not in scope]:
            raise BridgeError(f"{missing[0]} is not computed on these inputs: it is in a branch that is not taken")
        return [scope[tensor] for tensor in results]

    def _step(self, step: Step, scope: Scope) -> None:
        if isinstance(step, WhileFrame):
            self._while_frame(step, scope)
            return
        inputs = [scope[tensor] for tensor in step.inputs if tensor in scope]
        has_all = len(inputs) == len(step.inputs) and all(tensor in scope for tensor in step.after)
        if step.op != "Placeholder" and (inputs if step.op == "Merge" else has_all):
            _record(step, self._special.get(step.op, self._plain)(step, inputs), scope)

    def _plain(self, node: GraphNode, inputs: list[Operand]) -> Sequence[Operand]:
        if not node.shapes:
            return []  # it is there for its effect alone
        operands = list(map(value_of, inputs))
        if not (inputs and isinstance(inputs[0], Variable)) or inputs[0].is_reference:
            return self._compute(node, operands)
        if node.op == "ReadVariableOp":
            return operands
        if node.op == "ResourceGather":
            axis = node.attributes["batch_dims"]
            gather = node._replace(op="GatherV2", run=partial(_gather, axis))
            return self._compute(gather, [*operands, self.values.constant(tf.constant(axis))])
        op = "Shape" if node.op == "VariableShape" else node.op
        return self._compute(node._replace(op=op, run=partial(_on_a_copy, node.run)), operands)

    def _compute(self, node: GraphNode, inputs: Sequence[Value]) -> list[Value]:
        program = self.program
        arrays = self.values.arrays
        if node.op == "GatherV2":
            node = node._replace(run=partial(_gather_in_range, node.run))
        if all(value in arrays for value in inputs):
            outputs = [self.values.known(result) for result in node.run(*[arrays[value] for value in inputs])]
            if not _operations.is_random(node.op) and all(value in program.constants for value in inputs):
                for value in outputs:
                    self.values.fix(value)
                program.pass_on_rounding(inputs, outputs)
                return outputs
        elif node.op == "Shape" and program.shapes[inputs[0]] is not None:
            return [self.values.constant(tf.constant(program.shapes[inputs[0]], node.attributes["out_type"]))]
        else:
            outputs = [program.value(shape) for shape in node.shapes]
        program.instructions.append(Instruction(node.run, inputs, outputs))
        if node.op not in _OF_SHAPE_ALONE:
            _operations.READERS.describe(ExecutedOp(program, node.op, node.attributes, inputs, outputs, arrays))
        return outputs

    def _constant(self, node: GraphNode, inputs: list[Operand]) -> list[Operand]:
        array = tf.make_ndarray(node.attributes["value"])
        weight = self.values.frozen_weight(node.name, array)
        return [
            self.values.constant(tf.convert_to_tensor(array, node.attributes["dtype"])) if weight is None else weight
        ]

    def _cudnn(self, node: GraphNode, inputs: list[Operand]) -> Sequence[Operand]:
        operands = list(map(value_of, inputs))
        return _cudnn.unrolled(self.program, self.inline, node, operands) or self._compute(node, operands)

    # Control flow

    def _called(self, node: GraphNode, inputs: list[Operand]) -> list[Operand]:
        return self._call(node.attributes.get("f", node.op), inputs)

    def _if(self, node: GraphNode, inputs: list[Operand]) -> list[Operand]:
        branch = "else_branch" if self._decide(inputs[0]) == 0 else "then_branch"
        return self._call(node.attributes[branch], inputs[1:])

    def _case(self, node: GraphNode, inputs: list[Operand]) -> list[Operand]:
        branches = node.attributes["branches"]
        index = self._decide(inputs[0]) or 0
        return self._call(branches[index if 0 <= index < len(branches) else -1], inputs[1:])

    def _switch(self, node: GraphNode, inputs: list[Operand]) -> list[Operand | None]:
        data, predicate = inputs
        return [data, None] if self._decide(predicate) == 0 else [None, data]

    def _while(self, node: GraphNode, state: list[Operand]) -> list[Operand]:
        for iteration in range(_MOST_ITERATIONS):
            if not self._goes_on(self._call(node.attributes["cond"], state)[0], iteration):
                return state
            state = self._call(node.attributes["body"], state)
        raise _endless(node.name)

    def _while_frame(self, frame: WhileFrame, scope: Scope) -> None:
        inside = set(frame.outputs)
        for iteration in range(_MOST_ITERATIONS):
            carried = []
            for merge in frame.merges:
                sources = [tensor for tensor in merge.inputs if (tensor in inside) == (iteration > 0)]
                carried.append([scope[tensor] for tensor in sources if tensor in scope])
            for tensor in inside:
                scope.pop(tensor, None)
            for merge, operands in zip(frame.merges, carried, strict=True):
                if operands:
                    _record(merge, operands[:1], scope)
            goes_on = False
            for step in frame.body:
                if isinstance(step, GraphNode) and step.op == "LoopCond" and step.inputs[0] in scope:
                    goes_on = self._goes_on(scope[step.inputs[0]], iteration)
                    _record(step, [self.values.constant(tf.constant(goes_on))], scope)
                else:
                    self._step(step, scope)
            if not goes_on:
                return
        raise _endless(frame.outputs[0].node)

    def _goes_on(self, condition: Operand, iteration: int) -> bool:
        decided = self._decide(condition)
        return iteration < _ITERATIONS_TO_SEE_A_LOOP if decided is None else bool(decided)

    def _decide(self, operand: Operand) -> int | None:
        """Takes the path of the traced values, and makes any later run that would take another an error."""
        value = value_of(operand)
        if value not in self.values.arrays:
            return None
        taken = int(self.values.arrays[value])
        if value not in self.program.constants:
            guard = self.program.value(())
            self.program.guards.append(guard)
            self.program.instructions.append(Instruction(partial(_require, taken), [value], [guard]))
        return taken


def _record(node: GraphNode, outputs: Sequence[Operand | None], scope: Scope) -> None:
    scope[TensorName(node.name, CONTROL)] = _HAS_RUN
    for position, output in enumerate(outputs):
        if output is not None:
            scope.setdefault(TensorName(node.name, position), output)


def _assign(node: GraphNode, inputs: list[Operand]) -> list[Operand]:
    variable, new = inputs
    if isinstance(variable, Variable):
        variable.value = value_of(new)
    return inputs[: len(node.shapes)]


def _refuse_reference_variable(node: GraphNode, inputs: list[Operand]) -> list[Operand]:
    raise BridgeError(
        f"{node.name} is a reference variable of TF1, which a loaded model does not give access to. "
        "Give bridge.tf.trace the path of the model's files instead"
    )


def _endless(name: str) -> BridgeError:
    return BridgeError(f"the loop at {name} runs over {_MOST_ITERATIONS:,} times. Trace it on a shorter input")


def _gather(axis: int, table: Any, rows: Any, _: Any) -> list[Any]:
    return [tf.gather(table, rows, axis=axis, batch_dims=axis)]


def _gather_in_range(run: Callable[..., Sequence[Any]], table: Any, rows: Any, axis: Any) -> Sequence[Any]:
    """On a CPU, TF refuses a row past the end too, but logs a stack trace. Long probes ask for such rows."""
    size = table.shape[int(axis)]
    last = np.max(rows, initial=0)
    if last >= size > 0 and not tf.config.list_logical_devices("GPU"):
        raise tf.errors.InvalidArgumentError(None, None, f"a table of {size} rows is read at row {last}")
    return run(table, rows, axis)


def _on_a_copy(run: Callable[..., Sequence[Any]], array: Any, *others: Any) -> Sequence[Any]:
    copy = tf.Variable(array)
    return run(copy.handle, *others)


def _require(taken: int, array: Any) -> Sequence[Any]:
    if int(array) != taken:
        raise BranchChangedError
    return [array]
