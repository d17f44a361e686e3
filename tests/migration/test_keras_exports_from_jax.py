"""What Keras exports on the JAX backend. A process has one backend, so these share one of their own."""

import sys
from contextlib import nullcontext
from itertools import permutations, product
from pathlib import Path
from unittest import mock

import flax.linen as nn
import keras
import numpy as np
import pytest

import bridge
from tests.formats.test_unserved_statistics import assert_only_served_statistics_load
from tests.frameworks import jax, tf
from tests.keras_models import randomise
from tests.reordered_models import REORDERED, assert_dilated_branches_need_a_trace, assert_only_one_order_fits
from tests.support import run_on_the_jax_backend

KEY = jax.random.key(0)
NAMES = {"a": "user", "b": "item"}
X = np.random.default_rng(0).normal(size=(2, 4, 6)).astype("f4")


def wired(compute):
    inputs = keras.Input(X.shape[1:])
    return keras.Model(inputs, compute(inputs))


def with_frozen(frozen):
    layers = [keras.layers.Dense(6, "tanh", trainable=number != frozen) for number in range(3)]
    model = wired(lambda x: layers[2](layers[1](layers[0](x))))
    randomise(model.weights)
    return model


def served(path):
    loaded = tf.saved_model.load(str(path))
    return loaded.serve(X)


def step_the_same_layers_must_be_frozen(folder):
    for frozen in range(3):
        with_frozen(frozen).export(folder / str(frozen), verbose=False)
    for exported, live in product(range(3), repeat=2):
        path, model = folder / str(exported), with_frozen(live)
        if exported == live:
            bridge.jax.save(folder / f"new{live}", model, like=path)
            np.testing.assert_allclose(served(folder / f"new{live}"), model(X), atol=1e-5)
            np.testing.assert_allclose(bridge.jax.load(path, like=model)(X), served(path), atol=1e-5)
            continue
        with pytest.raises(bridge.MismatchError, match="freeze the same layers"):
            bridge.jax.load(path, like=model)
        with pytest.raises(bridge.MismatchError, match="freeze the same layers"):
            bridge.jax.save(folder / "refused", model, like=path)


def step_a_traced_model_pairs_with_its_own_export(folder):
    (normalization := keras.layers.Normalization()).adapt(X + 1)
    models = {
        "attention": wired(lambda x: keras.layers.MultiHeadAttention(2, 3)(x, x)),
        "frozen": with_frozen(0),
        "adapted": wired(lambda x: with_frozen(None)(normalization(x))),
    }
    for name, model in models.items():
        model.export(folder / name, verbose=False)
        rules = bridge.suggest(bridge.tf.trace(folder / name, X), like=bridge.jax.trace(model, X), probes=False)
        assert rules.check.ok and not rules.assumed, name


def step_rules_do_not_follow_a_list_that_freezing_reordered(folder):
    for name, frozen in {"trained": None, "frozen": 0}.items():
        with_frozen(frozen).export(folder / name, verbose=False)
    fresh = (net := nn.Sequential([nn.Dense(6), nn.tanh, nn.Dense(6), nn.tanh, nn.Dense(6), nn.tanh])).init(KEY, X)
    for own, other in permutations(("trained", "frozen")):
        rules = bridge.suggest(bridge.tf.trace(folder / own, X), like=bridge.jax.trace(fresh, X, call=net.apply))
        loaded = bridge.jax.load(folder / own, like=fresh, rules=rules)
        np.testing.assert_allclose(net.apply(loaded, X), served(folder / own), atol=1e-5)
        with pytest.raises(bridge.RuleError, match="does not settle which"):
            bridge.jax.load(folder / other, like=fresh, rules=rules)


def branches(order, names):
    made = {key: keras.layers.Dense(6, act, name=names.get(key)) for key, act in {"a": "gelu", "b": None}.items()}
    return wired(lambda x: keras.layers.Dense(2, "softmax")(keras.layers.Multiply()([made[key](x) for key in order])))


def attentions(order, names):
    made = {key: keras.layers.MultiHeadAttention(2, 3, name=names.get(key)) for key in "ab"}
    return wired(lambda x: keras.layers.Add()([made[key](keras.ops.tanh(x) if key == "a" else x, x) for key in order]))


