"""Files that both versions of Keras write, and the files that we write for them to load."""

import shutil
import zipfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import h5py
import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import bridge
from bridge.storage.local import LocalPath
from tests.keras_models import IDS, randomise, with_slots, zoo
from tests.support import assert_holds, assert_same, random_bits, snapshot, write

FILES = ["m.keras", "m.weights.h5", "m.h5"]


def name_of(variable):
    return variable.path if hasattr(variable, "path") else variable.name.removesuffix(":0")


def save(model, path):
    (model.save_weights if ".weights." in path.name else model.save)(str(path))
    return path


@pytest.fixture(scope="module", params=[keras, tf_keras], ids=["keras3", "tf_keras"])
def saved(request, tmp_path_factory):
    library, folder = request.param, tmp_path_factory.mktemp("saved")
    model = with_slots(zoo(library), library.optimizers.Adam())
    for name in FILES:
        save(model, folder / name)
    return library, model, folder


def state_of(model):
    state = {name_of(weight): weight.numpy() for weight in model.weights}
    for weight, m, v in zip(model.trainable_weights, model.optimizer._momentums, model.optimizer._velocities):
        state |= {f"optimizer/m/{name_of(weight)}": m.numpy(), f"optimizer/v/{name_of(weight)}": v.numpy()}
    return state


@pytest.mark.parametrize("file", ["m.keras", "m.h5"])
def test_names_are_the_variables_own_and_slots_follow_them(saved, file):
    _, model, folder = saved
    checkpoint = bridge.open(folder / file, exclude=["optimizer/_*"])
    assert_holds(checkpoint, state_of(model))
    assert bridge.open(folder / file)["optimizer/_iterations"].read() == 7
    assert sorted(bridge.open(folder / file, optimizer=False)) == sorted(map(name_of, model.weights))


def test_a_slot_is_tied_only_where_its_weight_is_certain(saved):
    """A weights file has neither the layers' order nor which were frozen."""
    _, model, folder = saved
    weights, whole = bridge.open(folder / "m.weights.h5"), bridge.open(folder / "m.keras")
    tied = [tensor for name, tensor in weights.items() if name.startswith("optimizer/m/")]
    assert 10 < len(tied) < len(model.trainable_weights)
    for tensor in tied:
        assert whole[tensor.key].name == f"optimizer/m/{whole[weights[tensor.name[12:]].key].name}"
    assert "layers/dense_1/kernel" in list(bridge.open(folder / "m.weights.h5", names="paths"))


OPTIMIZERS = {
    "SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.9, "centered": True}, "Adamax": {}, "Nadam": {}, "Lion": {},
    "Adam": {"amsgrad": True, "use_ema": True}, "Adagrad": {}, "Adadelta": {}, "Ftrl": {},
}  # fmt: skip


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf_keras"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_slots_have_the_names_that_they_have_in_a_tf_checkpoint(library, kind, tmp_path):
    x = library.Input((2,))
    model = library.Model(x, library.layers.Dense(2, name="b")(library.layers.Dense(2, name="a")(x)))
    with_slots(model, getattr(library.optimizers, kind)(**OPTIMIZERS[kind]))
    bridge.tf.save(tmp_path / "tf", model)
    want = {name: tensor.read() for name, tensor in bridge.open(tmp_path / "tf").items() if tensor.shape}
    for file in ("m.keras", "m.h5"):
        checkpoint = bridge.open(save(model, tmp_path / file))
        assert_holds({name: tensor for name, tensor in checkpoint.items() if tensor.shape}, want)


@pytest.mark.parametrize("file", FILES)
def test_keras_loads_what_is_written_through_a_template(saved, file, tmp_path):
    library, model, folder = saved
    before, template = snapshot(folder), bridge.open(folder / file)
    values = {name: random_bits(t.shape, t.dtype, seed) for seed, (name, t) in enumerate(template.items())}
    bridge.convert(values, tmp_path / file, like=folder / file)
    assert snapshot(folder) == before and [path.name for path in tmp_path.iterdir()] == [file]
    if file == "m.weights.h5":
        loaded = with_slots(zoo(library), library.optimizers.Adam())
        loaded.load_weights(str(tmp_path / file))
    else:  # Keras 3 cannot load its own .h5 of a model with an operator in it
        loaded = zoo(library) if (library, file) == (keras, "m.h5") else library.models.load_model(tmp_path / file)
        if (library, file) == (keras, "m.h5"):
            loaded.load_weights(tmp_path / file)
    whole = bridge.open(folder / ("m.h5" if file == "m.h5" else "m.keras"))
    for ours, theirs in zip(model.weights, loaded.weights, strict=True):
        assert_same(theirs.numpy(), values[template[whole[name_of(ours)].key].name])
    if file == "m.keras":
        assert_same(loaded.optimizer._velocities[0].numpy(), values["optimizer/v/words/embeddings"])


