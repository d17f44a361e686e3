"""What JAX's releases spell differently. Nothing here needs TensorFlow, so any release can be tried at little cost."""

import collections
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bridge
from tests.jax_releases import P, set_mesh, use_cpu_devices
from tests.support import assert_same, random_bits

use_cpu_devices(8)
W = random_bits((16, 8))


def mesh_of(rows):
    return jax.sharding.Mesh(np.array(jax.devices()).reshape(rows, -1), ("x", "y"))


@pytest.fixture
def saved(tmp_path):
    bridge.jax.save(tmp_path / "c", {"w": jax.device_put(W, jax.NamedSharding(mesh_of(4), P("x", "y")))})
    return tmp_path / "c"


def test_every_level_of_a_tree_is_named(tmp_path):
    pair = collections.namedtuple("Pair", "first second")(jnp.zeros(1), None)
    bridge.jax.save(tmp_path / "c", {"a": [{"only": jnp.ones(2)}, pair]})
    assert list(bridge.open(tmp_path / "c")) == ["a/0/only", "a/1/first"]


def test_the_active_mesh_takes_the_saved_layout_and_stays_active(saved):
    with set_mesh(mesh_of(2)):
        for _ in range(2):
            array = bridge.jax.load(saved)["w"]
            assert array.sharding == jax.NamedSharding(mesh_of(2), P("x", "y"))
    assert_same(array, W)
    assert bridge.jax.load(saved)["w"].sharding.mesh == mesh_of(4)


def test_an_abstract_mesh_gets_devices(saved):
    abstract = getattr(mesh_of(2), "abstract_mesh", None) or jax.sharding.AbstractMesh(mesh_of(2).shape_tuple)
    like = {"w": jax.ShapeDtypeStruct(W.shape, W.dtype, sharding=jax.NamedSharding(abstract, P("y")))}
    array = bridge.jax.load(saved, like=like)["w"]
    assert array.sharding == jax.NamedSharding(mesh_of(2), P("y"))
    assert_same(array, W)


def test_only_an_array_that_was_placed_ties_its_value_to_a_device(saved):
    elsewhere = jax.device_put(jnp.zeros(8), jax.devices()[3])
    free = bridge.jax.load(saved, like={"w": jnp.zeros(W.shape)})["w"]
    assert (free + elsewhere).devices() == elsewhere.devices()
    tied = bridge.jax.load(saved, like={"w": jax.device_put(W, jax.devices()[5])})["w"]
    assert tied.devices() == {jax.devices()[5]}


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_a_key_is_stored_under_the_name_that_every_release_knows(impl, tmp_path):
    key = jax.random.key(3, impl=impl)
    bridge.jax.save(tmp_path / "c", {"key": key})
    assert json.dumps(impl) in (tmp_path / "c/array_metadatas/process_0").read_text()
    assert bridge.jax.load(tmp_path / "c")["key"] == key


def scanned(stack, x):
    x = jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh_of(2), P("x")))
    return jax.lax.scan(jax.checkpoint(lambda x, w: (jax.nn.gelu(x @ w), None)), x, stack["w"])[0]


def unrolled(layers, x):
    for name in "cab":
        x = jax.nn.gelu(jnp.einsum("bi,oi->bo", x, layers[name]))
    return x


def test_a_scanned_model_is_traced_under_its_mesh():
    random = np.random.default_rng(0)
    x, w = random.normal(size=(2, 4)).astype("f4"), random.normal(size=(3, 4, 4)).astype("f4")
    layers = {name: np.ones((4, 4), "f4") for name in "abc"}
    with set_mesh(mesh_of(2)):
        stack = {"w": jax.device_put(w, jax.NamedSharding(mesh_of(2), P(None, "y")))}
        old, new = bridge.jax.trace(stack, x, call=scanned), bridge.jax.trace(layers, x, call=unrolled)
        rules = bridge.suggest(old, like=new)
    assert rules.check.ok
    moved = bridge.jax.load(old, like=layers, rules=rules)
    assert_same(np.stack([moved[name].T for name in "cab"]), w)
