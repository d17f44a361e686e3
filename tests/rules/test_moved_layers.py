"""Files of a model whose code was edited, so that like weights changed places. They load rightly, or not at all."""

from contextlib import nullcontext

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from jax.experimental import jax2tf

import bridge
from tests.keras_models import randomise, with_slots
from tests.reordered_models import REORDERED, assert_dilated_branches_need_a_trace, assert_only_one_order_fits
from tests.rules.test_identity import LIBRARIES
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
UNSETTLED = "does not settle which"


def saved(model, name, folder):
    """Yields nothing for a kind of file that this version of Keras does not write."""
    folder.mkdir(exist_ok=True)
    path = str(folder / name)
    is_keras_3 = isinstance(model, keras.Model)
    if name == "ckpt":
        tf.train.Checkpoint(model=model).write(path)
    elif name == "m.weights.h5" or (name == "weights.h5" and not is_keras_3):
        model.save_weights(path)
    elif name == "saved_model" and not is_keras_3:
        model.save(path, save_traces=False)
    elif name == "export" and is_keras_3:
        model.export(path, verbose=False)
    elif name in ("m.keras", "m.h5"):
        model.save(path)
    else:
        return
    yield path


def files(model, names, folder):
    return [path for name in names.split() for path in saved(model, name, folder)]


def drafted(source, weights, folder):
    """Rules for a live model or a file, which call `weights` w0, w1 and so on, and leave the rest behind."""
    if not isinstance(source, str):
        bridge.tf.save(folder / "names", source, overwrite=True)
    opened = bridge.open(source if isinstance(source, str) else folder / "names")
    names = [next(name for name in opened if np.array_equal(opened[name].read(), w.numpy())) for w in weights]
    rules = [bridge.Rule(name, to=f"w{number}") for number, name in enumerate(names)]
    others = [name for name in opened if name not in names]
    like = {f"w{number}": weight.numpy() for number, weight in enumerate(weights)}
    found = bridge.suggest(source, like=like, rules=bridge.Rules(rules), exclude=others, optimizer=False)
    return bridge.Rules.from_toml(found.to_toml())


def assert_gives(path, rules, weights, **options):
    opened = bridge.open(path, rules=rules, **options)
    for number, weight in enumerate(weights):
        assert_same(opened[f"w{number}"].read(), weight.numpy())


def assert_refused(path, rules):
    with pytest.raises(bridge.RuleError, match=UNSETTLED):
        bridge.open(path, rules=rules)


def dense(layers, number):
    return layers.Dense(4)


def nothing(layers, number):
    return lambda x: x


def towers(library, like, after, is_swapped=False, is_rebuilt=False):
    """A sum of two branches, each a layer and what comes after it; and those two layers' kernels."""
    library.backend.clear_session()
    made = {number: like(library.layers, number) for number in ((1, 0) if is_rebuilt else (0, 1))}
    inputs = library.Input((2, 4))
    branches = [after(library.layers, number)(made[number](inputs)) for number in (0, 1)]
    model = library.Model(inputs, library.layers.Add()(branches[::-1] if is_swapped else branches))
    randomise(model.weights)
    return model, [made[0].weights[0], made[1].weights[0]]


def unlike_layers(layers, number):
    return layers.Conv1D(4, 3, padding="same") if number else layers.EinsumDense("abc,bcd->abd", (2, 4))


# What sets two branches apart, and the files that show it.
BRANCHES = {
    "activation": (lambda layers, n: layers.Dense(4, ["relu", "tanh"][n]), nothing, "m.keras m.h5 saved_model export"),
    "setting": (lambda layers, n: layers.Conv1D(4, 2, padding="same", dilation_rate=n + 1), nothing, "m.keras"),
    "constant": (dense, lambda layers, n: lambda x: x * (n + 2), "m.keras m.h5"),
    "code": (dense, lambda layers, n: layers.Lambda([lambda x: x + 1, lambda x: x - 1][n]), "m.keras"),
    "class": (dense, lambda layers, n: [layers.ReLU, layers.Softmax][n](), "m.h5 weights.h5"),
    "length": (dense, lambda layers, n: [layers.ReLU(), layers.Dense(4)][n], "ckpt weights.h5 export"),
    "name": (dense, lambda layers, n: layers.ReLU(name="ab"[n]), "weights.h5"),
    "other layers": (dense, unlike_layers, "ckpt m.keras"),
}


