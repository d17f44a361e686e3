"""Which layer is which: sure where names tell, a question where they do not."""

import keras
import numpy as np
import pytest
import tf_keras

import bridge
from bridge.cli.main import main
from tests.frameworks import tf_write
from tests.support import assert_same


def keras_run(path, *names):
    model = tf_keras.Sequential([tf_keras.Input((4,)), *(tf_keras.layers.Dense(4, name=name) for name in names)])
    return tf_write(path, model=model)


def flax_tree(*names):
    return {"params": {name: {"kernel": np.zeros((4, 4), "f4"), "bias": np.zeros(4, "f4")} for name in names}}


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (["b", "a"], ["b", "a"]),
        (["query_proj", "key_proj"], ["QueryProj", "KeyProj"]),
        (["block_10", "block_2", "block_1"], ["blocks/10", "blocks/2", "blocks/1"]),
        (["fc1", "fc2", "head"], ["fc_1", "fc_2", "logits"]),
        (["dense", "dense_1"], ["dense", "dense_1"]),
        (["dense_0", "dense_1"], ["Dense_0", "Dense_1"]),
    ],
)
def test_names_settle_it(ours, theirs, tmp_path):
    path, like = keras_run(tmp_path / "c", *ours), flax_tree(*theirs)
    params = bridge.jax.load(path, like=like, rules=bridge.suggest(path, like).accept())["params"]
    for a, b in zip(ours, theirs):
        assert_same(params[b]["kernel"], bridge.open(path)[f"{a}/kernel"].read())


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (["a", "b"], ["p", "q"]),
        (["dense", "dense_1"], ["Dense_0", "Dense_1"]),
        (["dense_1", "dense_2"], ["Dense_0", "Dense_1"]),
        (["dense_1", "dense_2"], ["dense", "dense_1"]),
        (["layer1", "layer2"], ["layers_0", "layers_1"]),
    ],
)
def test_order_and_shape_settle_nothing(ours, theirs, tmp_path):
    path, like = keras_run(tmp_path / "c", *ours), flax_tree(*theirs)
    rules = bridge.suggest(path, like)
    assert [set(entry.candidates) for entry in rules.undecided] == [{f"params/{name}" for name in theirs}] * 2
    for partial in (False, True):
        with pytest.raises(bridge.RuleError, match="2 questions undecided"):
            bridge.jax.load(path, like=like, rules=bridge.Rules.from_toml(rules.to_toml()), partial=partial)
    decided = bridge.suggest(path, like, pairs={ours[0]: f"params/{theirs[1]}"})
    params = bridge.jax.load(path, like=like, rules=decided.accept())["params"]
    assert_same(params[theirs[0]]["kernel"], bridge.open(path)[f"{ours[1]}/kernel"].read())


def test_repeated_layers_become_one_pattern(tmp_path):
    path = keras_run(tmp_path / "c", *(f"block_{i}" for i in range(12)))
    rules = bridge.suggest(path, flax_tree(*(f"layers_block_{i}" for i in range(12))))
    assert rules.rules == (bridge.Rule("block_{i}/{weight}", "params/layers_block_{i}/{weight}"),)


def test_the_map_command(tmp_path, capsys):
    source, like, file = keras_run(tmp_path / "c", "a", "b"), str(tmp_path / "like"), str(tmp_path / "rules.toml")
    bridge.jax.save(like, flax_tree("p", "q"))
    draft, convert = (
        ["map", source, "--like", like, "-o", file],
        ["convert", source, str(tmp_path / "out"), "--like", like, "--rules", file],
    )
    assert (main(draft), main(convert), main(draft)) == (1, 2, 2)
    with open(file, "a") as rules:
        rules.write('[[rule]]\nfrom = "a/{w}"\nto = "params/q/{w}"\n[[rule]]\nfrom = "b/{w}"\nto = "params/p/{w}"')
    assert main(convert) == 0
    capsys.readouterr()
    assert main([*draft, "--pair", "a=params/q", "--dry-run"]) == 0
    assert "b/kernel -> params/p/kernel" in " ".join(capsys.readouterr().out.split())


def test_real_saved_models_map_onto_themselves_in_flax_form(corpus):
    source = bridge.open(corpus / "sm2-keras-lstm")
    cell = {f"i{g}": {"kernel": np.zeros((3, 32), "f4")} for g in "ifgo"}
    cell |= {f"h{g}": {"kernel": np.zeros((32, 32), "f4"), "bias": np.zeros(32, "f4")} for g in "ifgo"}
    like = {"LSTMCell_0": cell, "Dense_0": {"kernel": np.zeros((32, 1), "f4"), "bias": np.zeros(1, "f4")}}
    params = bridge.jax.load(source, like=like, rules=bridge.suggest(source, like).accept())
    assert_same(params["LSTMCell_0"]["hg"]["kernel"], source["lstm/lstm_cell/recurrent_kernel"][:, 64:96])


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_subclass_goes_by_its_attributes(library, tmp_path):
    class Net(library.Model):
        def __init__(self):
            super().__init__()
            self.enc, self.dec = library.layers.Dense(4), library.layers.Dense(4)
            self.embed, self.norm = library.layers.Embedding(4, 4), library.layers.LayerNormalization()

        def call(self, x):
            return self.dec(self.norm(self.enc(self.embed(x))))

    model, like = Net(), flax_tree("dec", "enc")
    model(np.zeros((1, 2), "i4"))
    like["params"] |= {
        "E": {"embedding": np.zeros((4, 4), "f4")},
        "N": dict.fromkeys(["scale", "bias"], np.zeros(4, "f4")),
    }
    path = tf_write(tmp_path / "c", model=model)
    assert "model/norm/gamma" in list(bridge.open(path)) and "model/enc/kernel" in bridge.open(path)
    params = bridge.jax.load(path, like=like, rules=bridge.suggest(path, like).accept())["params"]
    assert_same(params["enc"]["kernel"], model.enc.kernel.numpy())