def attributes(order, names):
    model = type("Net", (keras.Model,), {"call": lambda self, x: self.b(self.a(x))})()
    for key in order:
        setattr(model, key, keras.layers.Dense(6, "tanh", name=names.get(key)))
    model(X)
    return model


def step_like_layers_that_are_listed_in_another_order_go_by_their_names(folder):
    for build in (branches, attentions, attributes):
        build("ab", NAMES).export(source := folder / build.__name__, verbose=False)
        (other := build("ba", NAMES)).export(template := folder / f"other {build.__name__}", verbose=False)
        np.testing.assert_allclose(bridge.jax.load(source, like=other)(X), served(source), atol=1e-5)
        bridge.convert(source, new := folder / f"new {build.__name__}", like=template)
        np.testing.assert_allclose(served(new), served(source), atol=1e-5)


def step_named_layers_fit_from_any_file_whichever_are_frozen(folder):
    (source := branches("ab", NAMES)).layers[1].trainable = False
    (other := branches("ab", NAMES)).layers[2].trainable = False
    other.export(folder / "template", verbose=False)
    source.save(folder / "m.keras")
    source.save_weights(folder / "m.weights.h5")
    for name in ("m.keras", "m.weights.h5"):
        bridge.convert(folder / name, folder / f"from {name}.out", like=folder / "template")
        np.testing.assert_allclose(served(folder / f"from {name}.out"), source(X), atol=1e-5)


def step_with_automatic_names_they_are_refused(folder):
    for build in (branches, attributes):
        build("ab", {}).export(source := folder / build.__name__, verbose=False)
        np.testing.assert_allclose(bridge.jax.load(source, like=build("ab", {}))(X), served(source), atol=1e-5)
        (other := build("ba", {})).export(template := folder / f"other {build.__name__}", verbose=False)
        assert_refused(source, other, template)


def step_and_so_are_blocks_whose_layers_share_a_name(folder):
    def model(order):
        made = type("Net", (keras.Model,), {"call": lambda self, x: self.b(self.a(x))})()
        for key in order:
            setattr(made, key, wired(keras.layers.Dense(6, "tanh", name="inner")))
        made(X)
        return made

    model("ab").export(source := folder / "source", verbose=False)
    np.testing.assert_allclose(bridge.jax.load(source, like=model("ab"))(X), served(source), atol=1e-5)
    bridge.jax.save(folder / "saved", model("ba"))
    assert_refused(source, model("ba"), folder / "saved")


def step_and_those_that_are_called_in_another_order_too(folder):
    for case in REORDERED:
        assert_only_one_order_fits(case, folder / case, restore, bridge.jax.save)


def restore(path, model, **options):
    bridge.jax.load(path, like=model, **options)


def step_branches_that_only_settings_set_apart(folder):
    assert_dilated_branches_need_a_trace(folder, restore, bridge.jax.trace)


def step_a_tower_that_is_not_called_does_not_stand_in_for_one_that_is(folder):
    def model(order):
        made = type("Net", (keras.Model,), {"call": lambda self, x: self.a(x)})()
        for key in order:
            setattr(made, key, wired(keras.layers.Dense(6)))
        made(X)
        return made

    for order in ("ab", "ba"):
        model(order).export(folder / order, verbose=False)
    np.testing.assert_allclose(bridge.jax.load(folder / "ab", like=model("ab"))(X), served(folder / "ab"), atol=1e-5)
    assert_refused(folder / "ab", model("ba"), folder / "ba")


def step_a_table_in_a_models_code_must_be_the_exports(folder):
    def model(step):
        made = type("Net", (keras.Model,), {"call": lambda self, x: self.b(step(self.a(x)))})()
        made.a, made.b = keras.layers.Dense(6), keras.layers.Dense(2)
        made(X)
        return made

    steps = {
        "ids": lambda seed: lambda x: keras.ops.take(x, np.random.default_rng(seed).permutation(6), axis=-1),
        "links": lambda seed: lambda x: x @ np.float32(np.random.default_rng(seed).random((6, 6)) > 0.5),
    }
    for name, step in steps.items():
        model(step(0)).export(path := folder / name, verbose=False)
        np.testing.assert_allclose(bridge.jax.load(path, like=model(step(0)))(X), served(path), atol=1e-5)
        with pytest.raises(bridge.MismatchError, match="outside its variables"):
            bridge.jax.load(path, like=model(step(1)))


