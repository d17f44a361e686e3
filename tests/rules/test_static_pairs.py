"""Each of several models or towers is held to its own vocabulary and statistics."""

import re

import keras
import numpy as np
import pytest
import tf_keras

import bridge
from tests.frameworks import tf
from tests.tf.test_own_code import HOLDERS, X

WORDS = tf.constant([["a"], ["b"]])
AMOUNTS = np.float32([[1], [3]])
OUTSIDE = "outside its variables"


def looking_up(words, name=None, library=keras):
    lookup = library.layers.StringLookup(vocabulary=list(words), name=name)
    return library.Sequential([library.Input((1,), dtype="string"), lookup, library.layers.Embedding(3, 2)])


def normalizing(words, name=None, library=keras):
    norm = library.layers.Normalization(mean=[ord(words[0])], variance=[4.0], name=name)
    return library.Sequential([library.Input((1,)), norm, library.layers.Dense(2)])


def rescaling(words, name=None, library=keras):
    scale = library.layers.Rescaling(ord(words[0]), name=name)
    return library.Sequential([library.Input((1,)), scale, library.layers.Dense(2)])


INPUTS = {looking_up: WORDS, normalizing: AMOUNTS, rescaling: AMOUNTS}


class Towers(keras.Model):
    def call(self, x):
        return [tower(x) for tower in self.layers]


@pytest.mark.parametrize("tower", [looking_up, normalizing])
@pytest.mark.parametrize("name", ["words", None])
@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_a_model_that_is_restored_alone_is_held_to_its_own(tower, name, library, tmp_path):
    def model(words):
        library.backend.clear_session()  # so that Keras numbers its layers anew
        return tower(words, name, library)

    student, teacher = model("ab"), tower("ba", name, library)
    bridge.tf.save(both := tmp_path / "both", tf.train.Checkpoint(student=student, teacher=teacher))
    for options in ({"partial": True}, {"include": "teacher"}):
        bridge.tf.restore(both, tf.train.Checkpoint(teacher=(same := model("ba"))), names="paths", **options)
        np.testing.assert_array_equal(same(INPUTS[tower]), teacher(INPUTS[tower]))
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.tf.restore(both, tf.train.Checkpoint(teacher=model("ab")), names="paths", **options)


def test_so_are_two_that_were_made_in_the_other_order(tmp_path):
    def models(**words):
        keras.backend.clear_session()
        return {name: looking_up(given) for name, given in words.items()}

    bridge.tf.save(tmp_path / "both", source := models(student="ab", teacher="ba"))
    bridge.tf.restore(tmp_path / "both", same := models(teacher="ba", student="ab"))
    np.testing.assert_array_equal(same["teacher"](WORDS), source["teacher"](WORDS))
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(tmp_path / "both", models(teacher="ab", student="ba"))


def test_and_two_that_rules_exchange(tmp_path):
    def models(student, teacher):
        return {"student": looking_up(student, "words"), "teacher": looking_up(teacher, "words")}

    bridge.tf.save(tmp_path / "both", source := models("ab", "ba"))
    rules = bridge.Rules([bridge.Rule("student/{a*}", "teacher/{a*}"), bridge.Rule("teacher/{a*}", "student/{a*}")])
    bridge.tf.restore(tmp_path / "both", same := models("ba", "ab"), rules=rules, names="paths")
    np.testing.assert_array_equal(same["student"](WORDS), source["teacher"](WORDS))
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(tmp_path / "both", models("ab", "ba"), rules=rules, names="paths")
    bridge.tf.restore(tmp_path / "both", models("ba", "ab"), exclude="words/static-*")


@pytest.mark.parametrize("tower", INPUTS)
def test_and_one_that_rules_take_out_of_a_checkpoint(tower, tmp_path):
    bridge.tf.save(tmp_path / "both", source := {"student": tower("ab"), "teacher": tower("ba")})
    rules = bridge.Rules([bridge.Rule("teacher/{a*}", "{a*}"), bridge.Rule("student/{a*}", drop=True)])
    bridge.convert(tmp_path / "both", tmp_path / "one", rules=rules, names="paths")
    for path, options in ((tmp_path / "both", {"rules": rules}), (tmp_path / "one", {})):
        bridge.tf.restore(path, same := tower("ba"), names="paths", **options)
        np.testing.assert_array_equal(same(INPUTS[tower]), source["teacher"](INPUTS[tower]))
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.tf.restore(path, tower("ab"), names="paths", **options)


