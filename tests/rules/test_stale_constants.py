"""A template's constants that were worked out from its old weights, which its graph still reads."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax.experimental import jax2tf

import bridge
from tests.formats.test_unlisted_state import served

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype("f4")


def weights():
    return {"w": normal(6, 12), "b": normal(12), "v": normal(12, 3)}


X, ITEMS, MEASURED = normal(5, 6), normal(40, 6), normal(12)
STEPS = np.arange(12, dtype="f4")
ANGLES = np.arange(5, dtype="f4")[:, None] * 100 ** (-STEPS / 12)


def hidden(p, x):
    return x @ p["w"] + p["b"]


def at_the_end(p, x):
    return hidden(p, x) @ p["v"]


def lengths(matrix, axis):
    return (matrix**2).sum(axis) ** 0.5


def looked_up(table, x):
    if tf.is_tensor(x):
        return tf.gather(table, tf.argmax(x, -1))
    return jnp.asarray(table)[x.argmax(-1)]


# How each constant is made, and how the model uses it.
STALE = {
    "centroid": (lambda p: hidden(p, ITEMS).mean(0), lambda p, c, x: (hidden(p, x) - c) ** 2 @ p["v"]),
    "centroid of three": (lambda p: at_the_end(p, ITEMS).mean(0), lambda p, c, x: at_the_end(p, x) - c),
    "column norms": (lambda p: lengths(p["w"], 0), lambda p, c, x: (x @ p["w"] / c + p["b"]) @ p["v"]),
    "row norms": (lambda p: lengths(p["w"], 1)[:, None], lambda p, c, x: hidden({**p, "w": p["w"] / c}, x) @ p["v"]),
    "norm of each id": (
        lambda p: lengths(p["w"], 1),
        lambda p, c, x: (looked_up(p["w"], x) / looked_up(c, x)[:, None] + p["b"]) @ p["v"],
    ),
    "prototypes": (
        lambda p: hidden(p, ITEMS[:7]).T,
        lambda p, c, x: (hidden(p, x) @ c)[:, :1] * hidden(p, x) @ p["v"],
    ),
    "pruning mask": (lambda p: (abs(p["w"]) > 0.5) * 1.0, lambda p, c, x: at_the_end({**p, "w": p["w"] * c}, x)),
    "mask of channels": (lambda p: (lengths(p["w"], 0) > 2.3) * 1.0, lambda p, c, x: hidden(p, x) * c @ p["v"]),
    "signs": (lambda p: p["w"] / abs(p["w"]), lambda p, c, x: (x @ c + hidden(p, x)) @ p["v"]),
    "one norm": (lambda p: lengths(p["w"], None), lambda p, c, x: at_the_end({**p, "w": p["w"] / c}, x)),
}
WRITTEN_DOWN = {
    "statistics of the inputs": lambda p, x: at_the_end(p, (x - ITEMS.mean(0)) / ITEMS.std(0)),
    "units of the outputs": lambda p, x: at_the_end(p, x) * abs(MEASURED[:3]) + MEASURED[3:6],
    "typed numbers": lambda p, x: at_the_end(p, x) * np.float32([0.1, 0.25, 1.337]),
    "ninths": lambda p, x: at_the_end(p, x) * np.float32([1 / 9, 1 / 3, 1 / 7]),
    "centres of bins": lambda p, x: hidden(p, x) * np.linspace(-1, 1, 12, dtype="f4") @ p["v"],
    "decays": lambda p, x: hidden(p, x) * 0.93**STEPS @ p["v"],
    "window": lambda p, x: hidden(p, x) * np.hamming(12).astype("f4") @ p["v"],
    "rotary tables": lambda p, x: (hidden(p, x) * np.cos(ANGLES) + hidden(p, -x) * np.sin(ANGLES)) @ p["v"],
    "triangle": lambda p, x: at_the_end({**p, "w": p["w"] * np.tri(6, 12, dtype="f4")}, x),
    "band": lambda p, x: at_the_end({**p, "w": p["w"] * np.eye(6, 12, 2, dtype="f4")}, x),
    "every other channel": lambda p, x: hidden(p, x) * (STEPS % 2) @ p["v"],
    "banned classes": lambda p, x: (hidden(p, x) + np.float32(MEASURED > 0) * -100) @ p["v"],
    "gain of a weight": lambda p, x: at_the_end({**p, "w": p["w"] * (2 / 27) ** 0.5 * 2 * np.pi}, x),
}


def exported(path, values, function, exporter):
    root = tf.Module()
    for name, value in values.items():
        setattr(root, name, tf.Variable(value))
    call = jax2tf.convert(function, with_gradient=False) if exporter == "jax2tf" else function
    root.serve = tf.function(
        lambda x: call({name: getattr(root, name) for name in values}, x),
        input_signature=[tf.TensorSpec(X.shape)],
        autograph=False,
    )
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, str(path), root.serve, options)
    return path


def stale(path, case, exporter):
    """The template, its constant, and a port that works that out from whatever weights it has."""
    make, use = STALE[case]
    constant = np.float32(make(old := weights()))
    template = exported(path, old, lambda p, x: use(p, constant, x), exporter)
    return template, constant, lambda p, x: use(p, make(p), x)


def waivers(refusal):
    return re.findall("exclude='(.*?)'", str(refusal.value))


def assert_serves(path, expected):
    np.testing.assert_allclose(served(path, tf.constant(X)), np.ravel(expected), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("exporter", ["tf", "jax2tf"])
@pytest.mark.parametrize("case", STALE)
def test_one_that_the_weights_may_have_made_is_refused_until_it_is_waived(case, exporter, tmp_path):
    template, constant, _ = stale(tmp_path / "old", case, exporter)
    new = weights()
    with pytest.raises(bridge.MismatchError, match="If the old weights made it") as refusal:
        bridge.jax.save(tmp_path / "new", new, like=template, partial=True)
    assert not (tmp_path / "new").exists()
    bridge.jax.save(tmp_path / "new", new, like=template, exclude=waivers(refusal))
    assert_serves(tmp_path / "new", STALE[case][1](new, constant, X))
    bridge.convert(tmp_path / "new", tmp_path / "again", like=template)
    assert_serves(tmp_path / "again", STALE[case][1](new, constant, X))


@pytest.mark.parametrize("exporter", ["tf", "jax2tf"])
@pytest.mark.parametrize("case", WRITTEN_DOWN)
def test_one_that_no_weight_made_needs_no_waiver(case, exporter, tmp_path):
    template, new = exported(tmp_path / "old", weights(), WRITTEN_DOWN[case], exporter), weights()
    bridge.jax.save(tmp_path / "new", new, like=template)
    assert_serves(tmp_path / "new", WRITTEN_DOWN[case](new, X))


@pytest.mark.parametrize("case", ["centroid", "pruning mask", "one norm"])
def test_a_loaded_model_refuses_one_too(case, tmp_path):
    loaded = tf.saved_model.load(str(stale(tmp_path / "old", case, "tf")[0]))
    before = loaded.w.numpy()
    bridge.jax.save(tmp_path / "new", weights())
    with pytest.raises(bridge.MismatchError, match="If the old weights made it"):
        bridge.tf.restore(tmp_path / "new", loaded)
    np.testing.assert_array_equal(loaded.w, before)


@pytest.mark.filterwarnings("ignore:the drafted rules fail")
@pytest.mark.parametrize("exporter", ["tf", "jax2tf"])
@pytest.mark.parametrize("case", ["centroid", "column norms", "pruning mask", "one norm"])
def test_only_rules_that_passed_a_check_vouch_for_one(case, exporter, tmp_path):
    template, constant, working_it_out = stale(tmp_path / "old", case, exporter)
    old, new = bridge.jax.load(template, like=weights()), weights()

    def having_it(p, x):
        return STALE[case][1](p, constant, x)

    graph = bridge.tf.trace(template, X)
    assert not bridge.suggest(graph, like=bridge.jax.trace(old, X, call=working_it_out)).check.ok
    unchecked = bridge.suggest(template, like=old).accept().inverse()
    with pytest.raises(bridge.MismatchError, match="If the old weights made it") as refusal:
        bridge.jax.save(tmp_path / "new", new, like=template, rules=unchecked)
    bridge.jax.save(tmp_path / "new", new, like=template, rules=unchecked, exclude=waivers(refusal))
    port = bridge.jax.trace(jax.tree.map(jnp.asarray, old), X, call=having_it)
    drafts = {"there": bridge.suggest(port, like=graph), "back": bridge.suggest(graph, like=port).inverse()}
    for name, rules in drafts.items():
        bridge.jax.save(tmp_path / name, new, like=template, rules=bridge.Rules.from_toml(rules.to_toml()))
        assert_serves(tmp_path / name, having_it(new, X))


def test_a_live_model_vouches_for_one_that_its_code_has(tmp_path):
    template, constant, _ = stale(tmp_path / "old", "centroid", "tf")

    class Model(tf.Module):
        def __init__(self, centroid):
            self.w, self.b, self.v = map(tf.Variable, weights().values())
            self.serve = tf.function(
                lambda x: (x @ self.w + self.b - centroid()) ** 2 @ self.v, input_signature=[tf.TensorSpec(X.shape)]
            )

    same = Model(lambda: constant)
    bridge.tf.save(tmp_path / "new", same, like=template)
    assert_serves(tmp_path / "new", same.serve(X))
    other = Model(lambda: tf.reduce_mean(other.w, 0))
    with pytest.raises(bridge.MismatchError, match="If the old weights made it"):
        bridge.tf.save(tmp_path / "refused", other, like=template)
