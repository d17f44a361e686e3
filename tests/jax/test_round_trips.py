import collections

import flax.linen as nn
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import bridge
from tests.frameworks import GRAPH, jax, orbax_restore, orbax_save, tf, tf_values, variables_like
from tests.jax_releases import needs_jax
from tests.support import assert_same, random_bits

DTYPES = ["float32", "float64", "float16", "bfloat16", "int8", "int64", "uint32", "bool", "complex64", "float8_e4m3fn"]
arrays = st.builds(
    random_bits,
    hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3),
    st.sampled_from(DTYPES),
    st.integers(0, 9),
)
keys = st.sampled_from(
    ["a", "b", "a.b", "a/b", "..", ".", "", "0", "1", "é", "%", "a%2Eb", "c", "zarr.json", ".ATTRIBUTES", "value"]
)
others = st.one_of(
    st.none(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False),
    st.booleans(),
    st.text(max_size=3),
    st.binary(max_size=3),
)


def trees(leaves, integer_keys=True):
    def containers(children):
        by_integer = st.dictionaries(st.integers(-1, 2), children, max_size=2) if integer_keys else st.nothing()
        lists = st.lists(children, max_size=3)
        return st.one_of(st.dictionaries(keys, children, max_size=4), by_integer, lists, lists.map(tuple))

    return st.recursive(leaves, containers, max_leaves=10)


