"""A call that JAX compiled, with the calls between its functions opened up."""

from __future__ import annotations

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from typing import NamedTuple

from bridge.core import limits
from bridge.core.errors import Malformed
from bridge.core.lazy import np
from bridge.core.sources import Source
from bridge.formats.tensorflow import stablehlo
from bridge.formats.tensorflow.mlir_bytecode import MAGIC, Bytecode, Item, MlirBlock, MlirOp
from bridge.keras_model.model_numbers import OF_A_COMPILED_CALL, ON_THE_LEFT

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
_COPIES = ("broadcast_in_dim", "dynamic_broadcast_in_dim", "convert", "reshape", "dynamic_reshape", "transpose")
_OF_SHARDING = ("custom_call", "sharding_constraint", "unrealized_conversion_cast")
_WITH_REGIONS = ("while", "case", "if")
_NAME_OF_A_FUNCTION = 3  # among its attributes
_NO_SCOPE = re.compile(r"\w+\(.*\)|.*->.*|closed_call|checkpoint")  # what JAX itself adds to a name


@dataclass(eq=False)
class CompiledValue:
    """The result of an operation, or an argument. A copy is the value that it copies."""

    kind: str
    operands: Sequence[CompiledValue] = ()
    scope: tuple[str, ...] = ()
    attributes: Sequence[int] = ()
    constant: Source | None = None
    integers: Source | None = None  # which count only as bounds and ids, since most are sizes and positions
    location: int = 0
    function: str = ""  # that it is in
    types: Sequence[int | None] = ()  # of its operands, or else of its results

    @property
    def layer(self) -> str:
        return self.scope[-1] if self.scope else OF_A_COMPILED_CALL

    @property
    def is_a_mean(self) -> bool:
        """Or any other share of a sum."""
        return self.kind == "divide" and [operand.kind for operand in self.operands[:1]] == ["reduce"]

    def step(self) -> tuple[CompiledValue, str, Source] | None:
        """Its operand, its operator and its constant, if that is all that it is."""
        if self.kind in _OPERATORS and len(self.operands) == 2:
            left, right = self.operands
            if right.constant is not None and left.constant is None:
                return left, _OPERATORS[self.kind], right.constant
            if left.constant is not None and right.constant is None and self.kind != "divide":
                return right, ON_THE_LEFT[_OPERATORS[self.kind]], left.constant
        return None


class CompiledLoop(NamedTuple):
    bound: CompiledValue  # that it counts to
    operands: Sequence[CompiledValue]
    results: Sequence[CompiledValue]


