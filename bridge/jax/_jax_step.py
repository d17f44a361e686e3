"""`train=` in JAX: the step's jaxpr as a program, with its random draws held still."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any

import jax
import numpy as np

from bridge.core.errors import BridgeError
from bridge.jax import _float32_equations, _private
from bridge.jax._jaxprs import JaxprLowering
from bridge.jax._live_trees import holds_keras, live_tree
from bridge.jax._pytrees import is_key
from bridge.migration.trace.operations import Value
from bridge.migration.trace.program import Engine, Port, Program
from bridge.migration.trace.train_step import HIGHEST_DRAW, Draws, StepResult, held_comparison

# By the names of jax.random's inner functions.
_HELD_DRAWS = {"_bernoulli": True, "_uniform": HIGHEST_DRAW, "_normal": 0.0}
_COMPARISONS = ("lt", "le", "gt", "ge")
_SHORT_LIST = 8
_SAME_VALUES = ("convert_element_type", "broadcast_in_dim", "reshape")


class JaxStep:
    """A traced training step."""

    def __init__(self, tree: Any, train: Callable[[Any], Any]) -> None:
        if not callable(train):
            raise BridgeError(f"train= is a function that takes one step, not a {type(train).__name__}")
        self.tree = live_tree(tree)
        self.state = self.tree.present(values=False)
        self.train = train
        self.keys: dict[int, str] = {}  # of the leaves that are traced, by their positions
        for at, (leaf, record) in enumerate(zip(self.state.leaves, self.state.records, strict=True)):
            if record and (_is_array(leaf) or (type(leaf) is int and record.name.rpartition("/")[2] == "step")):
                self.keys[at] = record.key
        self._changed_numbers: dict[int, str] = {}
        self.jaxpr = self._traced()
        if self._changed_numbers:
            self.keys |= self._changed_numbers
            self.jaxpr = self._traced()
        self._lowered = cache(self._lower)

    def reads_numbers_besides(self, keys: Collection[str]) -> bool:
        return False  # what is not in its tree is a constant

    def numbers(self) -> set[float]:
        arrays = [array for array in self._lowered(False).program.constants.values() if not is_key(array)]
        lists = [np.ravel(array) for array in arrays if np.ndim(array) < 2 and np.size(array) <= _SHORT_LIST]
        return {float(number) for numbers in lists if numbers.dtype.kind in "if" for number in numbers}

    def compares_below(self) -> bool:
        return self._lowered(False).compares_below

    def run(self, values: Mapping[str, np.ndarray], keeps_below: bool) -> StepResult:
        lowering = self._lowered(keeps_below)
        given = {}
        for key, like in zip(self.keys.values(), self.jaxpr.in_avals, strict=True):
            is_narrow_float = like.dtype.name in ("bfloat16", "float16")
            given[key] = values[key].astype(np.float32 if is_narrow_float else like.dtype, copy=False)
        results = lowering.program.run(given, [], keep=())
        after = {port.label: np.asarray(results[port.value]) for port in lowering.program.outputs}
        return StepResult({**values, **after}, lowering.draws)

    def _traced(self) -> Any:
        leaves = [self.state.leaves[at] for at in self.keys]
        with jax.default_matmul_precision("highest"):
            return jax.make_jaxpr(self._flat_step)(*(jax.ShapeDtypeStruct(np.shape(x), _dtype_of(x)) for x in leaves))

    def _flat_step(self, *arrays: Any) -> list[Any]:
        """Python's numbers are settings, unless the step changes them, as it does a new DynamicScale's."""
        before = list(self.state.leaves)
        for at, array in zip(self.keys, arrays, strict=True):
            before[at] = array
        with self.tree.holding(self.state.structure.unflatten(before)) as own:
            result = self.train(own)
            is_in_place = result is None or (holds_keras(own) and not holds_keras(result))
            after = live_tree(own if is_in_place else result).present(values=False).leaves
        if len(after) != len(before) or any(np.shape(after[at]) != before[at].shape for at in self.keys):
            raise BridgeError(
                "train= must return the new state alone, with the structure of the one that it is given, "
                "or None if it updates NNX objects in place"
            )
        for at, record in enumerate(self.state.records):
            if record and type(before[at]) in (int, float) and after[at] is not before[at]:
                self._changed_numbers[at] = record.key
        return [after[at] for at in self.keys]

    def _lower(self, keeps_below: bool) -> _HeldDrawsLowering:
        program = Program(Engine("JAX", _float32_equations.put, _private.without_mesh))
        for key, like in zip(self.keys.values(), self.jaxpr.in_avals, strict=True):
            program.weights[key] = program.value(like.shape)
        lowering = _HeldDrawsLowering(program, keeps_below)
        outputs = lowering.inline(self.jaxpr, list(program.weights.values()))
        program.outputs = [Port(key, value) for key, value in zip(self.keys.values(), outputs, strict=True)]
        program.prune()
        return lowering


class _HeldDrawsLowering(JaxprLowering):
    """A lowering in which dropout keeps everything, and noise is zero."""

    def __init__(self, program: Program, keeps_below: bool) -> None:
        super().__init__(program)
        self.keeps_below = keeps_below
        self.compares_below = False
        self.draws = Draws()
        self._uniforms: set[Value] = set()

    def _equation(self, equation: Any, inputs: list[Value]) -> Sequence[Value]:
        primitive = equation.primitive.name
        if primitive in ("jit", "pjit") and equation.params.get("name") in _HELD_DRAWS:
            return [self._draw(equation, inputs)]
        is_draw = [value in self._uniforms for value in inputs]
        if primitive in _COMPARISONS and any(is_draw) and inputs[is_draw[0]] in self.program.scalars:
            is_below = (primitive in ("lt", "le")) == is_draw[0]
            answer, rate = held_comparison(is_below, self.program.scalars[inputs[is_draw[0]]], self.keeps_below)
            self.compares_below |= is_below
            self.draws.rates |= {rate} - {0}
            return [self._full(equation, answer)]
        outputs = super()._equation(equation, inputs)
        if primitive in _SAME_VALUES and is_draw[0]:
            self._uniforms.update(outputs)
        return outputs

    def _draw(self, equation: Any, inputs: list[Value]) -> Value:
        name = equation.params["name"]
        held = _HELD_DRAWS[name]
        numbers = [self.program.scalars[value] for value in inputs[1:] if value in self.program.scalars]
        if name == "_bernoulli" and numbers and numbers[0] < 1:
            self.draws.rates.add(round(1 - numbers[0], 4))
        if name == "_uniform" and len(numbers) == 2:
            held = numbers[0] + held * (numbers[1] - numbers[0])
        self.draws.has_noise |= name == "_normal"
        if name != "_normal" and not (name == "_bernoulli" and numbers == [1]):
            self.draws.shapes.append(equation.outvars[0].aval.shape)
        draw = self._full(equation, held)
        if name == "_uniform" and numbers == [0, 1]:
            self._uniforms.add(draw)
        return draw

    def _full(self, equation: Any, number: float) -> Value:
        like = equation.outvars[0].aval
        dtype = bool if like.dtype == bool else np.result_type(np.float32, like.dtype)
        return self.program.constant(_float32_equations.put(np.full(like.shape, number, dtype)))


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUT"
    return isinstance(leaf, jax.Array) and not is_key(leaf)


def _dtype_of(leaf: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(getattr(leaf, "dtype", type(leaf)))
