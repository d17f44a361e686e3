"""Every use of TensorFlow's private API, and all that differs between its releases.

tests/tf/test_private.py fails when one of them moves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import tensorflow as tf
from tensorflow.experimental import dtensor
from tensorflow.python.distribute.sharded_variable import ShardedVariableMixin
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_registry
from tensorflow.python.saved_model import nested_structure_coder, registration
from tensorflow.python.util import nest

from bridge.core.errors import BridgeError
from bridge.core.tensor import TensorRecord
from bridge.formats.tensorflow.protobufs import DTYPE_NUMBERS
from bridge.hosts.channel import Runtime

Trackable = tf.__internal__.tracking.Trackable
AutoTrackable = tf.__internal__.tracking.AutoTrackable

_MATHEMATICAL_FAMILIES = (
    "array audio bitwise ctc image linalg list manip math nn parsing ragged_array ragged_conversion ragged_math random "
    "rnn set sparse special_math spectral stateless_random string"
)
_ATTRIBUTE_FIELDS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "string": ("s", bytes),
    "int": ("i", int),
    "float": ("f", float),
    "bool": ("b", bool),
    "type": ("type", int),
    "shape": ("shape", tf.TensorShape),
    "tensor": ("tensor", lambda tensor: tensor),
    "func": ("func", lambda function: function.name),
}


def root_and_children(root: Any) -> tuple[Any, dict[str, Any]]:
    """`Checkpoint(model, optimizer=o)` stands for `model`, with `o` attached to it from outside."""
    view = (
        root._saver._graph_view
        if isinstance(root, tf.train.Checkpoint)
        else tf.__internal__.tracking.ObjectGraphView(root)
    )
    return view.root, {child.name: child.ref for child in view.list_children(view.root)}


def runtime() -> Runtime | None:
    """The key-value store of TF's coordination service, among DTensor's clients or a strategy's mirrored workers."""
    current = context.context()
    store = (current.set_config_key_value, current.get_config_key_value, current.delete_config_key_value)
    if dtensor.num_clients() > 1:
        return Runtime(dtensor.client_id(), dtensor.num_clients(), *store)
    server = current._collective_ops_server_def
    if server is None or current.coordination_service is None:
        return None
    workers: list[tuple[str, int]] = []
    for job in current.coordination_service.coordinated_job_list:
        workers += [(job.name, task) for task in range(job.num_tasks)]
    own = (server.job_name, server.task_index)
    if len(workers) < 2 or own not in workers:
        return None
    return Runtime(workers.index(own), len(workers), *store, is_mirrored=True)


def require_dtype(tensor: TensorRecord) -> None:
    try:
        tf.as_dtype(DTYPE_NUMBERS[tensor.source.dtype])
    except TypeError:
        raise BridgeError(
            f"tensor {tensor.name!r} is {tensor.signature}, and TensorFlow {tf.__version__} has no such dtype. "
            "Upgrade tensorflow, or leave the tensor out with exclude="
        ) from None


def tracked(value: Any) -> Any:
    return tf.__internal__.tracking.wrap(value)


def parts_of(variable: Any) -> list[Any]:
    """The plain variables inside a sharded, a mirrored or an autocast one."""
    held = getattr(variable, "__dict__", {})
    inner = held.get("_variables") or held.get("_values") or ([held["_variable"]] if "_variable" in held else [])
    return [part for given in inner for part in parts_of(given)] or [variable]


def is_sharded_variable(obj: Any) -> bool:
    return isinstance(obj, ShardedVariableMixin)


def packed_handles(variable: Any) -> list[Any]:
    """Under TPUStrategy, a function captures one handle for all the copies of a variable."""
    packed = getattr(variable, "_packed_var", None)
    return [] if packed is None else [packed.packed_handle]


def has_registered_saver(obj: Any) -> bool:
    return registration.get_registered_saver_name(obj) is not None


def saves_itself(obj: Any) -> bool:
    """Whether an object that is not a variable has state of its own: a table, an iterator, Python state."""
    if type(obj)._serialize_to_tensors is not Trackable._serialize_to_tensors:
        return True
    return has_registered_saver(obj) or bool(obj._gather_saveables_for_checkpoint())