def small():
    model = keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(64, name="a"), keras.layers.Dense(3, name="b")], name="n"
    )
    randomise(model.weights)
    return model, {weight.path: weight.numpy() for weight in model.weights}


def test_a_folder_and_an_archive_that_was_zipped_again(tmp_path):
    (model, values), (other, new) = small(), small()
    model.save(tmp_path / "folder", zipped=False)
    zipped = shutil.make_archive(tmp_path / "again", "zip", tmp_path, "folder")
    flat = Path(shutil.make_archive(tmp_path / "flat", "zip", tmp_path / "folder")).rename(tmp_path / "flat.keras")
    for path in (tmp_path / "folder", zipped, flat):
        assert_holds(bridge.open(path), values)
    for template, out in (
        (tmp_path / "folder", "out"),
        (tmp_path / "folder", "of_folder.keras"),
        (flat, "out.keras"),
        (zipped, "of_zipped_folder.keras"),
    ):
        bridge.convert(new, tmp_path / out, like=template)
        assert_same(keras.models.load_model(tmp_path / out)(IDS), other(IDS))
    bridge.convert(new, tmp_path / "out.weights.h5", like=flat)
    model.load_weights(tmp_path / "out.weights.h5")
    assert_same(model(IDS), other(IDS))


@pytest.mark.parametrize("template, out", [("t.keras", "out.keras"), ("t", "out"), ("t", "out.keras")])
def test_a_vocabulary_goes_with_a_template_and_into_a_store(template, out, tmp_path):
    words = keras.layers.IntegerLookup()
    words.adapt([7, 7, 9])
    model = keras.Sequential([keras.Input((1,), dtype="int64"), words, keras.layers.Embedding(3, 1, name="e")])
    model.save(template := tmp_path / template, zipped=template.suffix == ".keras")
    bridge.convert(template, tmp_path / "store")
    (keys,) = bridge.open(tmp_path / "store", include="*static-keys").values()
    assert keys.read().tolist() == [7, 9]
    bridge.convert({model.weights[0].path: np.float32([[0], [1], [2]])}, tmp_path / out, like=template)
    assert keras.models.load_model(tmp_path / out)(np.int64([[9], [7], [5]])).numpy().ravel().tolist() == [2, 1, 0]


def test_a_keras_suffix_never_names_another_format(tmp_path):
    write(tmp_path / "tf", values := {"w": np.ones(2)}, "tf")
    for name in ("m.keras", "m.weights.h5", "m.h5", "m.hdf5"):
        with pytest.raises(bridge.BridgeError, match="only through a template. Pass like="):
            bridge.convert(values, tmp_path / "out" / name)
        with pytest.raises(bridge.BridgeError, match="format of its template"):
            bridge.convert(values, tmp_path / "out" / name, like=tmp_path / "tf")
    with pytest.raises(bridge.BridgeError, match="by no conversion"):
        bridge.convert(values, tmp_path / "out/m.eqx")
    assert not (tmp_path / "out").exists()


def test_a_write_replaces_only_what_it_may(tmp_path):
    model, values = small()
    template = save(model, tmp_path / "t.keras")
    with h5py.File(tmp_path / "data.weights.h5", "w") as file:
        file["x"] = 1
    bridge.convert(values, tmp_path / "out.keras", like=template)
    before = snapshot(tmp_path)
    for name, options, cause in [
        ("out.keras", {}, "exists"),
        ("t.keras", {"overwrite": True}, "never modified"),
        ("data.weights.h5", {"overwrite": True}, "never replaced"),
        ("out.h5", {}, "End its name in .keras"),
    ]:
        with pytest.raises(bridge.DestinationError, match=cause):
            bridge.convert(values, tmp_path / name, like=template, **options)
    with pytest.raises(ZeroDivisionError):
        bridge.convert(small()[1], tmp_path / "out.keras", like=template, overwrite=True, progress=lambda *_: 1 / 0)
    assert snapshot(tmp_path) == before


