"""Every use of JAX's private API, and all that differs between its releases. `make matrix` fails when one moves."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
from jax._src import config, distributed
from jax._src import mesh as meshes
from jax.sharding import Sharding

from bridge.core import dtypes
from bridge.core.errors import BridgeError
from bridge.core.tensor import TensorRecord
from bridge.hosts.channel import Runtime

_RELEASE = jax.__version_info__
_KEY_IMPLS_BY_TAG = {"fry": "threefry2x32", "urbg": "unsafe_rbg"}

if _RELEASE < (0, 4, 34):
    raise BridgeError(f"bridge.jax needs JAX 0.4.34 or later, and {jax.__version__} is installed. Upgrade jax")


def runtime() -> Runtime | None:
    """The key-value store of `jax.distributed`, if there are several processes."""
    client = distributed.global_state.client
    if client is None or jax.process_count() == 1:
        return None
    store = (client.key_value_set, client.blocking_key_value_get, client.key_value_delete)
    return Runtime(jax.process_index(), jax.process_count(), *store)


def active_mesh() -> jax.sharding.Mesh | None:
    """The mesh of `jax.set_mesh` or, in releases before that function, of `use_mesh` or `with mesh`."""
    mesh = jax.sharding.get_mesh() if hasattr(jax.sharding, "get_mesh") else _mesh_in_context()
    if not mesh and not hasattr(jax, "set_mesh"):
        mesh = meshes.thread_resources.env.physical_mesh
    return mesh if mesh and not mesh.empty else None


def _mesh_in_context() -> Any:
    return meshes.get_concrete_mesh() if hasattr(meshes, "get_concrete_mesh") else None


@contextmanager
def without_mesh() -> Iterator[None]:
    """Lets arrays be made and computed on one device, whichever mesh the caller has set."""
    with ExitStack() as restoring:
        if _RELEASE >= (0, 10, 2):
            restoring.enter_context(jax.set_mesh(None))
        elif _mesh_in_context():
            no_abstract_mesh = getattr(meshes, "empty_abstract_mesh", ())
            settings = {config.device_context: None, config.abstract_mesh_context_manager: no_abstract_mesh}
            for setting, nothing in settings.items():
                restoring.callback(setting.set_local, setting.swap_local(nothing))
        yield


def on_devices(abstract: jax.sharding.AbstractMesh, devices: Any) -> jax.sharding.Mesh:
    types = {"axis_types": abstract.axis_types} if hasattr(jax.sharding, "AxisType") else {}
    return jax.sharding.Mesh(devices.reshape(tuple(abstract.shape.values())), abstract.axis_names, **types)


def is_committed(leaf: Any) -> bool:
    """Whether somebody chose the devices of an array. True of an abstract one."""
    return bool(getattr(leaf, "committed" if hasattr(leaf, "committed") else "_committed", True))


def with_device_layout_of(array: jax.Array, target: Any) -> jax.Array:
    """The array, with its elements in the order that `target` has in memory. Before JAX 0.6.2 the names differ."""
    whole, part = ("format", "layout") if hasattr(array, "format") else ("layout", "device_local_layout")
    wanted = getattr(target, whole, None)
    if not hasattr(getattr(wanted, part, None), "major_to_minor") or wanted == getattr(array, whole):
        return array
    moved: jax.Array = jax.device_put(array, wanted)
    return moved


def require_dtype(tensor: TensorRecord) -> None:
    if tensor.source.dtype in dtypes.EXTENDED and not hasattr(jax.numpy, tensor.dtype.name):
        raise BridgeError(
            f"tensor {tensor.name!r} is {tensor.signature}, and JAX {jax.__version__} has no such dtype. "
            "Upgrade jax, or leave the tensor out with exclude="
        )


def assembled(shape: tuple[int, ...], dtype: Any, sharding: Sharding, parts: Sequence[Any]) -> jax.Array:
    if parts:
        return jax.make_array_from_single_device_arrays(shape, sharding, parts)
    # Only JAX 0.5.3 and later have arrays of which a process holds nothing, and they must be told the dtype.
    return jax.make_array_from_single_device_arrays(shape, sharding, parts, dtype=dtype)


def key_impl_name(impl: object) -> str:
    """JAX 0.4.34 prints a short tag, and Orbax stores that, but no release makes a key from one."""
    return _KEY_IMPLS_BY_TAG.get(str(impl), str(impl))


def with_nnx_models_opened(pytree: Any) -> Any:
    """Before Flax 0.11, an NNX model or optimizer is one leaf."""
    if "flax.nnx" not in sys.modules or not any(map(_is_nnx_model, jax.tree.leaves(pytree))):
        return pytree
    return jax.tree.map(lambda leaf: _SplitModel(leaf) if _is_nnx_model(leaf) else leaf, pytree)


def _is_nnx_model(leaf: Any) -> bool:
    return any(c.__module__.startswith("flax.nnx.") and c.__name__ in ("Module", "Object") for c in type(leaf).__mro__)


@jax.tree_util.register_pytree_with_keys_class
class _SplitModel:
    """Flattens as the model's state does, and unflattens to a new model."""

    def __init__(self, model: Any) -> None:
        self.graph, self.state = sys.modules["flax.nnx"].split(model)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        children, outline = jax.tree_util.tree_flatten_with_path(self.state, lambda child: child is not self.state)
        return [(path[0], child) for path, child in children], (self.graph, outline)

    @staticmethod
    def tree_unflatten(rest: Any, children: Any) -> Any:
        graph, outline = rest
        return sys.modules["flax.nnx"].merge(graph, outline.unflatten(children))


def bind(primitive: Any, parameters: Mapping[str, Any], *arrays: Any) -> Any:
    """It waits for the result, or JAX would hold the memory of many operations at once."""
    prepared = primitive.get_bind_params(dict(parameters))
    functions, keywords = prepared if isinstance(prepared, tuple) else ((), prepared)
    return jax.block_until_ready(primitive.bind(*functions, *arrays, **keywords))


def expanded(equation: Any) -> Any:
    """The jaxpr that one of JAX's higher-level primitives stands for."""
    operands = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in equation.invars]
    return jax.make_jaxpr(lambda *arrays: equation.primitive.to_lojax(*arrays, **equation.params))(*operands)


def scan_counts(parameters: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's inputs are constant, and how many are carried."""
    if "num_consts" in parameters:
        return parameters["num_consts"], parameters["num_carry"]
    constants, carry, _ = parameters["ft_in"].unpack()
    return len(constants), len(carry)


def path_text(path: Sequence[Any]) -> str:
    """What `keystr(path, simple=True, separator="/")` gives from JAX 0.5.1 on."""
    fields = ("key", "idx", "name")
    return "/".join(str(next((getattr(key, f) for f in fields if hasattr(key, f)), key)) for key in path)