def step_lora_counts_by_its_alpha(folder):
    def model(alpha):
        made = wired(keras.layers.Dense(6, "tanh", name="body"))
        if alpha:
            made.layers[1].enable_lora(2, lora_alpha=alpha)
        randomise(made.weights)
        made.export(folder / str(alpha), verbose=False)
        return made

    source, other, plain = map(model, (8, 2, None))
    np.testing.assert_allclose(bridge.jax.load(folder / "8", like=plain)(X), source(X), atol=1e-4)
    bridge.jax.save(folder / "merged", source, like=folder / "None")
    np.testing.assert_allclose(served(folder / "merged"), source(X), atol=1e-4)
    with pytest.raises(bridge.MismatchError, match="alpha / rank"):
        bridge.jax.load(folder / "8", like=other)
    with pytest.raises(bridge.MismatchError, match="alpha / rank"):
        bridge.jax.save(folder / "refused", source, like=folder / "2")


def step_so_are_those_of_an_early_release_that_has_no_scopes(folder):
    def exported(order, name):
        with mock.patch.object(jax, "named_scope", lambda name: nullcontext()):
            branches(order, NAMES).export(folder / name, verbose=False)
        return folder / name

    source = exported("ab", "source")
    bridge.convert(source, folder / "new", like=exported("ab", "same"))
    np.testing.assert_array_equal(served(folder / "new"), served(source))
    assert_refused(source, branches("ba", NAMES), exported("ba", "other"))


def assert_refused(source, model, template):
    with pytest.raises(bridge.MismatchError, match="neither names nor positions"):
        bridge.jax.load(source, like=model)
    with pytest.raises(bridge.MismatchError, match="neither names nor positions"):
        bridge.convert(source, source.with_name("refused"), like=template)


def step_an_endpoint_may_leave_a_tower_out(folder):
    archive = keras.export.ExportArchive()
    archive.track(source := attributes("ba", NAMES))
    archive.add_endpoint("serve", source.a.__call__, input_signature=[tf.TensorSpec(X.shape)])
    archive.write_out(folder / "export", verbose=False)
    np.testing.assert_array_equal(bridge.jax.load(folder / "export", like=attributes("ba", NAMES))(X), source(X))


def step_seeds_and_norms_do_not_keep_two_files_apart(folder):
    def model():
        layers = keras.layers
        steps = [
            layers.Dense(6),
            layers.BatchNormalization(),
            layers.Dropout(0.1),
            layers.Dense(6),
            layers.Dropout(0.1),
        ]
        (made := keras.Sequential([keras.Input(X.shape[1:]), *steps])).layers[0].trainable = False
        randomise(made.trainable_weights)
        return made

    (source := model()).export(folder / "source", verbose=False)
    source.save(archive := folder / "m.keras")
    for number in range(3):  # each export lists its seeds in an order of its own
        model().export(template := folder / f"template{number}", verbose=False)
        bridge.convert(folder / "source", folder / f"new{number}", like=template)
        np.testing.assert_array_equal(served(folder / f"new{number}"), served(folder / "source"))
    bridge.convert(archive, folder / "drafted", like=template, rules=bridge.suggest(archive, like=template).accept())
    np.testing.assert_array_equal(served(folder / "drafted"), served(folder / "source"))


def step_statistics_that_are_not_served(folder):
    def load(path, model, **options):
        bridge.jax.load(path, like=model, **options)

    for policy in ("float32", "mixed_bfloat16"):
        assert_only_served_statistics_load(folder / policy, policy, load)


def test_on_the_jax_backend(tmp_path):
    run_on_the_jax_backend("-m", __name__, tmp_path)


if __name__ == "__main__":
    for name, step in list(globals().items()):
        if name.startswith("step_"):
            Path(sys.argv[1], name).mkdir()
            step(Path(sys.argv[1], name))