@LIBRARIES
@pytest.mark.parametrize("sign", BRANCHES)
def test_a_merge_whose_inputs_changed_places_is_an_error(library, sign, tmp_path):
    like, after, names = BRANCHES[sign]
    names += " m.weights.h5" if sign == "name" and library is keras else ""
    rules = drafted(*towers(library, like, after), tmp_path)
    rebuilt, kernels = towers(library, like, after, is_rebuilt=True)
    for path in files(rebuilt, names, tmp_path / "rebuilt"):
        assert_gives(path, rules, kernels)
    swapped, _ = towers(library, like, after, is_swapped=True, is_rebuilt=True)  # so each number keeps its position
    for path in files(swapped, names, tmp_path / "swapped"):
        assert_refused(path, rules)


def test_an_export_shows_which_input_each_tower_takes(tmp_path):
    def two_towers(is_swapped, is_rebuilt):
        keras.backend.clear_session()
        made = {number: keras.layers.Dense(4) for number in ((1, 0) if is_rebuilt else (0, 1))}
        inputs = [keras.Input((4,), name=name) for name in ("user", "item")]
        rows = [made[number](inputs[number]) for number in (0, 1)]
        return keras.Model(inputs, keras.layers.Dot(1)(rows[::-1] if is_swapped else rows))

    (source := two_towers(False, False)).export(tmp_path / "export", verbose=False)
    bridge.tf.restore(tmp_path / "export", rebuilt := two_towers(False, True))
    x = list(np.random.default_rng(0).normal(size=(2, 3, 4)).astype("f4"))
    np.testing.assert_array_equal(rebuilt(x), source(x))
    for is_rebuilt in (False, True):
        with pytest.raises(bridge.MismatchError, match="neither names nor positions"):
            bridge.tf.restore(tmp_path / "export", two_towers(True, is_rebuilt))


def test_an_exports_branches_that_only_settings_set_apart_need_a_trace(tmp_path):
    assert_dilated_branches_need_a_trace(tmp_path, bridge.tf.restore, bridge.tf.trace)


@pytest.mark.parametrize("case", REORDERED)
def test_an_export_shows_what_like_layers_are_for_whatever_order_they_are_called_in(case, tmp_path):
    assert_only_one_order_fits(case, tmp_path, bridge.tf.restore, bridge.tf.save)


def test_towers_do_not_change_endpoints(tmp_path):
    def exported(name, order):
        archive = keras.export.ExportArchive()
        for key in order:
            archive.track(tower := keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)]))
            archive.add_endpoint(key, tower.__call__, [tf.TensorSpec((None, 4))])
        archive.write_out(tmp_path / name, verbose=False)
        return tmp_path / name

    source = exported("source", ("user", "item"))
    bridge.convert(source, tmp_path / "new", like=exported("same", ("user", "item")))
    old, new = (tf.saved_model.load(str(path)) for path in (source, tmp_path / "new"))
    np.testing.assert_array_equal(new.item(tf.ones((1, 4))), old.item(tf.ones((1, 4))))
    with pytest.raises(bridge.MismatchError, match="neither names nor positions"):
        bridge.convert(source, tmp_path / "refused", like=exported("other", ("item", "user")))


@pytest.mark.parametrize("names", [("first", "second"), (None, None)])
def test_an_archive_may_track_a_models_towers_in_another_order(names, tmp_path):
    (source, _), (target, _) = (subclass(keras, "pq", False, names) for _ in range(2))
    archive = keras.export.ExportArchive()
    for key in "qp":
        archive.track(getattr(source, key))
        archive.add_endpoint(key, getattr(source, key).__call__, [tf.TensorSpec((None, 4))])
    archive.write_out(tmp_path / "1", verbose=False)
    target.p.kernel.assign(np.zeros((4, 4)))
    with nullcontext() if all(names) else pytest.raises(bridge.MismatchError, match="neither names nor positions"):
        bridge.tf.restore(tmp_path / "1", target)
        assert_same(target.p.kernel.numpy(), source.p.kernel.numpy())