def assert_same_tree(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        if isinstance(b, np.ndarray | jax.Array):
            assert_same(a, b)
        else:
            assert type(a) is type(b) and repr(a) == repr(b)


@pytest.mark.parametrize("to", ["orbax", "tf"])
@given(tree=trees(arrays | others))
def test_any_tree_keeps_its_structure_and_types(to, tmp_path_factory, tree):
    folder = tmp_path_factory.mktemp("tree")
    bridge.jax.save(folder / "a", tree, to=to)
    bridge.convert(folder / "a", folder / "b", to="tf" if to == "orbax" else "orbax")
    assert_same_tree(bridge.jax.load(folder / "b"), tree)
    assert_same_tree(bridge.open(folder / "a").tree(), tree)
    if tree is not None:
        assert_same_tree(bridge.jax.load(folder / "a", like=tree), tree)


@given(st.dictionaries(keys, trees(arrays), min_size=1, max_size=4))
def test_stock_orbax_gets_every_leaf(tmp_path_factory, tree):
    path = tmp_path_factory.mktemp("tree") / "s"
    bridge.jax.save(path, tree)

    def contents(found):
        return sorted((leaf.dtype.name, leaf.shape, leaf.tobytes()) for leaf in jax.tree.leaves(found))

    assert contents(orbax_restore(path)) == contents(tree)


@given(
    st.dictionaries(st.sampled_from(["model", "opt"]), trees(arrays, integer_keys=False), min_size=1),
    st.sampled_from(["read", "restore"]),
)
def test_stock_tf_consumes_any_tree(tmp_path_factory, tree, method):
    tree = {"w": np.ones(2), "rest": tree}
    prefix = str(tmp_path_factory.mktemp("tree") / "c")
    bridge.jax.save(prefix, tree, to="tf")
    variables = variables_like(tree)
    leaves = jax.tree.leaves(variables)
    getattr(tf.train.Checkpoint(**variables), method)(prefix).assert_consumed()
    for variable, want in zip(leaves, jax.tree.leaves(tree), strict=True):
        assert_same(variable.numpy(), want)
    assert len(tf_values(prefix).keys() - {GRAPH}) == len(leaves)


@pytest.mark.parametrize("to", ["orbax", "tf"])
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_typed_keys(to, impl, tmp_path):
    tree = {"keys": jax.random.split(jax.random.key(3, impl=impl), 2)}
    bridge.jax.save(tmp_path / "c", tree, to=to)
    for like in (None, tree, jax.eval_shape(lambda: tree)):
        assert (bridge.jax.load(tmp_path / "c", like=like)["keys"] == tree["keys"]).all()


def test_64_bit_values_are_never_cut_down(tmp_path):
    bridge.jax.save(tmp_path / "c", {"big": np.int64([2**40 + 5]), "small": np.int64([5])})
    assert bridge.jax.load(tmp_path / "c")["big"].tolist() == [2**40 + 5]
    like = {"big": jax.ShapeDtypeStruct((1,), np.int64), "small": jax.ShapeDtypeStruct((1,), np.int32)}
    loaded = bridge.jax.load(tmp_path / "c", like=like)
    assert loaded["big"].tolist() == [2**40 + 5] and loaded["small"].dtype == np.int32
    with pytest.raises(bridge.MismatchError, match="big.*does not fit int32"):
        bridge.jax.load(tmp_path / "c", like=like | {"big": like["small"]})


def train_state(seed):
    model = nn.Dense(3)
    params = model.init(jax.random.key(seed), np.ones((1, 2)))["params"]
    return TrainState.create(apply_fn=None, params=params, tx=OPTIMIZER)


OPTIMIZER = optax.adamw(0.1)


@pytest.mark.parametrize("to", ["orbax", "tf"])
def test_train_state_real_or_abstract(to, tmp_path):
    state = train_state(0)
    state = state.apply_gradients(grads=state.params)
    bridge.jax.save(tmp_path / "c", state, to=to)
    assert_same_tree(bridge.jax.load(tmp_path / "c", like=train_state(1)), state)
    loaded = bridge.jax.load(tmp_path / "c", like=jax.eval_shape(lambda: train_state(1)))
    assert loaded.step == 1 and loaded.step.dtype == np.int32
    assert_same_tree(loaded.opt_state, state.opt_state)
    if to == "orbax":
        assert_same_tree(orbax_restore(tmp_path / "c", train_state(1)), state)


@needs_jax(0, 6)  # the Orbax of an older one cannot save a key
def test_nnx_state_with_either_writer(tmp_path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag behind the newest JAX

    def model(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    state = nnx.state(model(0))
    bridge.jax.save(tmp_path / "ours", state)
    assert "layers/0/kernel" in list(bridge.open(tmp_path / "ours"))
    abstract = nnx.state(nnx.eval_shape(lambda: model(1)))
    for loaded in (
        bridge.jax.load(tmp_path / "ours", like=abstract),
        bridge.jax.load(orbax_save(tmp_path / "theirs", state), like=abstract),
        orbax_restore(tmp_path / "ours", nnx.state(model(1))),
    ):
        assert jax.tree.structure(loaded) == jax.tree.structure(state)
        assert all((a == b).all() for a, b in zip(jax.tree.leaves(loaded), jax.tree.leaves(state)))


def test_a_namedtuple_restores_in_tf(tmp_path):
    Pair = collections.namedtuple("Pair", "a b")
    bridge.jax.save(tmp_path / "c", {"p": Pair(np.float32(1), np.float32(2))}, to="tf")
    pair = Pair(tf.Variable(0.0), tf.Variable(0.0))
    tf.train.Checkpoint(p=pair).restore(str(tmp_path / "c")).assert_consumed()
    assert pair.b.numpy() == 2


def test_a_mismatch_lists_every_problem(tmp_path):
    bridge.jax.save(
        tmp_path / "c",
        {"head": np.ones((2, 5), "f4"), "stem_conv": np.ones(2, "f4"), "ok": np.ones(1), "half": np.ones(1, "f2")},
    )
    like = {"head": np.zeros((2, 3), "f4"), "stem": np.zeros(2, "f4"), "ok": np.zeros(1), "half": np.zeros(1, "f4")}
    with pytest.raises(bridge.MismatchError, match="4 problems, nothing was restored") as caught:
        bridge.jax.load(tmp_path / "c", like=like)
    problems = dict(caught.value.problems)
    assert "float32[2,3], checkpoint float32[2,5]" in problems["head"] and "cast=True" in problems["half"]
    assert "closest: stem_conv" in problems["stem"] and "not in the target" in problems["stem_conv"]
    with pytest.warns(bridge.BridgeWarning, match="stem +not in the checkpoint"):
        loaded = bridge.jax.load(tmp_path / "c", like=like, partial=True, cast=True, resize=True)
    assert loaded["stem"] is like["stem"] and loaded["head"].sum() == 6
    with pytest.raises(bridge.MismatchError, match="nothing matched"):
        bridge.jax.load(tmp_path / "c", like={"other": np.zeros(1)}, partial=True)


@pytest.mark.parametrize("leaf", [object(), 2**70, jax.ShapeDtypeStruct((1,), "f4"), np.array([{}]), {1.5: 1}])
def test_what_cannot_be_saved_is_named(leaf, tmp_path):
    with pytest.raises(bridge.BridgeError, match="culprit"):
        bridge.jax.save(tmp_path / "c", {"culprit": leaf})
    assert not list(tmp_path.iterdir())


def test_functions_are_skipped_and_pass_through(tmp_path):
    import equinox as eqx

    def model(seed, activation):
        first, last = (eqx.nn.Linear(2, 2, key=key) for key in jax.random.split(jax.random.key(seed)))
        return eqx.nn.Sequential([first, eqx.nn.Lambda(activation), last])

    bridge.jax.save(tmp_path / "c", model(0, jax.nn.relu))
    assert [layer and next(iter(layer)) for layer in bridge.jax.load(tmp_path / "c")["layers"]] == [
        "weight",
        "fn",
        "weight",
    ]
    loaded = bridge.jax.load(tmp_path / "c", like=model(1, jax.numpy.tanh))
    assert_same(loaded(np.ones(2, "f4")), model(0, jax.numpy.tanh)(np.ones(2, "f4")))


def test_a_callable_that_holds_arrays_is_no_function(tmp_path):
    class Model:
        def __init__(self):
            self.layers = [{"w": np.ones(2)}]

        def __call__(self, x):
            return x * self.layers[0]["w"]

    class Slotted:
        __slots__ = ("layers",)
        __init__, __call__ = Model.__init__, Model.__call__

    for model in (Model(), Slotted()):
        with pytest.raises(bridge.BridgeError, match="'model' cannot be saved"):
            bridge.jax.save(tmp_path / "c", {"model": model})
