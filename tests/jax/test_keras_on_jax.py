"""Live Keras 3 models on the JAX backend. A process has one backend, so these share one of their own."""

import sys
import warnings
from importlib import import_module
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import bridge
from tests.keras_models import IDS, randomise, with_slots, zoo
from tests.support import assert_same, run_on_the_jax_backend

X, Y = np.random.default_rng(0).normal(size=(2, 8, 3)).astype("f4")


def small(keras, **options):
    layers = keras.layers
    model = keras.Sequential([keras.Input((3,)), layers.Dense(3, "tanh"), layers.Dropout(0.3), layers.Dense(3)])
    model.compile(keras.optimizers.Adam(**options), "mse")
    return model


def assert_alike(ours, theirs):
    for a, b in zip(ours.weights + ours.optimizer.variables, theirs.weights + theirs.optimizer.variables, strict=True):
        assert_same(a.numpy(), b.numpy())


def step_files_and_the_live_model_have_the_same_names(keras, folder):
    model = with_slots(zoo(keras), keras.optimizers.Adam())
    keras.backend.clear_session()  # an .h5 has only names, so the automatic ones must be the same
    other = with_slots(zoo(keras), keras.optimizers.Adam())
    bridge.jax.save(folder / "store", model)
    for file in ("m.keras", "m.weights.h5", "m.h5"):
        (model.save_weights if "weights" in file else model.save)(folder / file)
        randomise(other.weights + other.optimizer.variables)
        assert bridge.jax.load(folder / file, like=other) is other
        assert_alike(model, other)
    seeds = [name for name in bridge.open(folder / "store") if name.endswith("seed_generator_state")]
    assert len(seeds) == 4  # which Keras does not save
    assert bridge.diff(bridge.open(folder / "store", exclude=seeds), folder / "m.keras").equal
    bridge.jax.save(
        folder / "out.keras", with_slots(other := zoo(keras), keras.optimizers.Adam()), like=folder / "m.keras"
    )
    assert_same(keras.models.load_model(folder / "out.keras")(IDS), other(IDS))


def step_training_resumes_exactly(keras, folder):
    """In a model whose layers have other automatic numbers, and whose optimizer is not built."""
    model, other = small(keras), small(keras)
    model.train_on_batch(X, Y)
    bridge.jax.save(folder / "run", {"model": model, "epoch": 3}, step=1)
    assert bridge.jax.load(folder / "run", like={"model": other, "epoch": 0}) == {"model": other, "epoch": 3}
    model.train_on_batch(X, Y)
    other.train_on_batch(X, Y)
    assert_alike(model, other)


def step_a_model_under_loss_scaling_loads_its_own_file(keras, folder):
    model, other = small(keras), small(keras)
    for one in (model, other):
        one.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()), "mse")
    model.train_on_batch(X, Y)
    folder.mkdir(exist_ok=True)
    model.save(folder / "m.keras")
    assert_alike(model, bridge.jax.load(folder / "m.keras", like=other))


def step_slots_never_go_to_another_layer_of_the_same_shapes(keras, folder):
    def with_frozen(number):
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3), keras.layers.Dense(3)])
        model.layers[number].trainable = False
        return with_slots(model, keras.optimizers.Adam())

    with_frozen(0).save(folder / "m.keras")
    with pytest.raises(bridge.MismatchError, match="optimizer/m/"):
        bridge.jax.load(folder / "m.keras", like=with_frozen(1))


def step_a_misfit_changes_nothing(keras, folder):
    model = small(keras)
    before = model.get_weights()
    with pytest.raises(bridge.MismatchError):
        bridge.jax.load({model.weights[0].path: np.ones((3, 3), "f4")}, like=model)
    assert all(map(np.array_equal, before, model.get_weights()))
    with pytest.raises(bridge.BridgeError, match="no weights yet"):
        bridge.jax.save(folder / "out", keras.Sequential([keras.layers.Dense(1)]))


def plain(tree, x):
    return jnp.tanh(x @ tree["p"] + tree["q"]) @ tree["r"] + tree["s"]


