"""`check` names the first layer that differs, and why. `suggest` says what it could not prove."""

import re
import tomllib

import flax.linen as nn
import keras
import numpy as np
import pytest

import bridge
from tests.frameworks import jax, tf
from tests.migration.crossing import assert_close, drafted, normal, random_tree, randomise, scrambled
from tests.migration.test_traced_layers import FUSED, LAYERS, SEQUENCE, Linen, attend, functional
from tests.support import assert_same

X = normal(2, 6, 6, 3)


def in_keras(k, x):
    x = k.Conv2D(8, 3, 2, "same", name="stem")(x)
    x = k.LayerNormalization(epsilon=1e-6, name="norm")(k.Reshape((9, 8))(x))
    x = x + k.MultiHeadAttention(2, 4, name="attention")(x, x)
    x = k.Dense(8, "relu", name="second")(k.Dense(8, "gelu", name="first")(k.Dropout(0.5)(x)))
    return k.LayerNormalization(epsilon=1e-6, name="last_norm")(k.Dense(3, name="head")(x))


class Net(nn.Module):
    fault: str = ""

    @nn.compact
    def __call__(self, x):
        fault = self.fault
        x = nn.Conv(8, (3, 3), 2, 1 if fault == "padding" else "SAME", name="stem")(x).reshape(-1, 9, 8)
        x = nn.LayerNorm(1e-3 if fault == "epsilon" else 1e-6, name="norm")(x)
        q, k, v = (nn.Dense(8, name=name)(x).reshape(2, 9, 4 if fault == "heads" else 2, -1) for name in "qkv")
        x = x + nn.Dense(8, name="out")(attend(k, q, v) if fault == "keys" else attend(q, k, v))
        x = nn.Dropout(0.5, deterministic=fault != "dropout")(x, rng=jax.random.key(0))
        first, second = ("second", "first") if fault == "swap" else ("first", "second")
        x = nn.Dense(8, name=second)(nn.gelu(nn.Dense(8, name=first)(x), approximate=fault == "gelu"))
        x = nn.Dense(3, name="head")(x if fault == "activation" else nn.relu(x))
        return nn.LayerNorm(1e-2 if fault == "last epsilon" else 1e-6, use_fast_variance=False, name="last_norm")(x)


TREE = random_tree(Net(), X)


@pytest.fixture(scope="module")
def model():
    model = functional(keras, in_keras, X)
    randomise(model.variables)
    return model


@pytest.fixture(scope="module")
def old(model):
    return bridge.tf.trace(model, X)


def new(fault="", x=X, tree=TREE):
    return bridge.jax.trace(tree, x, call=Net(fault).apply)


@pytest.fixture(scope="module")
def rules(old):
    return drafted(old, new())


