"""`bridge.jax.trace`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import BridgeError
from bridge.jax import _float32_equations, _host_copies, _private
from bridge.jax._jax_step import JaxStep
from bridge.jax._jaxprs import JaxprLowering
from bridge.jax._live_trees import live_tree
from bridge.jax._pytrees import is_key
from bridge.migration.trace import low_rank
from bridge.migration.trace.program import Engine, Port, Program
from bridge.migration.trace.traces import Trace, TraceRecord


def trace(
    tree: Any, *inputs: Any, call: Callable[..., Any] | None = None, train: Callable[[Any], Any] | None = None
) -> Trace:
    """Records what a JAX model computes, for `bridge.suggest` and `bridge.check`. The model is not changed.

    Args:
        tree: What `bridge.jax.save` takes: parameters, a TrainState, an NNX, Equinox or Keras model. It may be
            abstract.
        *inputs: Arrays or nests of them, real or abstract. Anything else is passed on as it is.
        call: `call(tree, *inputs)` runs the model, in inference mode. By default, `tree(*inputs)`.
        train: `train(tree)` returns the tree after one training step on a fixed batch, or None if it updates NNX
            objects in place. It is only traced, and is run on copies.

    Returns:
        The trace.

    Example:
        >>> params = {"dense": {"kernel": np.ones((4, 2), np.float32)}}
        >>> bridge.jax.trace(params, np.ones((1, 4), np.float32), call=lambda p, x: x @ p["dense"]["kernel"])
        <Trace: 1 layer in JAX>
    """
    if call is None and not callable(tree):
        raise BridgeError(f"a {type(tree).__name__} cannot be called. Say how to run it: call=lambda tree, x: ...")
    unpacked = live_tree(tree)
    state = unpacked.present(values=False)
    labelled, input_structure = jax.tree_util.tree_flatten_with_path(inputs)
    leaves = [*state.leaves, *(leaf for _, leaf in labelled)]
    traced = [
        position
        for position, leaf in enumerate(leaves)
        if _is_traced(leaf) and not (position < len(state.leaves) and _is_count(leaf))
    ]

    def flat_call(*arrays: Any) -> Any:
        given = dict(zip(traced, arrays, strict=True))
        filled = [given.get(position, leaf) for position, leaf in enumerate(leaves)]
        arguments = jax.tree.unflatten(input_structure, filled[len(state.leaves) :])
        with unpacked.holding(state.structure.unflatten(filled[: len(state.leaves)])) as own:
            return own(*arguments) if call is None else call(own, *arguments)

    # The highest precision, since by default an accelerator multiplies float32 as if it were narrower.
    with jax.default_matmul_precision("highest"):
        jaxpr, result = jax.make_jaxpr(flat_call, return_shape=True)(*(_abstract(leaves[at]) for at in traced))
    program = Program(Engine("JAX", _float32_equations.put, _private.without_mesh))
    arguments = []
    for position in traced:
        arguments.append(value := program.value(tuple(leaves[position].shape)))
        if position >= len(state.leaves):
            program.inputs.append(Port(_private.path_text(labelled[position - len(state.leaves)][0]), value))
        elif record := state.records[position]:
            program.weights[record.key] = value
    outputs = JaxprLowering(program).inline(jaxpr, arguments)
    paths = (path for path, _ in jax.tree_util.tree_leaves_with_path(result))
    program.outputs = [Port(_private.path_text(path), value) for path, value in zip(paths, outputs, strict=True)]
    low_rank.separate(program)
    program.prune()
    has_values = not any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in state.leaves)
    arrays = [leaves[position] for position in traced if position >= len(state.leaves)]
    can_run = has_values and not any(isinstance(array, jax.ShapeDtypeStruct) for array in arrays)
    copies = _host_copies.gathered(arrays) if can_run else None

    def present(naming: Naming) -> CheckpointRecord:
        return live_tree(tree).present(has_values, naming).checkpoint

    def retrace(others: Sequence[np.ndarray]) -> Trace:
        remaining = iter(others)
        filled = [next(remaining) if _is_traced(leaf) else leaf for _, leaf in labelled]
        return trace(tree, *jax.tree.unflatten(input_structure, filled), call=call)

    step = JaxStep(tree, train) if train is not None and has_values else None
    return Trace(TraceRecord(program, copies, tree, present, retrace, step))


def _is_traced(leaf: Any) -> bool:
    """A real PRNG key, a Python number and a function stay what they are."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return True
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUT"
    if hasattr(leaf, "numpy") and not callable(leaf):
        raise BridgeError(f"JAX cannot trace a {type(leaf).__name__}. Pass NumPy or JAX arrays")
    return isinstance(leaf, jax.Array) and not is_key(leaf)


def _is_count(leaf: Any) -> bool:
    """A counter or a flag in a model's state is no weight."""
    return not isinstance(leaf, jax.ShapeDtypeStruct) and leaf.shape == () and leaf.dtype.kind in "iub"


def _abstract(leaf: Any) -> jax.ShapeDtypeStruct:
    dtype = leaf.dtype if is_key(leaf) else jax.dtypes.canonicalize_dtype(leaf.dtype)
    return jax.ShapeDtypeStruct(leaf.shape, dtype)