def step_a_trace_pairs_and_leaves_the_model_alone(keras, folder):
    import optax

    model, tree = small(keras), {name: np.zeros((3, 3) if name in "pr" else 3, "f4") for name in "pqrs"}
    model.train_on_batch(X, Y)
    state, want = {"params": tree, "opt_state": optax.adam(1e-3).init(tree)}, model(X)
    old, new = bridge.jax.trace(model, X), bridge.jax.trace(state, X, call=lambda s, x: plain(s["params"], x))
    rules = bridge.suggest(old, like=new)
    assert rules.check.ok and not rules.undecided
    state = bridge.jax.load(old, like=state, rules=rules)
    np.testing.assert_allclose(plain(state["params"], X), want, atol=1e-6)
    assert_same(state["opt_state"][0].nu["r"], model.optimizer._velocities[2].numpy())
    assert_same(model(X), want)


def step_an_orbax_run_has_its_optimizer_known(keras, folder):
    import optax

    def named():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, name="a")], name="net")
        model.compile("adam", "mse")
        return model

    model = named()
    saver = keras.callbacks.OrbaxCheckpoint(str(folder / "run"), save_on_background=False)
    during = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: bridge.jax.save(folder / "during", model)
    )
    model.fit(X, Y, verbose=0, callbacks=[saver, during])
    assert not [name for name in bridge.open(folder / "run", optimizer=False) if "optimizer" in name]
    assert_alike(model, bridge.jax.load(folder / "run", like=named()))
    assert_alike(model, bridge.jax.load(folder / "during", like=named()))
    params = {"a": {"kernel": np.zeros((3, 3), "f4"), "bias": np.zeros(3, "f4")}}
    state = {"params": params, "opt_state": optax.adam(1e-3).init(params)}
    rules = bridge.suggest(folder / "run", like=state)
    adam = bridge.jax.load(folder / "run", like=state, rules=rules)["opt_state"][0]
    assert adam.count == 1
    assert_same(adam.nu["a"]["kernel"], model.optimizer._velocities[0].numpy())


def step_statistics_are_the_files_or_an_error(keras, folder):
    def normalising(data, level=1.0):
        adapted = keras.layers.Normalization(name="adapted")
        adapted.adapt(data)
        given = keras.layers.Normalization(mean=[level, 2, 3], variance=[4, 5, 6], name="given")
        return keras.Sequential([keras.Input((3,)), adapted, given, keras.layers.Dense(1, name="score")])

    source, live, other = normalising(X), normalising(Y), normalising(X, level=7.0)
    source.save(folder / "m.keras")
    live.predict(X, verbose=0)
    bridge.jax.load(folder / "m.keras", like=live)
    np.testing.assert_allclose(live.predict(X, verbose=0), source(X), atol=1e-6)
    with pytest.raises(bridge.MismatchError, match=r"given +the target has another mean"):
        bridge.jax.load(folder / "m.keras", like=other)
    with pytest.raises(bridge.MismatchError, match=r"given +the target has another mean"):
        bridge.jax.save(folder / "out.keras", other, like=folder / "m.keras")


def step_so_are_those_in_a_layers_code(keras, folder):
    def centring(rows):
        class Centre(keras.layers.Layer):
            def call(self, x, training=False):
                return keras.ops.mean(x - rows.mean(0), 1) * (rows.max() if training else 2 * np.pi)

        return keras.Sequential([keras.Input((None, 3)), Centre(), keras.layers.Dense(1, name="score")])

    bridge.jax.save(folder / "saved", source := centring(X))
    assert_same(bridge.jax.load(folder / "saved", like=centring(X))(Y[None]), source(Y[None]))
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.jax.load(folder / "saved", like=centring(Y))


def subclassed(keras, prepare):
    class Net(keras.Model):
        def call(self, x):
            return self.score(prepare(x, keras.ops))

    (found := Net()).score = keras.layers.Dense(1)
    found(X)
    return found


def in_decibels(mean, floor):
    return lambda x, ops: ops.silu(20 * ops.log10(ops.maximum((x - mean) ** 2, floor)))


def step_the_two_backends_spell_one_formula_otherwise(keras, folder):
    path = folder.parent / "from_tf"
    loaded = bridge.jax.load(path, like=subclassed(keras, in_decibels(2.5, 0.25)))
    np.testing.assert_allclose(loaded(X), np.load(folder.parent / "outputs.npy"), rtol=1e-4)
    for other in (in_decibels(3.5, 0.25), in_decibels(2.5, 0.75)):
        with pytest.raises(bridge.MismatchError, match="outside its variables"):
            bridge.jax.load(path, like=subclassed(keras, other))


