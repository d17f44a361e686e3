"""KerasHub's presets, laid out as its `save_to_preset` does, and rules that were drafted for their live models."""

import json
import shutil

import keras
import pytest

import bridge
from tests.keras_models import randomise
from tests.rules.test_moved_layers import assert_gives, drafted
from tests.support import assert_same


class Scale(keras.layers.Layer):
    """The file only numbers its weight."""

    def build(self, shape):
        self.scale = self.add_weight(name="scale", shape=shape[-1:])

    def call(self, x):
        return x * self.scale


class ToyBackbone(keras.Model):
    def __init__(self):
        x = inputs = keras.Input((4,))
        for number in range(2):
            x = keras.layers.Dense(4, name=f"layer_{number}")(Scale()(x))
        super().__init__(inputs, x)

    def get_config(self):
        return {"name": self.name}


class ToyTask(keras.Model):
    def __init__(self, has_a_head):
        backbone = ToyBackbone()
        x = backbone(backbone.input)
        super().__init__(backbone.input, keras.layers.Dense(4, name="logits")(x) if has_a_head else x * 2)
        self.backbone = backbone
        randomise(self.weights)

    def get_config(self):
        return {"backbone": keras.saving.serialize_keras_object(self.backbone)}


def save_to_preset(task, folder, is_sharded):
    folder.mkdir()
    for name, model in (("config.json", task.backbone), ("task.json", task)):
        (folder / name).write_text(json.dumps(keras.saving.serialize_keras_object(model)))
    (folder / "metadata.json").write_text(json.dumps({"keras_version": keras.version()}))
    if is_sharded:
        task.backbone.save_weights(folder / "model.weights.json", max_shard_size=100 / 2**30)
    else:
        task.backbone.save_weights(folder / "model.weights.h5")
    if len(task.weights) > len(task.backbone.weights):
        keras.saving.save_weights(task, folder / "task.weights.h5", objects_to_skip=_layers_of(task.backbone))


def load_preset(task, folder):
    if (folder / "task.weights.h5").exists():
        keras.saving.load_weights(task, folder / "task.weights.h5", objects_to_skip=_layers_of(task.backbone))
    task.backbone.load_weights(next(folder.glob("model.weights.*")))


def _layers_of(model):
    return [model, *model.layers]


@pytest.mark.parametrize("has_a_head, is_sharded", [(True, False), (True, True), (False, True)])
def test_rules_for_a_task_fit_its_preset_both_ways(has_a_head, is_sharded, tmp_path):
    first, second = ToyTask(has_a_head), ToyTask(has_a_head)
    rules = drafted(first, first.weights, tmp_path)
    save_to_preset(second, preset := tmp_path / "preset", is_sharded)
    assert_gives(preset, rules, second.weights)

    params = {f"w{number}": array for number, array in enumerate(first.get_weights())}
    bridge.convert(params, tmp_path / "out", like=preset, rules=rules.inverse())
    assert {file.name for file in (tmp_path / "out").iterdir()} == {file.name for file in preset.iterdir()}
    load_preset(second, tmp_path / "out")
    for got, want in zip(second.get_weights(), first.get_weights(), strict=True):
        assert_same(got, want)
    with pytest.raises(bridge.DestinationError, match="the output is a folder"):
        bridge.convert(params, tmp_path / "out.keras", like=preset, rules=rules.inverse())


def test_a_backbone_does_not_pass_for_its_task(tmp_path):
    task = ToyTask(has_a_head=True)
    save_to_preset(task, preset := tmp_path / "preset", is_sharded=True)
    with pytest.raises(bridge.MismatchError, match="logits/kernel +not in the target"):
        bridge.tf.restore(preset, other := ToyBackbone())
    bridge.tf.restore(preset / "model.weights.json", other)
    assert_same(other.get_weights()[0], task.backbone.get_weights()[0])

    bridge.convert(preset / "model.weights.json", tmp_path / "shards", like=preset / "model.weights.json")
    shutil.rmtree(preset)
    (other := ToyBackbone()).load_weights(tmp_path / "shards/model.weights.json")
    assert_same(other.get_weights()[-1], task.backbone.get_weights()[-1])
