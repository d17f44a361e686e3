"""The numbers that a graph applies to its data, and whether it does so among its weights or outside them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

from bridge.core import dtypes, limits
from bridge.core.lazy import np
from bridge.core.sources import Source
from bridge.core.static_state import Group
from bridge.formats.tensorflow import (
    compiled_amounts,
    compiled_layers,
    compiled_settings,
    compiled_steps,
    flat_graph,
    graph_constants,
    graph_encoders,
    graph_features,
    graph_file,
    graph_settings,
    graph_steps,
    graph_traits,
    keras_operations,
    op_settings,
    suspect_constants,
)
from bridge.formats.tensorflow.compiled_program import CompiledProgram, CompiledValue
from bridge.formats.tensorflow.flat_graph import Body, FlatGraph, GraphOp
from bridge.formats.tensorflow.graph_constants import as_number
from bridge.formats.tensorflow.graph_dependence import (
    BOUNDS,
    FILLED,
    OPERATORS,
    Dependence,
    Stage,
    is_data,
    made_from_a_shape,
)
from bridge.formats.tensorflow.graph_routes import WITH_TABLES, GraphRoutes
from bridge.formats.tensorflow.graph_slices import GraphSlices
from bridge.formats.unreadable import Unreadable
from bridge.keras_model import encoder_settings, model_numbers, step_routes
from bridge.keras_model.model_numbers import OF_A_COMPILED_CALL, SAMPLED, Number, NumberUse, Sight, Standing
from bridge.reads import views
from bridge.storage.location import Location

_SEEDED = "StatelessRandomGetKeyCounter"  # its seed stands for the array that is drawn
# Other operations take integers as sizes and axes. With the inputs of these that may be tokens.
_WITH_TOKENS = {
    **dict.fromkeys(("Equal", "NotEqual", "FloorMod", "FloorDiv", "ListDiff", "LowerBound", "UpperBound"), (0, 1)),
    **dict.fromkeys(("Gather", "GatherV2", "GatherNd", "DenseToDenseSetOperation", "RaggedGather"), (0, 1)),
    **dict.fromkeys(("Fill", "SegmentSum", "SegmentMean", "UnsortedSegmentSum"), (1,)),
    **dict.fromkeys(("SparseTensorDenseMatMul", "SparseToDense", "ScatterNd", _SEEDED), (0,)),
    **dict.fromkeys(("Select", "SelectV2"), (0, 1, 2)),
}
_OF_TEXT = {"StringLower": model_numbers.LOWERCASE, "StaticRegexReplace": model_numbers.REPLACEMENT}
_SHIFTS = ("Sub", "Add", "AddV2")
_LEAST_EPSILON = 1.001e-5  # to which old releases raise a fused norm's
_MASKED = -1e4  # and any less, which differs between releases and precisions
# By whether an operation is outside the weights, and whether its Keras layer does nothing but arithmetic.
_STANDINGS = {
    (False, False): Standing.INNER,
    (True, False): Standing.OUTER,
    (False, True): Standing.GIVEN,
    (True, True): Standing.GIVEN_OUTER,
}


Uses = dict[tuple[str, tuple[Number, ...]], None]  # each operation's numbers, once for all the traces of a function


def uses(graph: FlatGraph, file: Location, given: Iterable[Group], is_keras: bool) -> Uses:
    """`given` has the Normalization layers that count. The constants of others are copies of their variables."""
    owners = {layer for layer, _ in given}
    statistics: dict[str, tuple[Number, ...]] = {}
    calls = keras_operations.normalizations(graph.served)
    of_given = {call.variance for call in calls if call.layer in owners}
    for layer, *constants, is_inverse in calls:
        mean, variance = (graph_constants.source_of(constant.node, file) for constant in constants)
        shift = as_number(layer, Standing.GIVEN, "+" if is_inverse else "-", mean)
        numbers = (shift, as_number(layer, Standing.HELD, "?", variance))
        statistics[layer] = (
            numbers if constants[1] in of_given else (numbers[0]._replace(owner="", standing=Standing.INNER),)
        )
        statistics[layer] += (encoder_settings.setting(layer, "invert", is_inverse),)
    walk = _Walk(file, statistics, is_keras, GraphRoutes(calls))
    for body in graph.entries:
        if body.name:
            walk.found["", (model_numbers.mark(body.name, NumberUse.FUNCTION),)] = None
        walk.visit(body, Stage.INPUT, True, 0, "")
    if routes := walk.routes.numbers():
        walk.found["", routes] = None
    walk.found |= {("", (layer,)): None for layer in graph_settings.numbers(graph, file)}
    walk.found |= {("", (trait,)): None for trait in graph_traits.numbers(graph, file)}
    if is_keras:
        walk.found["", (model_numbers.all_scopes(walk.scopes),)] = None
    return walk.found


def flattened(found: Uses) -> list[Number]:
    return [number for _, numbers in found for number in numbers]


def without_copies(copies: Sequence[Source], numbers: list[Number]) -> list[Number]:
    """A compiled call has copies of adapted statistics, and does not say whose they are."""
    known = {as_number(OF_A_COMPILED_CALL, Standing.GIVEN_OUTER, sign, copy) for copy in copies for sign in "+-"}
    known.update(suspect_constants.mark(OF_A_COMPILED_CALL, copy) for copy in copies)
    return [number for number in numbers if number not in known]


def marks_of(numbers: Iterable[Number]) -> list[str]:
    """Of a model that is all in its graph."""
    is_compiled = any(number.owner == OF_A_COMPILED_CALL for number in numbers)
    return [Sight.COMPILED] if is_compiled else [Sight.GRAPH, model_numbers.AS_RUN]


class _Walk:
    """Goes through a graph's functions, and those that they call. `found` gathers each operation's numbers."""

    def __init__(
        self, file: Location, statistics: Mapping[str, tuple[Number, ...]], is_keras: bool, routes: GraphRoutes
    ) -> None:
        self.file = file
        self.statistics = statistics
        self.is_keras = is_keras
        self.found: Uses = {}
        self.scopes: set[str] = set()
        self.routes = routes
        self.seen: set[tuple[int, Stage, bool]] = set()

    def visit(self, body: Body, arguments: Stage, is_last: bool, depth: int, caller: str) -> None:
        """`is_last` says that the function's results are the model's. `caller` is the scope that calls it."""
        if (id(body), arguments, is_last) in self.seen or depth > limits.NESTING:
            return
        self.seen.add((id(body), arguments, is_last))
        needed = body.needed()
        flow = Dependence(body.ops, arguments)
        last = flow.after_the_weights(needed) if is_last else set()
        ending = {given for op in last for given in op.inputs}
        counted = {op for op in needed if flow.operands(op) or op.kind in ("Fill", _SEEDED)}  # shapes differ freely
        if depth < 2:  # the arguments of deeper ones are not the model's
            orders = (*graph_features.orders(body, flow), *graph_features.of_results(body, self.file))
            self.found |= {(f"{number.owner}/", (number,)): None for number in orders}
        slices = GraphSlices(flow, self.file)
        self.found |= {(name, (number,)): None for name, number in graph_steps.lists(body, slices, last)}
        if is_last:
            self.found |= {("", (suspect,)): None for suspect in suspect_constants.of_results(body, self.file)}
        for op, setting in graph_encoders.settings(needed, self.file):
            self.found[op.name, (setting._replace(owner=setting.owner or body.name),)] = None
        steps: dict[GraphOp, Sequence[Number]] = {}
        for op in body.ops:
            reached = max(map(flow.stage, filter(is_data, op.inputs)), default=Stage.CONSTANT)
            scope = f"{caller}/{op.scope}".strip("/")
            self.scopes.update(op.scope.split("/"))
            for called in op.bodies:
                self.visit(called, reached, op in last, depth + 1, scope)
            if op in counted and op.kind.startswith(WITH_TABLES):
                steps[op] = ()
            is_known = op.layer in self.statistics and (op.kind != "Sub" or not self.statistics[op.layer][0].owner)
            is_compared_otherwise = op.bodies or is_known  # as units, or as copies of variables
            if op in counted and flow.operands(op) and not is_compared_otherwise:
                suspects = suspect_constants.of_operation(op, flow, self.file, op in last)
                self.found |= {("", (suspect,)): None for suspect in suspects}
            if op.layer in self.statistics and op.kind in _SHIFTS:  # once for each call
                self._place(op.layer, scope)
                self.found[op.name.replace("/", "."), self.statistics[op.layer]] = None
                if op in counted:
                    steps[op] = self.statistics[op.layer]
            if op.layer in self.statistics or "dropout" in op.layer:
                continue
            owner = (op.layer or body.name or op.name) if op in counted else ""
            is_outer = flow.operands(op) == Stage.INPUT or (op in last and reached == Stage.WEIGHT)
            is_given = self.is_keras and op.kind in OPERATORS and flow.only_computes(op.scope)
            standing = _STANDINGS[is_outer, is_given] if owner else Standing.INNER
            if numbers := tuple(self._of(op, slices, owner, standing, op in ending)):
                is_on_outputs = is_given and is_outer and reached == Stage.WEIGHT
                marks = (model_numbers.mark(owner, NumberUse.ON_OUTPUTS),) if is_on_outputs else ()
                self.found[op.name, (*numbers, *marks)] = None
                if any(number.standing >= Standing.OUTER for number in numbers):
                    self._place(owner, scope)
                is_a_slice = any(number.kind == (NumberUse.COLUMN, "") for number in numbers)
                if op in steps or is_a_slice or any(number.standing >= Standing.OUTER for number in numbers):
                    steps[op] = numbers
        if self.is_keras:
            self._mark_called(op for op in steps if op.kind.startswith(WITH_TABLES) or op.layer in self.statistics)
        self.routes.add(body, flow, steps, is_last and arguments is Stage.INPUT and depth < 2)

    def _mark_called(self, ops: Iterable[GraphOp]) -> None:
        for op in ops:
            for layer in op.scope.split("/")[1:]:
                self.found["", (model_numbers.mark(layer, NumberUse.CALLED),)] = None

    def _place(self, owner: str, scope: str) -> None:
        if scope and self.is_keras:
            self.found[f"{scope}/", (model_numbers.within(owner, scope),)] = None

    def _of(self, op: GraphOp, slices: GraphSlices, owner: str, standing: Standing, is_last: bool) -> Iterator[Number]:
        flow = slices.flow
        if op.kind == flat_graph.COMPILED_CALL:
            yield from _of_compiled_call(op, flow, is_last, self.routes)
        elif op.kind.startswith(("StringToHashBucket", "SparseCross")):
            buckets, salt, key = (graph_file.attribute(op.node, name) for name in ("num_buckets", "key", "hash_key"))
            yield model_numbers.of_hash(owner, Standing.OUTER, buckets.i, [key.i] if key.i else salt.list.i)
        elif op.kind in _OF_TEXT:
            is_of_a_layer = self.is_keras and op.scope and standing is Standing.OUTER
            yield Number(owner, Standing.GIVEN if is_of_a_layer else standing, NumberUse.TEXT, _OF_TEXT[op.kind])
            patterns = [graph_file.attribute(op.node, name).s for name in ("pattern", "rewrite")]
            yield model_numbers.of_tokens(owner, Standing.INNER, [b" ".join(patterns)])
        elif slices.is_one(op):
            yield from slices.numbers(op, owner, standing)
        elif op.kind == "SplitV":
            yield from slices.of_split(op, owner, standing)
        elif (made_by := made_from_a_shape(op)) in FILLED:
            yield model_numbers.of_values("", Standing.HELD, "?", FILLED[made_by])
        elif op.kind == "Relu6":
            yield model_numbers.of_values(owner, Standing.INNER, "?", 6)
        elif op.kind == "LeakyRelu":
            yield model_numbers.of_values(owner, Standing.INNER, "?", op_settings.amount(op, "alpha"))
        elif op.kind.startswith("FusedBatchNorm"):
            epsilon = op_settings.amount(op, "epsilon")
            yield model_numbers.of_values("" if epsilon == _LEAST_EPSILON else owner, Standing.INNER, "+", epsilon)
        elif op.kind == "Bucketize" and (boundaries := graph_file.attribute(op.node, "boundaries").list.f):
            yield model_numbers.of_values(owner, min(standing, Standing.HELD), "?", list(boundaries))
        elif not op.bodies and op.kind not in flat_graph.COPIES:
            for position, given in enumerate(op.inputs):
                for constant in flow.constants_behind(given):
                    source = graph_constants.source_of(constant.node, self.file)
                    is_a_shape = source.shape and made_from_a_shape(constant)
                    if prod(source.shape) and not (is_a_shape or isinstance(source, Unreadable)):
                        operand = _Operand(op.kind, position, constant is op.origin(position), source)
                        if constant in flow.made_floats and not operand.is_direct and "int" in source.dtype:
                            yield as_number(owner, min(standing, Standing.HELD), "?", source)  # it may be a size
                        is_of_positions = standing is Standing.GIVEN and sum(size > 1 for size in source.shape) > 1
                        is_in_a_formula = is_of_positions or _starts_a_sum(op, source)
                        is_wiring = standing >= Standing.GIVEN and op.scope.count("/") < 2
                        yield from operand.numbers(owner, Standing.INNER if is_in_a_formula else standing, is_wiring)


def _of_compiled_call(op: GraphOp, flow: Dependence, is_last: bool, routes: GraphRoutes) -> Iterator[Number]:
    program = compiled_layers.plain_program_of(op)
    constants = program.constants()
    yield from compiled_amounts.numbers(program, constants)
    inputs = _inputs_of(program, op, flow)
    steps = compiled_steps.outer_steps(program, inputs, is_last)
    first, last = ([as_number(OF_A_COMPILED_CALL, Standing.GIVEN_OUTER, *step) for step in each] for each in steps[:2])
    yield from (*first, *last, *suspect_constants.of_compiled_call(program, inputs, list(constants.values()), is_last))
    if steps.are_in_a_row:
        routes.add_way(step_routes.in_a_row(OF_A_COMPILED_CALL, first, last))
    with_layers = compiled_layers.program_of(op)
    yield from compiled_settings.numbers(with_layers, _inputs_of(with_layers, op, flow), is_last)


def _inputs_of(program: CompiledProgram, call: GraphOp, flow: Dependence) -> list[CompiledValue]:
    return [argument for argument, origin in program.given(call.inputs).items() if flow.stage(origin) == Stage.INPUT]


class _Operand(NamedTuple):
    """A constant that an operation takes, as it is or through other constants."""

    kind: str
    position: int
    is_direct: bool
    source: Source

    def numbers(self, owner: str, standing: Standing, is_wiring: bool) -> Iterator[Number]:
        count = prod(self.source.shape)
        has_tokens = self.position in _WITH_TOKENS.get(self.kind, ())
        is_integer = dtypes.integer_range(self.source.dtype) is not None
        is_short_or_outer = count <= limits.RANK or standing > Standing.INNER
        if dtypes.is_inexact(self.source.dtype):
            number = self._as_floats(owner, standing)
            is_filled_in = self.kind.startswith("Select") and number.size == 1 and number.amount not in (0, 1)
            is_in_a_formula = (self.kind in (*OPERATORS, *BOUNDS) or is_filled_in) and not number.amount <= _MASKED
            if number.use is NumberUse.SCALE and number.amount <= _MASKED:
                number = number._replace(owner="", standing=Standing.INNER)
            yield number if standing > Standing.INNER or is_in_a_formula else number._replace(owner="")
            if standing > Standing.INNER and 1 < count <= limits.RANK:
                yield from model_numbers.of_elements(_values(self.source))
        elif is_integer and self.is_direct and (self.kind in OPERATORS or count == 1):
            if has_tokens or self.kind in (*OPERATORS, *BOUNDS):
                most = standing if is_wiring else Standing.HELD  # TF's own code counts too
                number = self._as_floats(owner, min(standing, most))
                is_telling = standing > Standing.INNER or self.kind not in BOUNDS  # and ends its loops
                is_telling &= (self.kind, number.amount) != ("Less", 0)  # and finds negative positions
                yield number if is_telling else number._replace(owner="")
        elif owner and is_integer and count == 1 and self.kind.startswith("Gather") and not self.position:
            yield self._as_floats(owner, Standing.INNER)  # where a range of ids starts
        elif owner and has_tokens and is_short_or_outer and (count > 1 or self.source.dtype == "string"):
            # One token may be a mask, which releases treat in several ways.
            yield model_numbers.of_tokens(owner, standing if count > 1 else Standing.INNER, _values(self.source))

    def _as_floats(self, owner: str, standing: Standing) -> Number:
        operator = OPERATORS.get(self.kind, "?") if self.is_direct else "?"
        use = operator if self.position else model_numbers.ON_THE_LEFT[operator]
        return as_number(owner, standing, use, self.source)


def _values(source: Source) -> np.ndarray:
    return views.first_values(source, SAMPLED)


def _starts_a_sum(op: GraphOp, source: Source) -> bool:
    """Zeros that take their shape from the data are no statistic of it."""
    is_filled = op.kind == "AddV2" and any(origin.kind == "Fill" for origin in op.origins())
    return is_filled and not _values(source).any()
