"""What a model does between two kernels that no weight carries, and how two models differ in that."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from math import inf, isclose, prod

from bridge.migration.trace.layer_graph import LayerGraph, Node
from bridge.migration.trace.operations import (
    BroadcastOp,
    ContractionOp,
    ConvolutionOp,
    ElementwiseOp,
    Op,
    Padding,
    Pointwise,
    RandomOp,
    ReshapeOp,
    Value,
    WindowOp,
    applies,
)

_ACTIVATIONS = {
    Pointwise.RELU: "relu",
    Pointwise.TANH: "tanh",
    Pointwise.SIGMOID: "sigmoid or swish",
    Pointwise.EXP: "softmax or exp",
    Pointwise.ELU: "elu",
    Pointwise.SOFTPLUS: "softplus",
    Pointwise.ERF: "GELU",
}
_CUBIC_OF_GELU = 0.044715


@dataclass
class Stretch:
    """All that lies between some values and the kernels before them."""

    layers: list[Node] = field(default_factory=list)
    epsilons: list[float] = field(default_factory=list)
    activations: set[str] = field(default_factory=set)
    gelu: str = ""
    heads: int | None = None
    paddings: list[Padding | None] = field(default_factory=list)
    draws: bool = False
    is_capped: bool = False  # at 6, as by ReLU6
    constants: set[str] = field(default_factory=set)


def before(graph: LayerGraph, kernel: Node) -> Stretch:
    call = kernel.calls[0]
    found = _stretch(graph, [kernel.piece or call.data], kernel.parents)
    op = graph.program.op_of[call.result]
    if isinstance(op, ConvolutionOp):
        found.paddings.append(op.padding)
    return found


def before_output(graph: LayerGraph, output: Value) -> Stretch:
    return _stretch(graph, [output], graph.frontiers.get(output, frozenset()))


def _stretch(graph: LayerGraph, ends: Sequence[Value | None], parents: frozenset[Node]) -> Stretch:
    program, found = graph.program, Stretch()
    ops = _ops_since(graph, ends, parents)
    found.layers = [node for op in ops for node in graph.starting_at(op.output)]
    clamps_of_variance = set()
    for op in ops:
        added = program.op_of.get(_source(graph, op.inputs[0])) if applies(op, Pointwise.ROOT) else None
        if added and applies(added, Pointwise.ADD) and (epsilons := _scalars(graph, [added])):
            found.epsilons.append(epsilons[0])
            clamps_of_variance |= {_source(graph, value) for value in added.inputs}
    functions = {op.function for op in ops if isinstance(op, ElementwiseOp) and op.output not in clamps_of_variance}
    found.activations = {_ACTIVATIONS[name] for name in functions if name in _ACTIVATIONS}
    if Pointwise.TANH in functions and any(
        isclose(number, _CUBIC_OF_GELU, rel_tol=0.01) for number in _scalars(graph, ops)
    ):
        found.gelu, found.activations = "the tanh approximation", found.activations - {"tanh"} | {"GELU"}
    elif Pointwise.ERF in functions:
        found.gelu = "exact"
    found.paddings = [op.padding for op in ops if isinstance(op, WindowOp)]
    arithmetic = [op for op in ops if isinstance(op, ElementwiseOp)]
    found.is_capped = 6 in _scalars(graph, [op for op in arithmetic if applies(op, Pointwise.MINIMUM)])
    found.constants = {short(number, 3) for number in _scalars(graph, arithmetic) if abs(number) not in (0, 1, inf)}
    found.draws = any(isinstance(op, RandomOp) for op in ops)
    scores = next((op for op in ops if isinstance(op, ContractionOp)), None)
    queries = [parent.width for parent in parents if parent.attends_as == "query"]
    if scores and queries and (shape := program.shapes[scores.inputs[0]]):
        left, result = scores.left, scores.result
        found.heads = sum(queries) // prod(size for size, label in zip(shape, left, strict=True) if label not in result)
    return found


def _ops_since(graph: LayerGraph, ends: Sequence[Value | None], parents: frozenset[Node]) -> list[Op]:
    """A skip connection leads further back, to what was looked at with an earlier kernel."""
    due, ops = [value for value in ends if value is not None], {}
    while due:
        op = graph.program.op_of.get(due.pop())
        if op is None or op.output in ops or any(node.is_kernel for node in graph.starting_at(op.output)):
            continue
        frontier = graph.frontiers[op.output]
        if not frontier or not frontier.isdisjoint(parents):
            ops[op.output] = op
            is_join = bool(parents) and applies(op, Pointwise.ADD)
            due += [
                value for value in op.inputs if not is_join or graph.frontiers.get(value) or not graph.has_data(value)
            ]
    return [ops[value] for value in sorted(ops)]


def _source(graph: LayerGraph, value: Value) -> Value:
    """Before any casts and reshapes."""
    while (op := graph.program.op_of.get(value)) and isinstance(op, ReshapeOp | BroadcastOp):
        value = op.inputs[0]
    return value


def _scalars(graph: LayerGraph, ops: Iterable[Op]) -> list[float]:
    values = (value for op in ops for value in op.inputs)
    return [graph.program.scalars[value] for value in values if value in graph.program.scalars]


def subtle_differences(a: Stretch, b: Stretch, sides: Sequence[str]) -> Iterator[str]:
    """Those that may move the numbers by little more than rounding does."""
    for ours, theirs in zip(a.epsilons, b.epsilons, strict=True) if len(a.epsilons) == len(b.epsilons) else ():
        if not isclose(ours, theirs, rel_tol=0.02):
            yield f"epsilon is {short(ours, 3)} in {sides[0]} and {short(theirs, 3)} in {sides[1]}"
    if a.is_capped != b.is_capped and a.activations == b.activations == {"relu"}:
        capped, plain = sides if a.is_capped else sides[::-1]
        yield f"the activation is ReLU6 in {capped} and ReLU in {plain}"
    if a.gelu and b.gelu and a.gelu != b.gelu:
        yield f"GELU is {a.gelu} in {sides[0]} and {b.gelu} in {sides[1]}"


def differences(a: Stretch, b: Stretch, sides: Sequence[str]) -> Iterator[str]:
    for side, stretch in zip(sides, (a, b), strict=True):
        if stretch.draws:
            yield dropout_in(side)
    if a.heads and b.heads and a.heads != b.heads:
        yield f"the number of attention heads is {a.heads} in {sides[0]} and {b.heads} in {sides[1]}"
    ours, theirs = (", ".join(sorted(x.activations - y.activations)) for x, y in ((a, b), (b, a)))
    if ours and theirs:
        yield f"the activation is {ours} in {sides[0]} and {theirs} in {sides[1]}"
    elif ours or theirs:
        has, lacks = sides if ours else sides[::-1]
        yield f"an activation is missing: {has} has {ours or theirs}, and {lacks} does not"
    paddings = [_total(stretch.paddings) for stretch in (a, b)]
    if None not in paddings and paddings[0] != paddings[1]:
        yield f"padding is {paddings[0] or 'none'} in {sides[0]} and {paddings[1] or 'none'} in {sides[1]}"
    yield from subtle_differences(a, b, sides)


def last_resort(a: Stretch, b: Stretch, sides: Sequence[str]) -> str:
    """A slope or a factor may be the cause, though equal functions are often written with other constants."""
    own = [", ".join(sorted(x.constants - y.constants)) for x, y in ((a, b), (b, a))]
    found = [f"only {side} uses {numbers}" for side, numbers in zip(sides, own, strict=True) if numbers]
    return f"the traces show no sure cause; {' and '.join(found)}" if found else "the traces show no cause"


def dropout_in(side: str) -> str:
    return f"dropout, or other noise, is on in {side}; trace it in inference mode"


def _total(paddings: Sequence[Padding | None]) -> list[tuple[int, ...]] | None:
    """Over the axes that are padded at all, since one side may pad first where the other lets a layer do it."""
    if None in paddings:
        return None
    padded = [own for padding in paddings if (own := [pair for pair in padding or () if pair != (0, 0)])]
    if len(set(map(len, padded))) > 1:
        return None
    return [tuple(map(sum, zip(*pairs, strict=True))) for pairs in zip(*padded, strict=True)]


def short(number: float, digits: int = 1) -> str:
    """Like 2e-3."""
    mantissa, _, exponent = f"{number:.{digits - 1}e}".partition("e")
    if not exponent or not number or int(exponent) >= -1:
        return f"{number:.{max(digits, 2)}g}"
    return f"{float(mantissa):g}e{int(exponent)}"