class CompiledProgram:
    """`with_layers` gives each value its scope, and takes a loop as one pass through its body."""

    def __init__(self, module: bytes, with_layers: bool = False) -> None:
        self.with_layers = with_layers
        self.arguments: list[CompiledValue] = []
        self.outputs: Sequence[CompiledValue] = ()
        self.made: list[CompiledValue] = []
        self.steps_on: dict[CompiledValue, list[CompiledValue]] = defaultdict(list)
        self.bounds_on: dict[CompiledValue, list[Source]] = defaultdict(list)
        self.counts: set[int] = set()  # the attributes of the constants that a mean divides by, which are sizes
        self.loops: dict[CompiledValue, CompiledLoop] = {}  # by the last value of a pass
        self.shaped: list[tuple[str, tuple[int, ...]]] = []  # each reshape, call, repeat or top_k, with its sizes
        self._last_reduced = 0
        self._count = 0
        self._running = ["main"]  # the functions that are open, without the numbers of their copies
        self._regions = 0  # that are open. What they do is no step, since it may be done many times or never
        self.is_read = module.startswith(MAGIC)
        if not self.is_read:
            return
        self.code = Bytecode(module)
        blocks = [block for top in self.code.top().operations for block in top.blocks]
        inside = [op for block in blocks for op in block.operations]
        functions = [
            op for op in inside if op.name == "func_v1" and op.blocks and len(op.attributes) > _NAME_OF_A_FUNCTION
        ]
        self.functions = {op.attributes[_NAME_OF_A_FUNCTION]: op.blocks[0] for op in functions}
        main = next((body for name, body in self.functions.items() if stablehlo.text(self.code, name) == "main"), None)
        if main is not None:
            self.arguments = [CompiledValue("") for _ in main.arguments]
            self.outputs = self._run(main, self.arguments, {}, (), 0)

    def given(self, inputs: Sequence[Item]) -> dict[CompiledValue, Item]:
        """What each argument gets of the call's inputs, in order. It may be given a platform first."""
        count = min(len(self.arguments), len(inputs))
        return dict(zip(self.arguments[len(self.arguments) - count :], inputs[len(inputs) - count :], strict=True))

    @cached_property
    def counts_windows(self) -> bool:
        """Whether it pools ones, as a mean does that leaves its padding out."""
        pooled = (given for value in self.made if value.kind == "reduce_window" for given in value.operands[:1])
        return any(given.constant for given in pooled)

    def constants(self) -> dict[int, Source]:
        """By their attributes."""
        return stablehlo.by_attribute(self.code, stablehlo.FLOATS | stablehlo.DISCRETE) if self.is_read else {}

    def settings(self, value: CompiledValue) -> list[int]:
        """Checksums of an operation's strides, bounds and the like, or of a constant."""
        return [zlib.crc32(array.tobytes()) for array in self.arrays(value)]

    def arrays(self, value: CompiledValue) -> list[np.ndarray]:
        """Those among an operation's attributes, but for empty ones."""
        kinds = stablehlo.FLOATS | stablehlo.DISCRETE
        found = (stablehlo.array(self.code, attribute, kinds) for attribute in value.attributes)
        return [array.read() for array in found if array is not None]

    def axes(self, value: CompiledValue) -> list[int]:
        """Those that it reduces or reverses."""
        return [axis for array in self.arrays(value) for axis in array.reshape(-1).tolist()]

    def shape(self, value: CompiledValue, operand: int = 0) -> tuple[int, ...]:
        described = value.types[operand] if operand < len(value.types) else None
        return () if described is None else stablehlo.shape_of(self.code, described)

    def asks_if_equal(self, comparison: CompiledValue) -> bool:
        return any(stablehlo.is_equality(self.code, attribute) for attribute in comparison.attributes)

    def primitive(self, value: CompiledValue) -> str:
        """JAX's, of which the operation may be a part."""
        return stablehlo.name_at(self.code, value.location).partition("[")[0].rpartition("/")[2]

    def _run(
        self,
        block: MlirBlock,
        arguments: Sequence[CompiledValue],
        around: Mapping[int, CompiledValue],
        outer_scope: tuple[str, ...],
        depth: int,
    ) -> Sequence[CompiledValue]:
        self._count += len(block.operations) + len(around) // 64
        if depth > limits.NESTING or self._count > limits.TENSORS:
            raise Malformed("its compiled call has too many operations, with its functions opened up")
        values = {**around, **dict(zip(block.arguments, arguments, strict=False))}
        types = dict(zip(block.arguments, block.types, strict=True))
        for op in block.operations:
            types |= zip(op.results, op.types, strict=True)
            kind = re.sub(r"_v[0-9]+$", "", op.name)
            operands = [values.get(operand) or CompiledValue("") for operand in op.operands]
            scope = self._scope(op, outer_scope) if self.with_layers else ()
            result = CompiledValue(kind, operands, scope, op.attributes, location=op.location)
            result.function = self._running[-1]
            result.types = list(map(types.get, op.operands or op.results))
            results: Sequence[CompiledValue] = [result] * len(op.results)
            if kind == "return":
                return operands
            if kind == "call" and op.attributes and op.attributes[0] in self.functions:
                self._running.append(stablehlo.text(self.code, op.attributes[0]).rstrip("_0123456789"))
                results = self._run(self.functions[op.attributes[0]], operands, {}, scope, depth + 1)
                self._note_shape(self._running.pop(), op)
            elif kind == "while" and op.blocks and self.with_layers:
                bound = self._bound_of(op.blocks[0], operands, values, depth + 1)
                results = self._run(op.blocks[-1], operands, values, outer_scope, depth + 1)
                self.loops |= dict.fromkeys(self.made[-1:], CompiledLoop(bound, operands, results))
            elif kind == "constant" and op.attributes:
                read = partial(stablehlo.array, self.code, op.attributes[0])
                results = [CompiledValue(kind, (), (), op.attributes, read(stablehlo.FLOATS), read(stablehlo.INTEGERS))]
            elif kind in _COPIES or (kind in _OF_SHARDING and len(operands) == len(results) == 1):
                results = operands[:1]
                self._note_shape(kind, op)
                if self.with_layers and kind.endswith("broadcast_in_dim") and op.types:
                    self._note_a_repeat(result, op)
            elif results:
                if kind in _WITH_REGIONS and not self.with_layers:
                    result.operands = [*operands, *self._run_regions(op, operands, values, depth + 1)]
                self._add(result, op)
            values |= zip(op.results, results, strict=False)
        return []

    def _run_regions(
        self, op: MlirOp, operands: Sequence[CompiledValue], around: Mapping[int, CompiledValue], depth: int
    ) -> list[CompiledValue]:
        """Gives all their results. After a few passes, each argument of a loop may depend on all of them."""
        carried = CompiledValue("", operands)
        self.made.append(carried)
        self._regions += 1
        results = [self._run(block, [carried] * len(block.arguments), around, (), depth) for block in op.blocks]
        self._regions -= 1
        return [result for each in results for result in each]

    def _bound_of(
        self, condition: MlirBlock, operands: Sequence[CompiledValue], around: Mapping[int, CompiledValue], depth: int
    ) -> CompiledValue:
        """What a loop's condition compares with. Its operations are no steps of the model."""
        count = len(self.made)
        tests = self._run(condition, operands, around, (), depth)
        del self.made[count:]
        return next((test.operands[-1] for test in tests if test.operands), CompiledValue(""))

    def _note_shape(self, maker: str, op: MlirOp) -> None:
        if op.types and maker.endswith(("reshape", "_resize", "top_k")):
            self.shaped.append((maker, stablehlo.shape_of(self.code, op.types[0])))

    def _note_a_repeat(self, copy: CompiledValue, op: MlirOp) -> None:
        """It gives an image one more axis, which a reshape then takes in."""
        given, made = self.shape(copy), stablehlo.shape_of(self.code, op.types[0])
        if (len(given), len(made)) == (4, 5):
            self.shaped.append(("repeat", tuple((Counter(made) - Counter(given)).elements())))

    def _add(self, value: CompiledValue, op: MlirOp) -> None:
        if value.kind in ("composite", "custom_call") and self.primitive(value) == "top_k":
            self._note_shape("top_k", op)
        elif value.kind == "reduce":
            axes = self.axes(value)
            self._last_reduced = prod(size for axis, size in enumerate(self.shape(value)) if axis in axes)
        elif value.is_a_mean or (value.kind, value.function) == ("subtract", "_var"):
            value.operands = list(map(self._as_a_size, value.operands))
        self.made.append(value)
        if self._regions:
            return
        if step := value.step():
            self.steps_on[step[0]].append(value)
        elif value.kind in ("minimum", "maximum", "clamp"):
            self._add_bounds(value.operands)

    def _as_a_size(self, value: CompiledValue) -> CompiledValue:
        """As it is where the size is open."""
        if value.constant is None or value.constant.shape or value.constant.read() != self._last_reduced:
            return value
        self.counts.add(value.attributes[0])
        self.made.append(CompiledValue("get_dimension_size", attributes=value.attributes))
        return self.made[-1]

    def _scope(self, op: MlirOp, outer: tuple[str, ...]) -> tuple[str, ...]:
        """Early releases name an operation from the top, as its function's first caller had it."""
        name = stablehlo.name_at(self.code, op.location)
        own = tuple(part for part in name.replace("while/body/", "").split("/")[:-1] if not _NO_SCOPE.fullmatch(part))
        if not name.startswith("jit("):
            return (*outer, *own)
        return own if own[: len(outer)] == outer else outer

    def _add_bounds(self, operands: Sequence[CompiledValue]) -> None:
        """A clip is two such operations, so both go by what it was given. A relu's 0 does not count."""
        constants = (operand.constant or operand.integers for operand in operands)
        bounds = [bound for bound in constants if bound is not None and not bound.shape and bound.read().any()]
        for value in (operand for operand in operands if operand.kind != "constant"):
            if value.kind in ("minimum", "maximum"):
                value = next((operand for operand in value.operands if operand.kind != "constant"), value)
            self.bounds_on[value] += bounds