def test_experts_and_the_directions_of_a_layer_fit_their_own_export(tmp_path):
    def build():
        layers, x = keras.layers, keras.Input((2, 4))
        hidden = layers.Bidirectional(layers.GRU(4, return_sequences=True), "sum")(x)
        hidden = layers.Bidirectional(layers.GRU(4), "sum")(hidden)
        gate = layers.Dense(3, "softmax")(hidden)
        return keras.Model(x, layers.Add()([gate[:, at : at + 1] * layers.Dense(4)(hidden) for at in range(3)]))

    (source := build()).export(tmp_path / "1", verbose=False)
    bridge.tf.restore(tmp_path / "1", target := build())
    np.testing.assert_array_equal(target(tf.ones((1, 2, 4))), source(tf.ones((1, 2, 4))))


def test_a_chain_of_layers_needs_no_trace_to_show_its_order(tmp_path):
    chain = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), keras.layers.Dense(4)])
    for order in ("pq", "qp"):
        subclass(keras, order, False)[0].export(tmp_path / order, verbose=False)
    bridge.tf.save(tmp_path / "new", chain, like=tmp_path / "pq")
    published, x = tf.saved_model.load(str(tmp_path / "new")), tf.ones((1, 4))
    np.testing.assert_allclose(published.serve(x), chain(x), atol=1e-6)
    with pytest.raises(bridge.MismatchError, match="neither names nor positions"):
        bridge.tf.save(tmp_path / "refused", chain, like=tmp_path / "qp")


def test_the_order_of_an_optimizers_slots_shows_that_branches_changed_places(tmp_path):
    rules = drafted(*towers(keras, dense, unlike_layers), tmp_path)
    for is_swapped in (False, True):
        model, kernels = towers(keras, dense, unlike_layers, is_swapped, is_rebuilt=True)
        (path,) = files(with_slots(model, keras.optimizers.Adam()), "m.weights.h5", tmp_path)
        assert_refused(path, rules) if is_swapped else assert_gives(path, rules, kernels)


def test_swapped_branches_are_an_error_in_a_copy_a_template_and_a_live_model(tmp_path):
    like, after, _ = BRANCHES["class"]
    model, kernels = towers(keras, like, after)
    rules = drafted(model, kernels, tmp_path)
    (own,) = files(model, "m.keras", tmp_path / "own")
    swapped, _ = towers(keras, like, after, is_swapped=True)
    (path,) = files(swapped, "m.keras", tmp_path)
    bridge.convert(path, tmp_path / "m.npz")
    assert_refused(tmp_path / "m.npz", rules)
    with pytest.raises(bridge.MismatchError, match="neither names nor positions"):
        bridge.convert(bridge.open(own, rules=rules), tmp_path / "out.keras", like=path, rules=rules.inverse())
    with pytest.raises(bridge.MismatchError, match="neither names nor positions"):
        bridge.tf.restore(own, swapped)


def test_another_setting_alone_is_no_sign_of_another_place(tmp_path):
    rules = drafted(*towers(keras, *BRANCHES["activation"][:2]), tmp_path)
    model, kernels = towers(keras, lambda layers, n: layers.Dense(4, ["relu", "sigmoid"][n]), nothing)
    (later,) = files(model, "m.keras", tmp_path)
    with pytest.raises(bridge.RuleError, match="'tanh' where .* 'sigmoid'"):
        bridge.open(later, rules=rules)
    assert_gives(later, rules, kernels, exclude="static-architecture")


def test_a_layer_that_changed_places_with_a_nested_model_is_an_error(tmp_path):
    def like(layers, number):
        return layers.Dense(4) if number else tf_keras.Sequential([layers.Dense(4), layers.BatchNormalization()])

    rules = drafted(*towers(tf_keras, like, nothing), tmp_path)
    swapped, _ = towers(tf_keras, like, nothing, is_swapped=True)
    assert_refused(*files(swapped, "weights.h5", tmp_path), rules)


