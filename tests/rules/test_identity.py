"""Rules that are traced once fit every file of their model, whatever order its layers were built in."""

import dataclasses
import json
import random

import flax.serialization
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import given
from hypothesis import strategies as st

import bridge
from bridge.formats import description
from bridge.rules import folded_rows
from tests.keras_models import randomise, with_slots
from tests.support import assert_same

X = np.random.default_rng(0).normal(size=(3, 4)).astype("f4")
LIBRARIES = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf_keras"])
pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")


def gain_class(library):
    class Gain(library.layers.Layer):
        """A custom layer, whose own weights a `.keras` file only numbers."""

        def build(self, shape):
            self.low = self.add_weight(name="shift", shape=shape[-1:], trainable=False)
            self.high = self.add_weight(name="gain", shape=shape[-1:])

        def call(self, x):
            return x * self.high + self.low

    return Gain


GAINS = {library: gain_class(library) for library in (keras, tf_keras)}


class RandomModel:
    """A plan is a layer's number, or ("chain" | "nested" | "branch", plans). All layers have one shape."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.kinds = ["dense"]
        self.plan = ("chain", [0, self._part("branch", 1), self._part("nested", 1), self._part("chain", 0), 0])
        self.frozen = {n for n in range(len(self.kinds)) if self.random.random() < 0.3}

    def _part(self, kind, depth):
        if kind == "layer":
            self.kinds.append(self.random.choice(["dense", "dense", "dense", "gain"]))
            return len(self.kinds) - 1
        choices = ["layer", "layer", "chain", "nested", "branch"] if depth else ["layer"]
        parts = [self._part(self.random.choice(choices), depth - 1) for _ in range(2)]
        if kind == "branch":  # of unequal lengths, or no trace could tell them apart
            parts[1] = ("chain", [parts[1], self._part("layer", 0)])
        return (kind, [*parts, 0] if kind == "nested" and self.random.random() < 0.5 else parts)

    def build(self, library, order):
        """As a new process would, which makes the layers in a random order."""
        library.backend.clear_session()
        layers = {}
        for n in random.Random(order).sample(range(len(self.kinds)), len(self.kinds)):
            layers[n] = library.layers.Dense(4, "tanh") if self.kinds[n] == "dense" else GAINS[library]()
            layers[n].trainable = n not in self.frozen

        def wired(plan, x):
            if isinstance(plan, int):
                return layers[plan](x)
            kind, parts = plan
            if kind == "branch":
                return library.layers.Subtract()([wired(part, x) for part in parts])
            if kind == "nested":
                inner = library.Input((4,))
                return library.Model(inner, wired(("chain", parts), inner))(x)
            if all(isinstance(part, int) for part in parts):
                return library.Sequential([layers[part] for part in parts])(x)
            for part in parts:
                x = wired(part, x)
            return x

        inputs = library.Input((4,))
        model = library.Model(inputs, wired(self.plan, inputs))
        randomise(model.weights)
        return model

    def params(self):
        shapes = {"dense": (4, 4), "gain": (4,)}
        return {f"p{n}": {"w": jnp.ones(shapes[kind]), "b": jnp.ones(4)} for n, kind in enumerate(self.kinds)}

    def apply(self, params, x, plan=None):
        plan = self.plan if plan is None else plan
        if isinstance(plan, int):
            w, b = params[f"p{plan}"]["w"], params[f"p{plan}"]["b"]
            return jnp.tanh(x @ w + b) if self.kinds[plan] == "dense" else x * w + b
        kind, parts = plan
        if kind == "branch":
            return self.apply(params, x, parts[0]) - self.apply(params, x, parts[1])
        for part in parts:
            x = self.apply(params, x, part)
        return x


def files_of(model, library, folder):
    folder.mkdir()
    for name in ("m.keras", "m.h5"):
        model.save(str(folder / name))
    model.save_weights(str(folder / "m.weights.h5"))
    tf.train.Checkpoint(net=model).write(str(folder / "ckpt"))
    if library is keras:
        model.export(folder / "saved_model", verbose=False)
        model.save(folder / "unzipped", zipped=False)
    else:
        model.save(folder / "saved_model", save_traces=False)
        model.save_weights(str(folder / "weights.h5"))
    names = ["m.keras", "m.h5", "m.weights.h5", "ckpt", "saved_model", "unzipped" if library is keras else "weights.h5"]
    return [folder / name for name in names]


def traced(model, params, apply, **options):
    old = bridge.tf.trace(model, X, **options)
    rules = bridge.suggest(old, like=bridge.jax.trace(params, X, call=apply), probes=False)
    assert rules.check.ok
    return bridge.Rules.from_toml(rules.to_toml())


@LIBRARIES
@pytest.mark.parametrize("seed", range(2))
def test_traced_rules_fit_every_file_of_a_model_that_was_built_in_another_order(library, seed, tmp_path):
    plan = RandomModel(seed)
    params = plan.params()
    rules = traced(plan.build(library, order=seed), params, plan.apply)
    second = plan.build(library, order=seed + 100)
    want = second(X)
    files = files_of(second, library, tmp_path / "second")
    for file, name in zip(files, ["copy.npz", "copy.msgpack", "copy.safetensors", "store"] * 2):
        bridge.convert(file, tmp_path / file.name / name)
        for path in (file, tmp_path / file.name / name):
            loaded = bridge.jax.load(path, like=params, rules=rules)
            np.testing.assert_allclose(plan.apply(loaded, X), want, atol=1e-5, err_msg=str(path))

    # Backwards, through each file as a template. The stock loader is the judge.
    loaded = {name: {leaf: np.asarray(array) / 2 for leaf, array in layer.items()} for name, layer in loaded.items()}
    (tmp_path / "out").mkdir()
    for file in files:
        out = tmp_path / "out" / file.name
        bridge.convert(loaded, out, like=file, rules=rules.inverse())
        randomise(second.weights)
        if file.name == "ckpt":
            tf.train.Checkpoint(net=second).read(str(out))
        elif file.name == "saved_model" and library is keras:
            served = tf.saved_model.load(out)
            np.testing.assert_allclose(served.serve(X), plan.apply(loaded, X), atol=1e-5)
            continue
        elif file.name == "unzipped":
            second.load_weights(out / "model.weights.h5")
        else:
            second.load_weights(str(out / "variables/variables" if file.name == "saved_model" else out))
        np.testing.assert_allclose(second(X), plan.apply(loaded, X), atol=1e-5, err_msg=file.name)

    # With no rules, into a third.
    third = plan.build(library, order=seed + 200)
    for file in files:
        randomise(third.weights)
        bridge.tf.restore(file, third)
        np.testing.assert_array_equal(third(X), want, err_msg=file.name)


def chain(library, *names, order=(0, 1), frozen=()):
    """Two layers of one shape, the second after the first."""
    library.backend.clear_session()
    layers = {n: library.layers.Dense(4, "tanh", name=names[n] if names else None) for n in order}
    for n in frozen:
        layers[n].trainable = False
    inputs = library.Input((4,))
    model = library.Model(inputs, layers[1](layers[0](inputs)))
    randomise(model.weights)
    return model


PARAMS = {name: {"w": np.ones((4, 4), "f4"), "b": np.ones(4, "f4")} for name in ("p", "q")}


def two_layers(params, x):
    for layer in (params["p"], params["q"]):
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return x


def assert_loads(path, rules, model, **options):
    loaded = bridge.jax.load(path, like=PARAMS, rules=rules, **options)
    np.testing.assert_allclose(two_layers(loaded, X), model(X), atol=1e-5)


@pytest.fixture(scope="module")
def chain_rules():
    return traced(chain(tf_keras), PARAMS, two_layers)


def test_models_are_told_apart_by_their_places_in_a_checkpoint(tmp_path):
    def models(*names):
        keras.backend.clear_session()
        return {name: keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, "tanh")]) for name in names}

    root = models("p", "q")
    rules = traced(root, PARAMS, two_layers, call=lambda x: root["q"](root["p"](x)))
    run = models("q", "p")
    assert_loads(tf.train.Checkpoint(**run).write(str(tmp_path / "ckpt")), rules, lambda x: run["q"](run["p"](x)))


@LIBRARIES
def test_a_subclass_is_found_by_its_attributes(library, tmp_path):
    class Net(library.Model):
        def __init__(self, numbers_taken):
            super().__init__()
            for _ in range(numbers_taken):
                library.layers.Dense(1)
            self.top = library.layers.Dense(4, "tanh")
            self.body = library.Sequential([library.layers.Dense(4, "tanh")])

        def call(self, x):
            return self.top(self.body(x))

    nets = []
    for numbers_taken in (0, 1):
        library.backend.clear_session()
        nets.append(net := Net(numbers_taken))
        net(X)
    rules = traced(nets[0], PARAMS, two_layers)
    net.save_weights(str(tmp_path / "m.weights.h5"))
    tf.train.Checkpoint(model=net).write(str(tmp_path / "ckpt"))
    if library is keras:
        net.export(tmp_path / "other", verbose=False)
    else:
        net.save_weights(str(tmp_path / "other"), save_format="h5")
    for name in ("m.weights.h5", "ckpt", "other"):
        assert_loads(tmp_path / name, rules, net)


def test_slots_follow_their_weights_both_ways(tmp_path):
    first, second = (with_slots(chain(keras, order=order), keras.optimizers.Adam()) for order in ((0, 1), (1, 0)))
    state = {"params": PARAMS, "opt_state": optax.adam(1e-3).init(PARAMS)}
    rules = traced(first, state, lambda state, x: two_layers(state["params"], x))
    second.save(tmp_path / "m.keras")
    state = bridge.jax.load(tmp_path / "m.keras", like=state, rules=rules)
    want = second.optimizer._velocities[0].numpy()
    assert_same(state["opt_state"][0].nu["p"]["w"], want)
    randomise(second.optimizer._velocities)
    bridge.tf.restore(jax.device_get(state), second, rules=rules.inverse())
    assert_same(second.optimizer._velocities[0].numpy(), want)


@pytest.mark.parametrize("library, name", [(tf_keras, "Adam"), (keras, "Adam"), (keras, "SGD")])
def test_an_optimizer_and_metrics_may_be_under_another_root(library, name, tmp_path):
    optimizer = getattr(library.optimizers, name)
    first, second = (with_slots(chain(library, order=order), optimizer()) for order in ((0, 1), (1, 0)))
    state = {"params": PARAMS, "step": np.int32(0), "opt_state": getattr(optax, name.lower())(1e-3).init(PARAMS)}
    rules = traced({"model": first}, state, lambda state, x: two_layers(state["params"], x), call=first)
    second.test_on_batch(X, X)
    second.save(tmp_path / "m.keras")
    checkpoint = tf.train.Checkpoint(net=second)
    for path in (checkpoint.write(str(tmp_path / "ckpt")), str(tmp_path / "m.keras")):
        loaded = jax.device_get(bridge.jax.load(path, like=state, rules=rules))
        assert loaded["step"] == 7
        doubled = jax.tree.map(lambda leaf: leaf * 2, loaded)
        out = path.replace("ckpt", "out").replace("m.keras", "out.keras")
        bridge.convert(doubled, out, like=path, rules=rules.inverse())
        second.load_weights(out) if out.endswith(".keras") else checkpoint.read(out)
        assert second.optimizer.iterations.numpy() == 14
        if name == "Adam":
            assert_same(second.optimizer._velocities[0].numpy(), doubled["opt_state"][0].nu["p"]["w"])


def test_a_plain_module_may_be_under_another_root(tmp_path):
    module = tf.Module()
    module.layers = {
        name: {leaf: tf.Variable(array) for leaf, array in layer.items()} for name, layer in PARAMS.items()
    }
    randomise(module.variables)

    def call(x):
        for name in ("q", "p"):
            x = tf.tanh(x @ module.layers[name]["w"] + module.layers[name]["b"])
        return x

    rules = traced(module, PARAMS, two_layers, call=call)
    assert_loads(tf.train.Checkpoint(model=module).write(str(tmp_path / "ckpt")), rules, call)


@LIBRARIES
def test_every_kind_of_layer_is_found_in_each_file(library, tmp_path):
    def build():
        layers = library.layers
        inputs = library.Input((4,), dtype="int32")
        x = layers.Embedding(9, 4)(inputs)
        for _ in range(2):
            x = layers.Bidirectional(layers.LSTM(2, return_sequences=True))(x)
            x = layers.Conv1D(4, 1)(layers.MultiHeadAttention(1, 4)(x, x))
            x = layers.Normalization()(layers.BatchNormalization()(x))
        model = library.Model(inputs, x)
        randomise(model.weights)
        return model

    model, other = build(), build()  # whose automatic numbers go on from the first one's
    model.save(str(tmp_path / "m.h5"))
    model.save_weights(str(tmp_path / "m.weights.h5"))
    tf.train.Checkpoint(model).write(str(tmp_path / "ckpt"))
    for name in ("m.h5", "m.weights.h5", "ckpt"):
        randomise(other.weights)
        bridge.tf.restore(tmp_path / name, other)
        for ours, theirs in zip(other.get_weights(), model.get_weights(), strict=True):
            assert_same(ours, theirs)


def test_a_quantized_layer_keeps_its_scales(chain_rules, tmp_path):
    model = chain(keras, order=(1, 0))
    model.quantize("int8")
    model.save(tmp_path / "m.keras")
    kernel = model.layers[1].kernel.numpy() / model.layers[1].kernel_scale.numpy()
    loaded = bridge.jax.load(tmp_path / "m.keras", like=PARAMS, rules=chain_rules, cast=True)
    np.testing.assert_allclose(loaded["p"]["w"], kernel, rtol=1e-6)
    other = chain(keras)
    other.quantize("int8")
    bridge.tf.restore(tmp_path / "m.keras", other)
    assert_same(other(X), model(X))


def test_automatic_names_alone_are_an_error(chain_rules, tmp_path):
    model = chain(tf_keras, order=(1, 0))
    np.savez(tmp_path / "m.npz", **{weight.name[:-2]: weight.numpy() for weight in model.weights})
    with pytest.raises(bridge.RuleError, match="does not settle which"):
        bridge.jax.load(tmp_path / "m.npz", like=PARAMS, rules=chain_rules)
    with pytest.raises(bridge.MismatchError, match="neither names nor positions"):
        bridge.convert(PARAMS, tmp_path / "out.npz", like=tmp_path / "m.npz", rules=chain_rules.inverse())


def test_a_model_with_one_layer_more_is_an_error(chain_rules, tmp_path):
    model = chain(tf_keras)
    longer = tf_keras.Sequential([tf_keras.Input((4,)), tf_keras.layers.Dense(4), *model.layers[1:]])
    for name in ("m.weights.h5", "m.h5", "ckpt"):
        longer.save_weights(str(tmp_path / name))
        with pytest.raises(bridge.RuleError, match="does not settle which"):
            bridge.jax.load(tmp_path / name, like=PARAMS, rules=chain_rules, partial=True)


def test_chosen_names_are_followed_unless_positions_contradict_them(tmp_path):
    rules = traced(model := chain(keras, "a", "b"), PARAMS, two_layers)
    keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), *model.layers[1:]]).save(tmp_path / "longer.keras")
    with pytest.warns(bridge.BridgeWarning, match="not in the target"):
        assert_loads(tmp_path / "longer.keras", rules, model, partial=True)
    for names, cause in ((("b", "a"), "does not settle which"), (("a", "pooler"), "matches nothing")):
        chain(keras, *names).save(tmp_path / "m.keras")
        with pytest.raises(bridge.RuleError, match=cause):
            bridge.jax.load(tmp_path / "m.keras", like=PARAMS, rules=rules)


def test_an_order_that_freezing_may_have_changed_is_not_followed(tmp_path):
    """An .h5 lists a nested model's frozen weights last, and only its configuration says where its layers are."""

    def nested(frozen):
        inner = chain(tf_keras, frozen=frozen)
        return tf_keras.Sequential([tf_keras.Input((4,)), inner])

    rules = traced(nested(frozen=()), PARAMS, two_layers)
    model = nested(frozen=[0])
    model.save(tmp_path / "whole.h5")
    assert_loads(tmp_path / "whole.h5", rules, model)
    model.save_weights(tmp_path / "weights.h5")
    with pytest.raises(bridge.RuleError, match="does not settle which"):
        bridge.jax.load(tmp_path / "weights.h5", like=PARAMS, rules=rules)