def step_a_penalty_is_no_statistic(keras, folder):
    def model(beta):
        class Penalized(keras.layers.Layer):
            def call(self, x):
                self.add_loss(keras.ops.sum(x * beta))
                return x

        return keras.Sequential([keras.Input((3,)), Penalized(), keras.layers.Dense(1)])

    bridge.jax.save(folder / "saved", source := model(0.5))
    assert_same(bridge.jax.load(folder / "saved", like=model(4.0))(X), source(X))


def step_and_what_a_subclass_does_with_them(keras, folder):
    unlike = [
        (lambda x, ops: (x - 1.5) / 2.5, lambda x, ops: (x - 2.5) / 1.5),
        (lambda x, ops: x * 2, lambda x, ops: x / 2),
        (lambda x, ops: x / 255, lambda x, ops: x),
        (lambda x, ops: x, lambda x, ops: x[..., ::-1]),
        (lambda x, ops: ops.clip(x, -1, 1), lambda x, ops: ops.clip(x, -2, 2)),
        (lambda x, ops: x[:, :2], lambda x, ops: x[:, 1:]),
        (lambda x, ops: ops.take(x, np.array([0, 1]), 1), lambda x, ops: ops.take(x, np.array([1, 0]), 1)),
        (lambda x, ops: x[:, np.array([0, 1])], lambda x, ops: x[:, np.array([1, 0])]),
    ]
    for number, (ours, other) in enumerate(unlike):
        bridge.jax.save(path := folder / str(number), source := subclassed(keras, ours))
        assert_same(bridge.jax.load(path, like=subclassed(keras, ours))(X), source(X))
        with pytest.raises(bridge.MismatchError, match="outside its variables"):
            bridge.jax.load(path, like=subclassed(keras, other))


def step_a_model_that_is_loaded_alone_is_held_to_its_own_statistics(keras, folder):
    def model(mean):
        norm = keras.layers.Normalization(mean=[mean, 0, 1], variance=[1.0, 2, 3], name="norm")
        return keras.Sequential([keras.Input((3,)), norm, keras.layers.Dense(2, name="score")], name="net")

    bridge.jax.save(folder / "both", source := {"student": model(2.5), "teacher": model(3.5)})
    rules = bridge.Rules([bridge.Rule("teacher/{a*}", "{a*}"), bridge.Rule("student/{a*}", drop=True)])
    options = {"rules": rules}
    assert_same(bridge.jax.load(folder / "both", like=model(3.5), **options)(X), source["teacher"](X))
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.jax.load(folder / "both", like=model(2.5), **options)


def step_a_backbone_outside_the_model_is_loaded_with_it_or_before_it(keras, folder):
    def models():
        backbone = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)])
        return {"backbone": backbone, "head": subclassed(keras, lambda x, ops: backbone(x))}

    source, apart, together = models(), models(), models()
    bridge.jax.save(folder / "early", source["head"])
    randomise(source["backbone"].variables)
    for name, tree in {**source, "both": source}.items():
        bridge.jax.save(folder / name, tree)
    with pytest.raises(bridge.MismatchError, match="does not track it"):
        bridge.jax.load(folder / "head", like=apart["head"])
    for name, model in apart.items():
        bridge.jax.load(folder / name, like=model)
    bridge.jax.load(folder / "both", like=together)
    for loaded in (apart, together):
        assert_same(loaded["head"](X), source["head"](X))


def test_on_the_jax_backend(tmp_path):
    bridge.tf.save(tmp_path / "from_tf", in_tf := subclassed(import_module("keras"), in_decibels(2.5, 0.25)))
    np.save(tmp_path / "outputs.npy", in_tf(X))
    run_on_the_jax_backend("-m", __name__, tmp_path)


if __name__ == "__main__":
    sys.modules["tensorflow"] = None  # Keras would spend seconds on importing it
    import keras

    warnings.simplefilter("error", bridge.BridgeWarning)
    for name, step in list(globals().items()):
        if name.startswith("step_"):
            Path(sys.argv[1], name).mkdir()
            step(keras, Path(sys.argv[1], name))