def test_settings_show_it_where_a_shared_layer_spoils_the_recorded_wiring(tmp_path):
    def build(*order):
        tf_keras.backend.clear_session()
        layers = tf_keras.layers
        shared, made = layers.Dense(4), [layers.Dense(4, "relu"), layers.Dense(4, "tanh")]
        inputs, inner = tf_keras.Input((4,)), tf_keras.Input((4,))
        x = tf_keras.Model(inner, shared(inner))(shared(inputs))
        return tf_keras.Model(inputs, layers.Add()([made[n](x) for n in order])), [layer.kernel for layer in made]

    rules = drafted(*build(0, 1), tmp_path)
    assert_refused(*files(build(1, 0)[0], "m.h5", tmp_path), rules)


def test_an_export_from_jax_lists_its_frozen_layers_last(tmp_path):
    """It has its variables as Keras lays them out on that backend: with bare names, and the trained ones first."""
    model, kernels = towers(keras, dense, nothing)
    trained_rules = drafted(model, kernels, tmp_path)
    model.layers[1].trainable = False
    export = tf.__internal__.tracking.AutoTrackable()
    export.trainable_variables = [tf.Variable(weight.numpy(), name=weight.name) for weight in model.trainable_weights]
    frozen = [tf.Variable(weight.numpy(), False, name=weight.name) for weight in model.non_trainable_weights]
    export.variables = export._all_variables = [*export.trainable_variables, *frozen]
    copies = dict(zip(map(id, model.trainable_weights + model.non_trainable_weights), export.variables, strict=True))
    layers = [jax.named_call(jax.numpy.tanh, name=weight.path.partition("/")[0]) for weight in model.weights]
    call = jax2tf.convert(lambda weights: [f(w) for f, w in zip(layers, weights)], with_gradient=False)
    export.serve = tf.function(lambda: call([copies[id(w)] for w in model.weights]), [], autograph=False)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(export, tmp_path / "export", export.serve, options)
    assert_gives(tmp_path / "export", drafted(model, kernels, tmp_path), kernels)
    with pytest.raises(bridge.RuleError):
        bridge.open(tmp_path / "export", rules=trained_rules)


def subclass(library, order, in_a_dict, names=(None, None)):
    class Net(library.Model):
        def __init__(self):
            super().__init__()
            made = dict(zip("pq", [library.layers.Dense(4, name=name) for name in names]))
            if in_a_dict:
                self.both = {key: made[key] for key in order}
            else:
                for key in order:
                    setattr(self, key, made[key])

        def parts(self):
            return [self.both[key] if in_a_dict else getattr(self, key) for key in "pq"]

        def call(self, x):
            first, second = self.parts()
            return second(first(x))

    library.backend.clear_session()
    model = Net()
    model(np.ones((1, 4), "f4"))
    randomise(model.weights)
    return model, [layer.kernel for layer in model.parts()]


@pytest.mark.parametrize("in_a_dict", [False, True])
def test_a_subclass_whose_attributes_changed_places_goes_by_given_names_or_is_an_error(in_a_dict, tmp_path):
    rules = drafted(*subclass(keras, "pq", in_a_dict), tmp_path)
    model, _ = subclass(keras, "qp", in_a_dict)
    for path in files(model, "m.weights.h5 m.h5 export", tmp_path / "automatic"):
        assert_refused(path, rules)
    rules = drafted(*subclass(keras, "pq", in_a_dict, "ab"), tmp_path)
    model, kernels = subclass(keras, "qp", in_a_dict, "ab")
    for path in files(model, "m.weights.h5 m.h5 export", tmp_path / "given"):
        assert_gives(path, rules, kernels)