def test_shards_open_by_their_index_and_by_their_folder(tmp_path):
    model, values = small()
    model.save_weights(tmp_path / "s.weights.json", max_shard_size=1.1e-6)
    shards = sorted(tmp_path.glob("*.h5"))
    assert len(shards) > 1
    assert_holds(bridge.open(tmp_path / "s.weights.json"), values)
    assert_holds(bridge.open(tmp_path), values)
    shards[-1].unlink()
    with pytest.raises(bridge.DamagedError, match=f"{shards[-1].name} is missing"):
        bridge.open(tmp_path)


def test_numbered_files_are_steps(tmp_path):
    for epoch in (9, 10):
        model, values = small()
        model.save_weights(tmp_path / f"epoch-{epoch}.weights.h5")
    assert_holds(bridge.open(tmp_path), values)


def test_bfloat16_goes_both_ways(tmp_path):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, name="a", dtype="bfloat16")], name="n")
    path = save(model, tmp_path / "m.keras")
    assert_same(bridge.open(path)["n/a/kernel"].read(), model.weights[0].numpy())
    values = {"n/a/kernel": random_bits((4, 3), "bfloat16"), "n/a/bias": np.ones(3, ml_dtypes.bfloat16)}
    bridge.convert(values, tmp_path / "out.keras", like=path)
    assert_same(keras.models.load_model(tmp_path / "out.keras").weights[0].numpy(), values["n/a/kernel"])


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf_keras"])
def test_a_layer_that_two_models_share_lends_its_name_to_no_other(library, tmp_path):
    shared, x, y = library.layers.Dense(2, name="shared"), library.Input((2,)), library.Input((2,))
    tower = library.Model(x, shared(x), name="tower")
    model = library.Model(y, library.layers.Dense(2, name="head")(shared(tower(y))))
    randomise(model.weights)
    assert_holds(bridge.open(save(model, tmp_path / "m.keras")), {name_of(w): w.numpy() for w in model.weights})


class Backbone(keras.Model):
    """A Functional model whose configuration has only its own arguments, as KerasHub's have."""

    def __init__(self):
        x = keras.Input((3, 2))
        attended = keras.layers.Attention(use_scale=True, name="attend")([x, x])
        wrapped = keras.layers.SpectralNormalization(keras.layers.Dense(2, name="inner"), name="bounded")
        super().__init__(x, wrapped(attended), name="backbone")

    def get_config(self):
        return {"name": self.name}


def test_a_preset_of_a_functional_subclass(tmp_path):
    (model := Backbone()).save(tmp_path / "preset", zipped=False)
    (tmp_path / "preset/tokenizer.json").write_text("{}")
    shutil.copy(tmp_path / "preset/model.weights.h5", tmp_path / "preset/task.weights.h5")
    checkpoint = bridge.open(tmp_path / "preset")
    assert {weight.path for weight in model.layers[-1].weights} < set(checkpoint)
    assert_same(checkpoint["bounded/vector_u"].read(), model.layers[-1].vector_u.numpy())
    assert "task.weights.h5" in bridge.convert(checkpoint, tmp_path / "out", like=tmp_path / "preset").notes[0]
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "preset")
    keras.Model(model.input, model.output).save(tmp_path / "plain.keras")
    assert "attend/scale" in list(bridge.open(tmp_path / "plain.keras"))


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
def test_a_kernel_that_its_wrapper_stores_again_fits_a_model_that_has_it_once(name, tmp_path):
    def bounded():
        inner = keras.layers.SpectralNormalization(keras.layers.Dense(2, name="inner"), name="bounded")
        return keras.Sequential([keras.Input((3,)), inner], name="net")

    source, live, x = bounded(), bounded(), np.float32([[1, 2, 3]])
    live.export(tmp_path / "template", verbose=False)
    bridge.convert(save(source, tmp_path / name), tmp_path / "out", like=tmp_path / "template")
    published = tf.saved_model.load(str(tmp_path / "out"))
    np.testing.assert_allclose(published.serve(x), source(x), rtol=1e-6)
    bridge.tf.restore(tmp_path / name, live)
    np.testing.assert_array_equal(live(x), source(x))