def in_a_subclass(towers, x):
    found = Towers()
    for name, tower in towers.items():
        setattr(found, name, tower)
    found(x)
    return found


def side_by_side(towers, x):
    given = keras.Input((1,), dtype=tf.as_dtype(x.dtype).name)
    outputs = []
    for name, (first, last) in ((name, tower.layers) for name, tower in towers.items()):
        outputs.append(type(last).from_config(last.get_config() | {"name": name})(first(given)))
    return keras.Model(given, outputs)


@pytest.mark.parametrize("tower", INPUTS)
@pytest.mark.parametrize(
    ("form", "holder"), [("saved", in_a_subclass), ("saved", side_by_side), ("m.keras", side_by_side)]
)
def test_a_tower_never_passes_for_having_what_the_other_has(tower, form, holder, tmp_path):
    def model(**words):
        keras.backend.clear_session()
        return holder({name: tower(given) for name, given in words.items()}, INPUTS[tower])

    source = model(query="ab", item="ba")
    path = str(tmp_path / form)
    bridge.tf.save(path, source) if form == "saved" else source.save(path)
    options = {"partial": True, "names": "auto" if holder is side_by_side else "paths"}
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(path, model(item="ab"), **options)
    if (holder, tower) != (in_a_subclass, looking_up):  # where only Keras's numbers tell the layers apart
        with pytest.raises(bridge.MismatchError, match=OUTSIDE) as refusal:
            bridge.tf.restore(path, model(item="ba"), **options)
        options["exclude"] = re.findall("exclude='(.*?)'", str(refusal.value))
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.tf.restore(path, model(item="ab"), **options)
    bridge.tf.restore(path, same := model(item="ba"), **options)
    np.testing.assert_array_equal(np.ravel(same(INPUTS[tower])), np.ravel(source(INPUTS[tower])[1]))


def dividing(holder, **divisors):
    return {name: HOLDERS[holder](lambda x, divisor=divisor: x / divisor) for name, divisor in divisors.items()}


@pytest.mark.parametrize("holder", ["subclass", "function", "plain call"])
def test_numbers_in_code_go_with_their_models_weights(holder, tmp_path):
    bridge.tf.save(both := tmp_path / "both", source := dividing(holder, actor=255.0, critic=127.5))
    swap = bridge.Rules([bridge.Rule("actor/{a*}", "critic/{a*}"), bridge.Rule("critic/{a*}", "actor/{a*}")])
    for options, right, wrong, name in [
        ({}, {"critic": 127.5, "actor": 255.0}, {"critic": 255.0, "actor": 127.5}, "critic"),
        ({"partial": True}, {"critic": 127.5}, {"critic": 255.0}, "critic"),
        ({"rules": swap}, {"actor": 127.5, "critic": 255.0}, {"actor": 255.0, "critic": 127.5}, "actor"),
    ]:
        bridge.tf.restore(both, same := dividing(holder, **right), names="paths", **options)
        np.testing.assert_array_equal(same[name](X), source["critic"](X))
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.tf.restore(both, dividing(holder, **wrong), names="paths", **options)
    with pytest.raises(bridge.MismatchError, match="exclude='actor/") as refusal:
        bridge.tf.restore(both, dividing(holder, actor=10.0, critic=127.5))
    exclude = re.findall("exclude='(.*?)'", str(refusal.value))
    bridge.tf.restore(both, dividing(holder, actor=10.0, critic=127.5), exclude=exclude)
    with pytest.raises(bridge.MismatchError, match="exclude='critic/"):
        bridge.tf.restore(both, dividing(holder, actor=10.0, critic=33.0), exclude=exclude)


def test_the_scale_of_an_old_heads_outputs_is_no_rival_of_the_inputs(tmp_path):
    def model(divisor, head, *after):
        body = [keras.Input((3,)), keras.layers.Rescaling(1 / divisor), keras.layers.Dense(4, name="body")]
        return keras.Sequential([*body, keras.layers.Dense(len(head), name=head), *after], name="net")

    source = model(255, "price", keras.layers.Rescaling(1000.0))
    source.save(tmp_path / "m.keras")
    source.export(str(tmp_path / "export"), verbose=False)
    bridge.tf.save(tmp_path / "saved", source)
    for path in ("m.keras", "export", "saved"):
        bridge.tf.restore(tmp_path / path, same := model(255, "classes"), exclude="*price*", partial=True)
        np.testing.assert_array_equal(same.layers[1].kernel, source.layers[1].kernel)
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.tf.restore(tmp_path / path, model(127.5, "classes"), exclude="*price*", partial=True)
