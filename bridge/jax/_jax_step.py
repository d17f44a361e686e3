"""`train=` in JAX: the step's jaxpr as a program, with its random draws held still."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from bridge.core.errors import BridgeError
from bridge.jax import _float32_equations, _private
from bridge.jax._jaxprs import JaxprLowering
from bridge.jax._live_trees import holds_keras
from bridge.jax._pytrees import is_key, present
from bridge.migration.trace.operations import Value
from bridge.migration.trace.program import Engine, Port, Program
from bridge.migration.trace.train_step import HIGHEST_DRAW, StepResult

# By the names of jax.random's inner functions.
_HELD_DRAWS = {"_bernoulli": True, "_uniform": HIGHEST_DRAW, "_normal": 0.0}


class JaxStep:
    """A traced training step."""

    def __init__(self, tree: Any, train: Callable[[Any], Any]) -> None:
        if not callable(train):
            raise BridgeError(f"train= is a function that takes one step, not a {type(train).__name__}")
        if holds_keras(tree):
            raise BridgeError("train= takes a pytree or an NNX model, and not Keras on the JAX backend")
        state = present(tree, values=False)
        keys = {
            at: record.key
            for at, record in enumerate(state.records)
            if record and _changes(state.leaves[at], record.name)
        }

        def flat_step(*arrays: Any) -> list[Any]:
            given = dict(zip(keys, arrays, strict=True))
            own = state.structure.unflatten([given.get(at, leaf) for at, leaf in enumerate(state.leaves)])
            result = train(own)
            leaves = jax.tree.leaves(_private.with_nnx_models_opened(own if result is None else result))
            if len(leaves) != len(state.leaves) or any(np.shape(leaves[at]) != given[at].shape for at in keys):
                raise BridgeError(
                    "train= must return the new state alone, with the structure of the one that it is given"
                )
            return [leaves[at] for at in keys]

        shapes = [jax.ShapeDtypeStruct(np.shape(state.leaves[at]), _dtype_of(state.leaves[at])) for at in keys]
        with jax.default_matmul_precision("highest"):
            jaxpr = jax.make_jaxpr(flat_step)(*shapes)
        self.program = Program(Engine("JAX", _float32_equations.put, _private.without_mesh))
        self.program.weights = {
            key: self.program.value(like.shape) for key, like in zip(keys.values(), shapes, strict=True)
        }
        self.dtypes = {key: like.dtype for key, like in zip(keys.values(), shapes, strict=True)}
        lowering = _HeldDrawsLowering(self.program)
        outputs = lowering.inline(jaxpr, list(self.program.weights.values()))
        self.program.outputs = [Port(key, value) for key, value in zip(keys.values(), outputs, strict=True)]
        self.program.prune()
        self.dropout_rates = frozenset(lowering.dropout_rates)

    def run(self, values: Mapping[str, np.ndarray]) -> StepResult:
        given = {}
        for key in self.program.weights:
            is_narrow_float = self.dtypes[key].name in ("bfloat16", "float16")
            given[key] = values[key].astype(np.float32 if is_narrow_float else self.dtypes[key], copy=False)
        results = self.program.run(given, [], keep=())
        after = {port.label: np.asarray(results[port.value]) for port in self.program.outputs}
        return StepResult({**values, **after}, self.dropout_rates)


class _HeldDrawsLowering(JaxprLowering):
    """A lowering in which dropout keeps everything, and noise is zero."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.dropout_rates: set[float] = set()

    def _equation(self, equation: Any, inputs: list[Value]) -> Sequence[Value]:
        name = equation.params.get("name") if equation.primitive.name in ("jit", "pjit") else None
        if name not in _HELD_DRAWS:
            return super()._equation(equation, inputs)
        held = _HELD_DRAWS[name]
        numbers = [self.program.scalars[value] for value in inputs[1:] if value in self.program.scalars]
        if name == "_bernoulli" and numbers and numbers[0] < 1:
            self.dropout_rates.add(round(1 - numbers[0], 4))
        if name == "_uniform" and len(numbers) == 2:
            held = numbers[0] + held * (numbers[1] - numbers[0])
        like = equation.outvars[0].aval
        array = np.full(like.shape, held, bool if name == "_bernoulli" else np.result_type(np.float32, like.dtype))
        return [self.program.constant(_float32_equations.put(array))]


def _changes(leaf: Any, name: str) -> bool:
    """Python's numbers are settings, except for the step of a new TrainState."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUT"
    if isinstance(leaf, jax.Array):
        return not is_key(leaf)
    return type(leaf) is int and name.rpartition("/")[2] == "step"


def _dtype_of(leaf: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(getattr(leaf, "dtype", int))