def test_slots_go_by_their_own_order_where_weights_have_no_scopes(tmp_path):
    """As in an .h5 of Keras 3.0. With weights of one shape, the order of older optimizers would fit too."""
    layers = [keras.layers.Dense(2, use_bias=False, name=name) for name in "ab"]
    model = with_slots(keras.Sequential([keras.Input((2,)), *layers], name="n"), keras.optimizers.Adam())
    with h5py.File(save(model, tmp_path / "m.h5"), "a") as file:
        for name in "ab":
            file[f"model_weights/{name}"].move(f"n/{name}/kernel", "kernel")
            file[f"model_weights/{name}"].attrs["weight_names"] = ["kernel"]
    want = {name.replace("n/", ""): value for name, value in state_of(model).items()}
    assert_holds(bridge.open(tmp_path / "m.h5", exclude="optimizer/_*"), want)


def test_layers_of_one_name_in_two_models_are_told_apart(tmp_path):
    def tower(name):
        x = keras.Input((2,))
        return keras.Model(x, keras.layers.Dense(2, name="dense")(x), name=name)

    x, left, right = keras.Input((2,)), tower("left"), tower("right")
    model = keras.Model(x, right(left(x)))
    for file in FILES:
        checkpoint = bridge.open(save(model, tmp_path / file))
        assert_same(checkpoint["right/dense/kernel"].read(), right.weights[0].numpy())
        assert sorted(checkpoint)[:2] == ["left/dense/bias", "left/dense/kernel"]


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_reads_are_ranged_and_can_go_to_other_processes(tmp_path, monkeypatch, method):
    big = random_bits((3000, 500))
    with h5py.File(tmp_path / "w", "w") as file:
        file["layers/dense/vars/0"] = big
    with zipfile.ZipFile(tmp_path / "m.keras", "w", method, compresslevel=1) as archive:
        archive.write(tmp_path / "w", "model.weights.h5")
    fetched, read = [], LocalPath.read_into
    monkeypatch.setattr(LocalPath, "read_into", lambda *a: (fetched.append(len(a[2])), read(*a))[1])
    tensor = bridge.open(tmp_path / "m.keras")["dense/kernel"]
    assert_same(tensor[2900, 5:9], big[2900, 5:9])
    fetched.clear()  # the first read went through all of it, for its checksum
    assert_same(tensor[1200:1202], big[1200:1202])
    assert sum(fetched) < (1 << 18 if method == zipfile.ZIP_STORED else 2 << 20)
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        bridge.convert(tmp_path / "m.keras", tmp_path / "store", executor=executor)
    assert_holds(bridge.open(tmp_path / "store"), {"dense/kernel": big})


def branching():
    """Its layers come in another order than their automatic numbers."""
    tf_keras.backend.clear_session()
    layers, x = tf_keras.layers, tf_keras.Input((4,))
    skip = layers.Dense(4)(x)
    model = tf_keras.Model(x, layers.Add()([layers.Dense(4)(layers.Dense(4)(x)), skip]))
    randomise(model.weights)
    return with_slots(model, tf_keras.optimizers.Adam())


@pytest.mark.parametrize("named", ["m.h5", "m.keras", "ckpt"])
def test_a_file_with_no_names_is_matched_by_position(named, tmp_path):
    def saved_as(model, folder, name):
        (tmp_path / folder).mkdir(exist_ok=True)
        path = tmp_path / folder / name
        return model.save_weights(str(path)) or path if name == "ckpt" else save(model, path)

    model, other = branching(), branching()
    other.set_weights([weight + 1 for weight in model.get_weights()])
    files = {name: (saved_as(model, "old", name), saved_as(other, "like", name)) for name in (named, "m.weights.h5")}
    for source, target in ((named, "m.weights.h5"), ("m.weights.h5", named)):
        bridge.convert(files[source][0], tmp_path / target, like=files[target][1], partial=True)
        (loaded := branching()).load_weights(str(tmp_path / target))
        assert all(map(np.array_equal, loaded.get_weights(), model.get_weights()))
    randomise(other.optimizer.variables[1:])
    bridge.tf.restore(files["m.weights.h5"][0], other, partial=True)
    for name, value in state_of(model).items():
        assert_same(state_of(other)[name], value)


def test_a_store_remembers_that_its_layers_are_numbered_by_position(tmp_path):
    model, other = branching(), branching()
    other.set_weights([weight + 1 for weight in model.get_weights()])
    bridge.convert(save(model, tmp_path / "m.weights.h5"), tmp_path / "store")
    bridge.tf.restore(tmp_path / "store", other, partial=True)
    assert all(map(np.array_equal, other.get_weights(), model.get_weights()))