def is_function(value: Any) -> bool:
    return callable(value) and issubclass(type(value), tf.__internal__.function.Function)


def traces_of(function: Any) -> list[Any]:
    """The concrete functions that a `tf.function` has made so far."""
    return list(function._function_cache.values())


def forget_traces(function: Any) -> None:
    function._function_cache.clear()


@contextmanager
def without_new_traces(function: Any) -> Iterator[None]:
    """A trace that it kept would fix its Python values sooner than its user's first call does."""
    changed = [function]
    wrapper = function.python_function
    while hasattr(wrapper, "_tf_decorator"):  # AutoGraph puts one more around a method at each trace
        changed += [wrapper, wrapper._tf_decorator]
        wrapper = wrapper._tf_decorator.decorated_target
    states = [dict(vars(obj)) for obj in changed]
    cache = function._function_cache
    before = set(cache._primary)
    try:
        yield
    finally:
        for scope, function_type in set(cache._primary) - before:
            cache.delete(function_type, scope)
        for obj, state in zip(changed, states, strict=True):
            vars(obj).update(state)


def untraced_copy(function: Any) -> Any:
    return tf.function(function.python_function, autograph=function._autograph)


def name_of(function: Any) -> str:
    return str(getattr(function.python_function, "__name__", "function"))  # as TF calls a partial


def required_arguments(function: Any) -> list[str]:
    parameters = function._function_type.parameters.values()
    return [given.name for given in parameters if not given.optional and given.kind <= given.POSITIONAL_OR_KEYWORD]


def takes_defaults(function: Any, trace: Any) -> bool:
    """Whether it was traced for nothing but tensors, and the Python values that it takes if it is given none."""
    defaults = [False, *nest.flatten(function._default_values)]
    given = [leaf for leaf in nest.flatten(trace.structured_input_signature) if not isinstance(leaf, tf.TypeSpec)]
    return all(any(leaf is default for default in defaults) for leaf in given)


def leaves_with_paths(nested: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """In the order of `tf.nest.flatten`."""
    return list(nest.flatten_with_tuple_paths(nested))


def decoded(structure: Any) -> Any:
    """The nest of specs and Python values that a SavedModel records for a function's arguments or results."""
    return nested_structure_coder.decode_proto(structure)


@cache
def op_definition(op: str) -> Any:
    return op_def_registry.get(op)


@cache
def is_mathematical(op: str) -> bool:
    """Whether TF defines it among its operations on values, unlike those on files, queues, datasets or Python."""
    modules = [f"gen_{family}_ops" for family in _MATHEMATICAL_FAMILIES.split()] + ["gen_stateless_random_ops_v2"]
    return any(hasattr(import_module(f"tensorflow.python.ops.{module}"), op) for module in modules)


def attributes_of(node: Any) -> dict[str, Any]:
    """A node's attributes as eager execution takes them, with the defaults that it leaves out."""
    attributes = {}
    for declared in op_definition(node.op).attr:
        stored = node.attr.get(declared.name, declared.default_value)
        kind = declared.type.removeprefix("list(").removesuffix(")")
        field, convert = _ATTRIBUTE_FIELDS[kind]
        if kind == declared.type:
            attributes[declared.name] = convert(getattr(stored, field))
        else:
            attributes[declared.name] = [convert(item) for item in getattr(stored.list, field)]
    return attributes


def kernel(op: str, attributes: Mapping[str, Any], outputs: int) -> Callable[..., Sequence[Any]]:
    """Runs one operation eagerly."""
    flat = tuple(item for pair in attributes.items() for item in pair)
    return lambda *tensors: execute.execute(op.encode(), outputs, list(tensors), flat, context.context())


def schedule_of(optimizer: Any) -> Any:
    """A Keras optimizer's learning rate, if that is a function of the step."""
    rate = getattr(optimizer, "_learning_rate", None)
    if rate is None:
        rate = getattr(optimizer, "_hyper", {}).get("learning_rate")
    return rate if callable(rate) and hasattr(rate, "get_config") else None


def drop_defaults(node: Any) -> None:
    for declared in getattr(op_def_registry.get(node.op), "attr", ()):
        if declared.HasField("default_value") and node.attr.get(declared.name) == declared.default_value:
            del node.attr[declared.name]