def test_the_variables_of_a_tf1_model_go_by_their_names(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        y = x = v1.placeholder(tf.float32, (None, 4))
        for name in ("dense_1", "dense"):
            y = tf.tanh(y @ v1.get_variable(f"{name}/kernel", (4, 4)) + v1.get_variable(f"{name}/bias", (4,)))
        session.run(v1.global_variables_initializer())
        want = session.run(y, {x: X})
        v1.saved_model.simple_save(session, str(tmp_path / "sm"), {"x": x}, {"y": y})
    loaded = tf.saved_model.load(str(tmp_path / "sm"))
    rules = traced(loaded, PARAMS, two_layers, call=loaded.signatures["serving_default"])
    assert_loads(tmp_path / "sm", rules, lambda _: want)


def test_rules_of_0_2_that_would_swap_a_nameless_file_still_refuse_it(tmp_path):
    rules = bridge.Rules.from_toml(
        """notes = ["these rules do not fit a .weights.h5 that records no names: there, dense_1 is called dense"]
        rule = [{ from = "dense_1/kernel", to = "p/w" }, { from = "dense_1/bias", to = "p/b" },
                { from = "dense/kernel", to = "q/w" }, { from = "dense/bias", to = "q/b" }]"""
    )
    rules = bridge.Rules.from_toml(dataclasses.replace(rules, notes=[]).to_toml())
    model = chain(tf_keras, order=(1, 0))
    model.save_weights(str(tmp_path / "m.weights.h5"))
    model.save_weights(str(tmp_path / "m.h5"))
    assert_loads(tmp_path / "m.h5", rules, model)
    with pytest.raises(bridge.RuleError, match="records no names"):
        bridge.jax.load(tmp_path / "m.weights.h5", like=PARAMS, rules=rules)
    with pytest.raises(bridge.MismatchError, match="neither names nor positions"):
        bridge.convert(PARAMS, tmp_path / "o.weights.h5", like=tmp_path / "m.weights.h5", rules=rules.inverse())


def test_a_store_of_0_2_still_knows_that_its_names_are_positions(chain_rules, tmp_path):
    model = chain(tf_keras, order=(1, 0))
    for name, fields in (("m.weights.h5", {"numbers_its_layers": True}), ("ckpt", {})):
        model.save_weights(str(tmp_path / name))
        bridge.convert(tmp_path / name, store := tmp_path / f"{name} store")
        described = json.loads((store / "bridge.json").read_text())
        del described["crc32c"]
        for entry in described["tensors"]:
            entry.pop("identity", None)
        (store / "bridge.json").write_bytes(description.dumps(described | fields))
        assert_loads(store, chain_rules, model)
        bridge.tf.restore(store, other := chain(tf_keras, order=(1, 0)))
        assert_same(other(X), model(X))


def test_stock_readers_see_only_the_tensors_of_a_file_that_remembers(tmp_path):
    inputs = keras.Input((4, 4, 4))
    keras.Model(inputs, keras.layers.Conv2DTranspose(4, 3, name="up")(inputs)).save(tmp_path / "m.keras")
    like = {"params": {"up": {"kernel": np.ones((3, 3, 4, 4), "f4"), "bias": np.ones(4, "f4")}}}
    drafts = []
    for name in ("m.safetensors", "m.npz", "m.msgpack"):
        bridge.convert(tmp_path / "m.keras", tmp_path / name)
        drafts.append(bridge.suggest(tmp_path / name, like=like))
    assert drafts[0].undecided and drafts[0] == drafts[1] == drafts[2]
    assert sorted(np.load(tmp_path / "m.npz")) == ["up/bias", "up/kernel"]
    restored = flax.serialization.msgpack_restore((tmp_path / "m.msgpack").read_bytes())
    assert {name: sorted(layer) for name, layer in restored.items()} == {"up": ["bias", "kernel"]}


def test_layers_that_were_frozen_after_compiling_do_not_get_each_others_slots(tmp_path):
    model = with_slots(chain(keras, "a", "b", frozen=[0]), keras.optimizers.Adam())
    model.layers[1].trainable, model.layers[2].trainable = True, False
    model.save(tmp_path / "m.keras")
    assert not [name for name in bridge.open(tmp_path / "m.keras") if name.startswith("optimizer/m/")]


def test_that_a_nameless_optimizer_is_adam_is_an_assumption(tmp_path):
    with_slots(chain(tf_keras), tf_keras.optimizers.Adamax()).save_weights(str(tmp_path / "m.weights.h5"))
    like = {"params": PARAMS, "opt_state": optax.adam(1e-3).init(PARAMS)}
    rules = bridge.suggest(tmp_path / "m.weights.h5", like=like, pairs={"dense": "params/p", "dense_1": "params/q"})
    assert any("taken for Adam" in guess for guess in rules.assumed)


def test_the_table_of_a_deep_model_is_a_few_lines():
    blocks = [keras.layers.Dense(4) for _ in range(30)]
    rules = bridge.suggest(keras.Sequential([keras.Input((4,)), *blocks]), like={"w": np.ones(1)})
    assert len(rules.to_toml().partition("[source_model]")[2].splitlines()) < 10


@given(st.lists(st.tuples(*[st.text("a01/{},<>%. ", min_size=1, max_size=5)] * 2), unique=True))
def test_any_rows_unfold_as_they_were(pairs):
    rows = [{"name": name, "path": path} for name, path in pairs]
    unfolded = folded_rows.unfolded(folded_rows.folded(rows, by="name"))
    assert sorted((row["name"], row["path"]) for row in unfolded) == sorted(pairs)