@LIBRARIES
def test_a_trace_knows_an_export_whose_subclass_made_and_listed_its_layers_in_another_order(library, tmp_path):
    def exported(order, name):
        library.backend.clear_session()
        model = Gated(order)
        model(x)
        model.export(str(tmp_path / name))
        return model

    class Gated(library.Model):
        def __init__(self, order):
            super().__init__()
            for key in order:
                setattr(self, key, library.layers.Dense(4, use_bias=False))

        def call(self, x):
            return self.c(tf.nn.gelu(self.b(x)) * self.a(x))

    def port(p, x):
        return jax.nn.gelu(x @ p["b"], approximate=False) * (x @ p["a"]) @ p["c"]

    x, like = np.float32([[1, 2, -1, 0.5]]), {key: np.eye(4, dtype="f4") for key in "abc"}
    old = bridge.tf.trace(exported("abc", "traced"), x)
    rules = bridge.suggest(old, like=bridge.jax.trace(like, x, call=port), probes=False)
    rules = bridge.Rules.from_toml(rules.to_toml())
    same = exported("abc", "same")
    assert np.allclose(port(bridge.jax.load(tmp_path / "same", like=like, rules=rules), x), same(x), atol=1e-5)
    for order in ("bac", "cba"):
        exported(order, order)
        assert_refused(tmp_path / order, rules)
        with pytest.raises(bridge.MismatchError, match="neither names nor positions settle it"):
            bridge.jax.save(tmp_path / "out", like, like=tmp_path / order, rules=rules.inverse())


def twice(library, names=(None, None), order=(0, 1), is_swapped=False):
    """Two custom layers, each with two weights of one shape."""

    class Twice(library.layers.Layer):
        def build(self, shape):
            self.v = self.add_weight(name="v", shape=(4, 4))
            self.u = self.add_weight(name="u", shape=(4, 4))

        def call(self, x):
            return x @ self.u @ self.v

    library.backend.clear_session()
    made = {number: Twice(name=names[number]) for number in order}
    inputs = library.Input((4,))
    branches = [made[0](inputs), made[1](inputs)]
    model = library.Model(inputs, library.layers.Add()(branches[::-1] if is_swapped else branches))
    randomise(model.weights)
    return model, [made[0].u, made[0].v, made[1].u, made[1].v]


@LIBRARIES
def test_rules_from_one_file_fit_a_custom_layers_like_weights_in_another(library, tmp_path):
    first, weights = twice(library)
    second, wanted = twice(library, order=(1, 0))
    others = files(second, "m.keras m.weights.h5 export", tmp_path / "second")
    for source in files(first, "m.keras m.weights.h5", tmp_path / "first"):
        rules = drafted(source, weights, tmp_path)
        for path in others:
            assert_gives(path, rules, wanted)
    # A TF checkpoint does not say in which order a layer's weights would be saved.
    rules = drafted(*files(first, "ckpt", tmp_path / "first"), weights, tmp_path)
    assert_refused(others[0], rules)


def test_a_weight_that_is_frozen_alone_does_not_take_its_twins_place_in_an_h5(tmp_path):
    first, weights = twice(keras)
    second, wanted = twice(keras)
    wanted[1].trainable = False
    (path,) = files(second, "m.h5", tmp_path / "second")
    assert_gives(path, drafted(first, weights, tmp_path), wanted)
    (numbered,) = files(first, "m.keras", tmp_path / "first")
    assert_refused(path, drafted(numbered, weights, tmp_path))
    assert_refused(numbered, drafted(path, wanted, tmp_path))


def test_named_layers_whose_weights_are_only_numbered_do_not_change_places(tmp_path):
    rules = drafted(*twice(keras, ("part_1", "part_2")), tmp_path)
    swapped, _ = twice(keras, ("part_1", "part_2"), is_swapped=True)
    assert_refused(*files(swapped, "m.weights.h5", tmp_path), rules)


def test_a_layer_whose_shapes_show_another_order_of_weights_is_an_error(tmp_path):
    shapes = {"u": (4, 4), "v": (4, 4), "gain": (1,), "shift": (4,)}

    class Many(keras.layers.Layer):
        def __init__(self, order):
            super().__init__()
            self.made = {name: self.add_weight(name=name, shape=shapes[name]) for name in order}

        def call(self, x):
            return x

    first, second = (
        keras.Sequential([keras.Input((4,)), Many(order)]) for order in (shapes, ["v", "u", "shift", "gain"])
    )
    rules = drafted(first, first.weights[:2], tmp_path)
    assert_refused(*files(second, "m.weights.h5", tmp_path), rules)