FAULTS = {
    "epsilon": ("attention/", "params/", "norm +epsilon is 1e-6 in TF and 1e-3 in JAX"),
    "gelu": ("second", "params/second", "GELU is exact in TF and the tanh approximation in JAX"),
    "padding": ("stem", "params/stem", r"padding is \[\(0, 1\), \(0, 1\)\] in TF and \[\(1, 1\), \(1, 1\)\] in JAX"),
    "heads": ("attention/attention_output", "params/out", "heads is 2 in TF and 4 in JAX"),
    "activation": ("head", "params/head", "an activation is missing: TF has relu"),
    "swap": ("first", "params/second", "has the values of second/kernel: the layers are swapped"),
    "keys": ("attention/", "params/", "the layers are swapped"),
    "dropout": ("first", "params/first", "dropout, or other noise, is on in JAX"),
    "last epsilon": ("last_norm", "params/last_norm", "epsilon is 1e-6 in TF and 1e-2 in JAX"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_found_at_its_layer(old, rules, fault):
    source, target, cause = FAULTS[fault]
    found = bridge.check(old, new(fault), rules=rules)
    assert not found.ok and found.error > 0
    assert found.first.source.startswith(source) and found.first.target.startswith(target), found
    assert re.search(cause, str(found)), found


@pytest.mark.parametrize("fault", ["epsilon", "gelu", "padding", "heads", "activation", "dropout"])
def test_suggest_warns_of_a_fault_and_still_pairs_rightly(old, rules, fault):
    with pytest.warns(bridge.BridgeWarning, match=FAULTS[fault][2]):
        draft = bridge.suggest(old, like=new(fault))
    assert not draft.check.ok and set(draft.rules) == set(rules.rules)


def test_a_right_model_passes_and_nothing_is_changed(model, old, rules):
    before, traced, tree = model.get_weights(), new(), jax.tree.map(np.array, TREE)
    found = bridge.check(old, traced, rules=rules)
    assert found.ok and found.first is None and found.error < 1e-5
    assert not bridge.check(old, traced).ok
    assert bridge.check(old, new(tree=bridge.jax.load(old, like=TREE, rules=rules))).ok
    assert bridge.diff(traced, tree).equal
    for a, b in zip(before, model.get_weights()):
        assert_same(a, b)


def test_rtol_decides(old, rules):
    assert bridge.check(old, new("gelu"), rules=rules, rtol=0.1).ok
    assert not bridge.check(old, new(), rules=rules, rtol=1e-12).ok


def test_training_mode_in_tf_is_named_and_updates_nothing():
    model = functional(keras, lambda k, x: k.Dense(4)(k.Dropout(0.5)(k.BatchNormalization()(x))), SEQUENCE)
    before = [variable.numpy() for variable in model.variables]
    training = bridge.tf.trace(model, SEQUENCE, call=lambda x: model(x, training=True))
    assert "dropout, or other noise, is on in the source" in str(
        bridge.check(training, bridge.tf.trace(model, SEQUENCE))
    )
    for a, b in zip(before, model.variables):
        assert_same(a, b.numpy())


def test_a_missing_transpose_and_different_inputs_are_named(old, rules):
    wrong = bridge.Rules([bridge.Rule("first/kernel", "params/first/kernel", transpose=[1, 0]), *rules.rules])
    assert "right values in the wrong order" in str(bridge.check(old, new(), rules=wrong))
    assert "traced on different inputs" in str(bridge.check(old, new(x=X + 1), rules=rules))


def test_an_input_of_zeros_hides_nothing(model, rules):
    zeros = np.zeros_like(X)
    old = bridge.tf.trace(model, zeros)
    assert set(drafted(old, new(x=zeros)).rules) == set(rules.rules)
    assert not bridge.check(old, new("heads", zeros), rules=rules).ok


def test_scaling_before_or_after_a_kernel_is_no_fault():
    model = functional(keras, lambda k, x: k.Dense(4)(k.Dense(4, use_bias=False)(x * 3)), SEQUENCE)
    module = Linen(lambda x: nn.Dense(4)(nn.Dense(4, False)(x) * 3))
    tree = random_tree(module, SEQUENCE)
    drafted(bridge.tf.trace(model, SEQUENCE), bridge.jax.trace(tree, SEQUENCE, call=module.apply))


def traces(name, abstract=False):
    x, body, in_linen = LAYERS[name]
    model, module = functional(keras, body, x), Linen(in_linen)
    randomise(model.variables)
    tree, named = scrambled(random_tree(module, x))
    like = jax.eval_shape(lambda: tree) if abstract else tree
    old = bridge.tf.trace(model, tf.TensorSpec((None, *x.shape[1:])) if abstract else x)
    return model, old, like, bridge.jax.trace(like, x, call=lambda tree, x: module.apply(named(tree), x)), module, named


@pytest.mark.parametrize("name", ["attention", "four alike", "norms in a row", "channels-first flatten", "simple rnn"])
def test_abstract_traces_pair_by_structure(name):
    model, old, like, traced, module, named = traces(name, abstract=True)
    draft, x = bridge.suggest(old, like=traced), LAYERS[name][0]
    assert draft.check is None and not draft.undecided
    assert_close(jax.jit(module.apply)(named(bridge.jax.load(old, like=like, rules=draft.accept())), x), model(x))
    with pytest.raises(bridge.BridgeError, match="abstract"):
        bridge.check(old, traced)


def test_a_model_larger_than_memory_pairs():
    def trace(order):
        tree = {name: jax.ShapeDtypeStruct((1 << 20, 1 << 20), "float32") for name in order}
        x = jax.ShapeDtypeStruct((8, 1 << 20), "float32")
        return bridge.jax.trace(tree, x, call=lambda tree, x: x @ tree[order[0]] @ tree[order[1]].T)

    assert set(bridge.suggest(trace("ab"), like=trace("dc")).rules) == {bridge.Rule("a", "d"), bridge.Rule("b", "c")}


def test_a_tie_that_nothing_settles_is_a_question_that_pairs_answers():
    model, old, like, traced, module, named = traces("gated", abstract=True)
    questions = bridge.suggest(old, like=traced).undecided
    assert len(questions) == 2 and "a trial would" in questions[0].why
    gate = next(layer.name for layer in model.layers[1:] if layer.activation.__name__ == "sigmoid")
    partner = named({name: name for name in like})["params"]["Dense_2"]["kernel"]
    draft = bridge.suggest(old, like=traced, pairs={gate: partner})
    assert_close(jax.jit(module.apply)(named(bridge.jax.load(old, like=like, rules=draft)), SEQUENCE), model(SEQUENCE))


def test_one_step_is_enough_for_gates_that_share_their_sums():
    x, module = normal(2, 1, 4), Linen(lambda x: nn.RNN(nn.LSTMCell(4))(x)[:, -1])
    model = keras.Sequential([keras.Input((None, 4)), keras.layers.LSTM(4)])
    randomise(model.variables)
    tree, named = scrambled(random_tree(module, x))
    old, traced = bridge.tf.trace(model, x), bridge.jax.trace(tree, x, call=lambda t, x: module.apply(named(t), x))
    tree = bridge.jax.load(old, like=tree, rules=drafted(old, traced))
    assert_close(jax.jit(module.apply)(named(tree), SEQUENCE), model(SEQUENCE))


def test_a_head_that_one_side_has_is_reported_and_the_rest_pairs():
    def trunk(x):
        return nn.Dense(4)(attend(*FUSED["heads first"](x)))

    model = functional(keras, lambda k, x: k.Dense(4, name="classifier")(k.MultiHeadAttention(2, 4)(x, x)), SEQUENCE)
    randomise(model.variables)
    tree = random_tree(Linen(trunk), SEQUENCE)
    old, traced = bridge.tf.trace(model, SEQUENCE), bridge.jax.trace(tree, SEQUENCE, call=Linen(trunk).apply)
    with pytest.warns(bridge.BridgeWarning, match="only TF has +classifier"):
        draft = bridge.suggest(old, like=traced)
    assert not draft.undecided and "classifier" in " ".join(draft.notes)
    with pytest.warns(bridge.BridgeWarning, match="classifier/kernel"):
        tree = bridge.jax.load(old, like=tree, rules=draft.accept(), partial=True)
    assert_close(jax.jit(Linen(trunk).apply)(tree, SEQUENCE), model.layers[1](SEQUENCE, SEQUENCE))


def test_an_unused_weight_falls_back_on_names():
    root = {name: {"kernel": tf.Variable(normal(4, 4))} for name in ("used", "pooler", "spare")}
    tree = {name: {"kernel": np.zeros((4, 4), "f4")} for name in ("Spare", "Pooler", "other")}
    old = bridge.tf.trace(root, SEQUENCE, call=lambda x: x @ root["used"]["kernel"])
    traced = bridge.jax.trace(tree, SEQUENCE, call=lambda tree, x: x @ tree["other"]["kernel"])
    assert_same(
        bridge.jax.load(old, like=tree, rules=drafted(old, traced))["Pooler"]["kernel"], root["pooler"]["kernel"]
    )


def test_a_call_is_needed_for_what_is_not_callable():
    for trace in (bridge.tf.trace, bridge.jax.trace):
        with pytest.raises(bridge.BridgeError, match="call="):
            trace({}, X)


def test_a_call_that_ignores_its_weights_is_pointed_out():
    with pytest.warns(bridge.BridgeWarning, match="none of the weights"):
        bridge.jax.trace(TREE, X, call=lambda _, x: Net().apply(TREE, x))


def test_outputs_with_other_names_are_still_compared():
    def trace(name, factor):
        return bridge.jax.trace({"w": np.eye(4)}, SEQUENCE, call=lambda p, x: {"y": x @ p["w"], name: factor * x})

    assert bridge.check(trace("aux", 1), trace("other", 1)).ok
    assert not bridge.check(trace("aux", 1), trace("other", 2)).ok


def plain(names, call, *inputs, shape=(4, 4)):
    return bridge.jax.trace({name: normal(*shape) for name in names}, *inputs, call=call)


def moves(rules):
    return {(rule["from"], rule["to"]) for rule in tomllib.loads(rules.to_toml()).get("rule", ())}


def test_heads_are_not_paired_by_the_order_of_their_outputs_names():
    old = plain(["start", "end"], lambda p, x: {"start": x @ p["start"], "end": x @ p["end"]}, SEQUENCE)
    named = plain(["Start", "End"], lambda p, x: (x @ p["Start"], x @ p["End"]), SEQUENCE)
    assert moves(drafted(old, named)) == {("start", "Start"), ("end", "End")}
    with pytest.warns(bridge.BridgeWarning):
        draft = bridge.suggest(old, like=plain("ab", lambda p, x: (x @ p["a"], x @ p["b"]), SEQUENCE))
    assert "outputs whose names differ" in draft.undecided[0].why


@pytest.mark.parametrize("first, second", ["cd", "dc"])
def test_inputs_that_are_equal_by_chance_hide_nothing(first, second):
    ids = np.arange(4)
    old = plain("ab", lambda p, ids: p["a"][ids] + p["b"][np.arange(4)], ids)
    new = plain("cd", lambda p, ids: p[second][np.arange(4)] + p[first][ids], ids)
    assert moves(drafted(old, new)) == {("a", first), ("b", second)}
    old = plain("ab", lambda p, x, y: x @ p["a"] + y @ p["b"], SEQUENCE, SEQUENCE)
    new = plain("cd", lambda p, x, y: y @ p[second] + x @ p[first], SEQUENCE, SEQUENCE)
    assert moves(drafted(old, new)) == {("a", first), ("b", second)}


@pytest.mark.parametrize("mask", [-1e4, -1e9, -np.inf])
def test_a_masked_output_does_not_dwarf_the_others(mask):
    def trace(last):
        return bridge.jax.trace(
            {"w": np.eye(4)}, SEQUENCE, call=lambda p, x: last(x @ p["w"]) + np.float32([0, 0, 0, mask])
        )

    assert bridge.check(trace(jax.numpy.tanh), trace(jax.numpy.tanh)).ok
    assert bridge.check(trace(jax.numpy.tanh), trace(lambda x: x)).error > 0.1


@pytest.mark.parametrize(
    "activation, in_jax, cause",
    [
        ("relu6", nn.relu, "ReLU6 in TF and ReLU in JAX"),
        ("leaky_relu", nn.leaky_relu, "slope 0.2 in TF and leaky relu with the slope 1e-2 in JAX"),
    ],
)
def test_a_draft_is_checked_on_the_models_own_values_too(activation, in_jax, cause):
    model = functional(keras, lambda k, x: k.Dense(4)(k.Dense(4, activation)(x)), SEQUENCE)
    model.set_weights([20 * weight for weight in model.get_weights()])
    module = Linen(lambda x: nn.Dense(4)(in_jax(nn.Dense(4)(x))))
    traced = bridge.jax.trace(random_tree(module, SEQUENCE), SEQUENCE, call=module.apply)
    with pytest.warns(bridge.BridgeWarning, match=cause):
        bridge.suggest(bridge.tf.trace(model, SEQUENCE), like=traced)


def test_what_a_call_stores_on_its_model_is_put_back():
    class Remembering(tf.Module):
        def __call__(self, x):
            self.last = self.first = x @ self.w
            return self.last

    model = Remembering()
    model.w, model.last = tf.Variable(normal(4, 4)), "before"
    bridge.tf.trace(model, SEQUENCE.astype("f8"))
    assert model.last == "before" and not hasattr(model, "first")


def test_an_unused_weight_makes_way_for_the_one_that_takes_its_name():
    old, new = plain("ab", lambda p, x: x @ p["b"], SEQUENCE), plain("a", lambda p, x: x @ p["a"], SEQUENCE)
    rules = drafted(old, new)
    assert (moves(rules), rules.source_only) == ({("b", "a")}, ("a",))


def test_which_of_a_row_of_like_layers_is_the_extra_one_is_an_assumption():
    x = jax.ShapeDtypeStruct((2, 4), "float32")
    old, new = plain("ab", lambda p, x: x @ p["a"] @ p["b"], x), plain("c", lambda p, x: x @ p["c"], x)
    assert bridge.suggest(old, like=new).assumed[0].startswith("b is the layer that the other side lacks")
