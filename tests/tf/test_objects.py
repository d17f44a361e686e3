"""Live TF objects, against what stock TF saves and restores."""

import warnings

import keras
import numpy as np
import pytest
import tf_keras

import bridge
from bridge.core import dtypes
from tests.formats.test_tensorflow import NUMERIC, through_store, trained
from tests.frameworks import GRAPH, tf, tf_values, tf_write
from tests.support import assert_same, flip_bit, largest_file, random_bits, write


def assert_same_files(a, b):
    ours, theirs = tf_values(a), tf_values(b)
    assert ours.keys() == theirs.keys()
    for key in theirs.keys() - {GRAPH}:
        assert_same(ours[key], theirs[key])


@pytest.mark.parametrize("writer", ["keras3", "tf-keras", "legacy"])
@pytest.mark.parametrize("as_root", [False, True])
def test_keras_saves_and_restores_as_in_stock_tf(writer, as_root, tmp_path):
    library = keras if writer == "keras3" else tf_keras

    def checkpoint():
        model = trained(library, (library.optimizers.legacy if writer == "legacy" else library.optimizers).Adam())
        extra = {"optimizer": model.optimizer, "epoch": tf.Variable(np.random.randint(99))}
        return tf.train.Checkpoint(model, **extra) if as_root else tf.train.Checkpoint(model=model, **extra)

    saved, by_us, by_tf = checkpoint(), checkpoint(), checkpoint()
    stock = saved.write(str(tmp_path / "stock"))
    bridge.tf.save(tmp_path / "ours", saved, to="tf")
    assert_same_files(tmp_path / "ours", stock)
    assert sorted(bridge.open(tmp_path / "ours")) == sorted(bridge.open(stock))
    by_tf.restore(str(tmp_path / "ours")).assert_consumed()
    assert not bridge.tf.restore(stock, by_us).missing
    assert_same_files(by_us.write(str(tmp_path / "again")), stock)


def test_save_counter_carries_on(tmp_path):
    first = tf.train.Checkpoint(v=tf.Variable(1.0))
    manager = tf.train.CheckpointManager(first, str(tmp_path / "run"), 3)
    manager.save(), manager.save()
    second = tf.train.Checkpoint(v=tf.Variable(0.0))
    bridge.tf.restore(tmp_path / "run", second)
    assert second.save(str(tmp_path / "next")).endswith("-3")
    bridge.tf.restore(tmp_path / "run", {"v": second.v})
    bridge.tf.restore(write(tmp_path / "plain", {"v": np.float32(7)}), second)
    assert (second.v.numpy(), second.save_counter.numpy()) == (7, 3)


def test_a_dict_root_is_left_as_it_was(tmp_path):
    root = {"layers": [tf.Variable(1.0)], "by_number": {3: tf.Variable(2.0)}}
    bridge.tf.save(tmp_path / "c", root)
    bridge.tf.restore(tmp_path / "c", root)
    assert type(root["layers"]) is list and sorted(bridge.open(tmp_path / "c")) == ["by_number/3", "layers/0"]


def test_fills_a_loaded_saved_model(tmp_path):
    module = tf.Module()
    module.w, module.layers = tf.Variable([1.0, 2.0]), [tf.Variable(3.0)]
    module.f = tf.function(lambda: module.w * module.layers[0], input_signature=[])
    tf.saved_model.save(module, str(tmp_path / "model"))
    loaded = tf.saved_model.load(str(tmp_path / "model"))
    bridge.tf.restore(write(tmp_path / "new", {"w": np.float32([5, 6]), "layers/0": np.float32(2)}), loaded)
    assert loaded.f().numpy().tolist() == [10, 12]


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_fills_a_loaded_export_by_layer_name(library, tmp_path):
    trained(library, "sgd").export(str(tmp_path / "export"))
    other, loaded = trained(library, "sgd"), tf.saved_model.load(str(tmp_path / "export"))
    bridge.tf.restore(tf_write(tmp_path / "c", model=other), loaded, optimizer=False)
    x = np.ones((1, 4), np.float32)
    np.testing.assert_allclose(loaded.serve(x), other(x), atol=1e-6)


def test_a_failed_restore_assigns_nothing(tmp_path):
    path = write(tmp_path / "c", {"a": np.ones(4, "f4"), "b": np.ones(5000, "f4")})
    root = {"a": tf.Variable(np.zeros(4, "f4")), "b": tf.Variable(np.zeros(5000, "f2")), "c": tf.Variable(0.0)}
    with pytest.raises(bridge.MismatchError, match="2 problems"):
        bridge.tf.restore(path, root)
    flip_bit(largest_file(path), 10_000)
    with pytest.raises(bridge.DamagedError, match="tensor 'b'"):
        bridge.tf.restore(path, root, partial=True, cast=True)
    assert not root["a"].numpy().any()
    report = bridge.tf.restore(path, {"a": root["a"], "c": root["c"]}, partial=True)
    assert (report.missing, report.unused, root["a"].numpy().sum()) == (("c",), ("b",), 4)
    with pytest.raises(bridge.MismatchError, match="nothing matched"):
        bridge.tf.restore(path, {"c": root["c"]}, partial=True)


def test_layers_that_swapped_places_are_an_error(tmp_path):
    def model(*names):
        return tf_keras.Sequential([tf_keras.Input((2,)), *(tf_keras.layers.Dense(2, name=name) for name in names)])

    with pytest.raises(bridge.MismatchError, match="matches both a/kernel and b/kernel"):
        bridge.tf.restore(tf_write(tmp_path / "c", model=model("a", "b")), {"model": model("b", "a")})


def test_layers_that_keras_3_hides_in_lists_are_saved(tmp_path):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.blocks, self.named = [keras.layers.Dense(2), keras.layers.Dense(2)], {"x": keras.layers.Dense(2)}
            self.head = keras.layers.Dense(2)

        def call(self, x):
            return self.head(self.named["x"](self.blocks[1](self.blocks[0](x))))

    first, second, x = Net(), Net(), np.ones((1, 2), "f4")
    second(x)
    want = first(x)
    assert bridge.tf.save(tmp_path / "c", {"net": first}).tensors == 8
    bridge.tf.restore(tmp_path / "c", {"net": second})
    assert_same(second(x), want)


class Notes(tf.train.experimental.PythonState):
    text = ""

    def serialize(self):
        return self.text

    def deserialize(self, text):
        self.text = text.decode()


class Stack(tf.__internal__.tracking.AutoTrackable):
    def __init__(self):
        self.parts = [0.0, 0.0]


def _save_stacks(trackables, file_prefix):
    values = [tf.constant(list(stack.parts)) for stack in trackables.values()]
    names = [f"stacked:{name}" for name in trackables]
    tf.raw_ops.SaveV2(prefix=file_prefix, tensor_names=names, shape_and_slices=[""] * len(names), tensors=values)
    return file_prefix


def _restore_stacks(trackables, merged_prefix):
    for name, stack in trackables.items():
        (value,) = tf.raw_ops.RestoreV2(
            prefix=merged_prefix, tensor_names=[f"stacked:{name}"], shape_and_slices=[""], dtypes=[tf.float32]
        )
        stack.parts = value.numpy().tolist()


def register_stack_saver():
    from tensorflow.python.saved_model import registration

    registration.register_checkpoint_saver(
        name="stacks", predicate=lambda obj: isinstance(obj, Stack), save_fn=_save_stacks, restore_fn=_restore_stacks
    )


register_stack_saver()


@pytest.mark.parametrize("route", ["files", "save", "restore"])
def test_tables_iterators_and_savers_are_carried(route, tmp_path):
    def state():
        table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        inner = tf.train.Checkpoint(table=table, stack=Stack(), v=tf.Variable(0.0))
        return tf.train.Checkpoint(data=iter(tf.data.Dataset.range(9)), notes=Notes(), inner=inner)

    old, new = state(), state()
    old.inner.table.insert(["a", "b"], [1, 2]), next(old.data), next(old.data), old.inner.v.assign(4)
    old.notes.text, old.inner.stack.parts = "hello", [5.0, 6.0]
    if route == "save":
        bridge.tf.save(tmp_path / "c", old, to="tf")
    else:
        old.write(str(tmp_path / "c"))
    back = through_store(tmp_path / "c", tmp_path)
    if route == "restore":
        bridge.tf.restore(tmp_path / "store", new)
    else:
        new.read(back).assert_consumed()
    assert next(new.data) == 2 and new.inner.table.lookup(tf.constant("b")) == 2 and new.inner.v.numpy() == 4
    assert new.notes.text == "hello" and list(new.inner.stack.parts) == [5, 6]


@pytest.mark.parametrize("size", [3, 70_000])
def test_every_dtype_loads_and_saves(size, tmp_path):
    values = {
        name: random_bits((size,), name) for name in NUMERIC if name not in dtypes.QUANTIZED and "fnuz" not in name
    }
    values["string"] = np.array([b"a\0", b""], object)
    loaded = bridge.tf.load(write(tmp_path / "c", values))
    bridge.tf.save(tmp_path / "again", loaded)
    for name, want in values.items():
        assert_same(loaded[name].numpy(), want)
    assert bridge.diff(tmp_path / "c", tmp_path / "again").equal


def test_load_gives_a_trackable_that_trains(tmp_path):
    path = write(tmp_path / "c", {"enc/layers/0/w": np.ones(50_000, "f4"), "variables/x": np.int32(1)}, "tf")
    loaded = bridge.tf.load(path)
    loaded.enc.layers[0].w.assign_add(np.ones(50_000, "f4"))
    assert loaded.enc.layers[0].w.numpy().sum() == 100_000 and loaded.variables.x.numpy() == 1
    tf.train.Checkpoint(loaded).read(str(path)).assert_consumed()
    assert loaded.enc.layers[0].w.numpy().sum() == 50_000


def test_a_name_based_checkpoint_goes_by_variable_name(tmp_path):
    tf.compat.v1.train.Saver({"enc/w": tf.Variable(3.0)}).save(None, str(tmp_path / "c"))
    variable = tf.Variable(0.0, name="enc/w")
    bridge.tf.restore(tmp_path / "c", {"anything": variable})
    assert variable.numpy() == 3


@pytest.mark.parametrize("optimizers", [tf_keras.optimizers, tf_keras.optimizers.legacy])
def test_fills_a_loaded_keras_saved_model_from_another(optimizers, tmp_path):
    models = [trained(tf_keras, optimizers.Adam()) for _ in range(2)]
    for number, model in enumerate(models):
        model.save(str(tmp_path / str(number)))
    loaded, x = tf.saved_model.load(str(tmp_path / "0")), np.ones((1, 4), "f4")
    bridge.tf.restore(tmp_path / "1", loaded)
    np.testing.assert_allclose(loaded(x), models[1](x), atol=1e-6)


@pytest.mark.parametrize("writer", ["keras3", "tf-keras", "legacy"])
def test_keras_resumes_from_what_was_loaded_and_saved(writer, tmp_path):
    library = keras if writer == "keras3" else tf_keras

    def checkpoint():
        model = trained(library, (library.optimizers.legacy if writer == "legacy" else library.optimizers).Adam())
        return tf.train.Checkpoint(model=model, optimizer=model.optimizer)

    stock, resumed = checkpoint().write(str(tmp_path / "stock")), checkpoint()
    bridge.tf.save(tmp_path / "ours", bridge.tf.load(stock), to="tf")
    assert_same_files(tmp_path / "ours", stock)
    assert sorted(bridge.open(tmp_path / "ours")) == sorted(bridge.open(stock))
    resumed.read(str(tmp_path / "ours")).assert_consumed()
    assert_same_files(resumed.write(str(tmp_path / "again")), stock)


def job(trained=False):
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    v, optimizer = tf.Variable([1.0, 2.0]), tf_keras.optimizers.legacy.Adam(0.1)
    state = tf.train.Checkpoint(v=v, tied=[v], optimizer=optimizer, table=table, notes=Notes(), stack=Stack())
    state.input = tf.train.Checkpoint(data=iter(tf.data.Dataset.range(9)))
    if trained:
        optimizer.apply_gradients([(tf.constant([1.0, -3.0]), v)]), table.insert(["k"], [5]), next(state.input.data)
        state.notes.text, state.stack.parts = "hello", [5.0, 6.0]
    return state


def loaded_job(folder, **options):
    with pytest.warns(bridge.BridgeWarning, match="iterator"):
        return bridge.tf.load(job(trained=True).write(str(folder / "stock")), **options)


@pytest.mark.parametrize("route", ["alone", "by keys", "in a Checkpoint", "nested", "through the store"])
def test_slots_tables_and_python_state_survive_loading_and_saving(route, tmp_path):
    loaded, new = loaded_job(tmp_path, names="keys" if route == "by keys" else "auto"), job()
    root = {"nested": {"job": loaded}, "in a Checkpoint": tf.train.Checkpoint(loaded)}.get(route, loaded)
    if route == "through the store":
        bridge.tf.save(tmp_path / "store", root)
        bridge.convert(tmp_path / "store", tmp_path / "ours", to="tf")
    else:
        bridge.tf.save(tmp_path / "ours", root, to="tf")
    status = (tf.train.Checkpoint(job=new) if route == "nested" else new).read(str(tmp_path / "ours"))
    uninterrupted = job(trained=True)
    for state in (new, uninterrupted):
        state.optimizer.apply_gradients([(tf.constant([0.5, 2.0]), state.v)])
    status.assert_consumed()
    assert_same(new.v.numpy(), uninterrupted.v.numpy())
    assert new.table.lookup(tf.constant("k")) == 5 and next(new.input.data) == 1
    assert new.notes.text == "hello" and list(new.stack.parts) == [5, 6]


def test_edits_to_what_was_loaded_are_saved(tmp_path):
    loaded, new = loaded_job(tmp_path), job()
    loaded.v = tf.Variable([7.0, 8.0])
    loaded.optimizer.iter.assign(40)
    loaded.optimizer.extra, loaded.also = tf.Variable(3.0), {"v": loaded.v}
    del loaded.notes
    bridge.tf.save(tmp_path / "ours", loaded, to="tf")
    new.also = {"v": new.v}
    new.read(str(tmp_path / "ours")).expect_partial()
    new.optimizer._create_all_weights([new.v])
    assert (new.v.numpy().tolist(), new.optimizer.iterations.numpy(), new.notes.text) == ([7, 8], 40, "")
    np.testing.assert_allclose(new.optimizer.get_slot(new.v, "m"), [0.1, -0.3], rtol=1e-6)
    saved = bridge.open(tmp_path / "ours")
    assert saved["optimizer/extra"].read() == 3 and saved["also/v"].key == saved["v"].key


def test_state_that_is_saved_apart_from_its_graph_is_warned_of(tmp_path):
    loaded = loaded_job(tmp_path)
    with pytest.warns(bridge.BridgeWarning, match="optimizer/m/v.* plain variables"):
        bridge.tf.save(tmp_path / "parts", {"v": loaded.v, "optimizer": loaded.optimizer})
    with warnings.catch_warnings(action="error", category=bridge.BridgeWarning):
        bridge.tf.save(tmp_path / "weights", {"v": loaded.v})
        bridge.tf.save(tmp_path / "whole", loaded)


@pytest.mark.parametrize(
    "declared, stored", [([None], (3,)), ([None], (0,)), ([None, 2], (3, 2)), (tf.TensorShape(None), (2, 3, 1))]
)
def test_a_variable_with_an_open_shape_takes_the_stored_one(declared, stored, tmp_path):
    def state(shape):
        return tf.train.Checkpoint(v=tf.Variable(random_bits(shape), shape=declared))

    start = [size or 1 for size in declared or [None]]
    path, by_tf, by_us = state(stored).write(str(tmp_path / "c")), state(start), state(start)
    by_tf.read(path).assert_consumed()
    bridge.tf.restore(path, by_us)
    assert by_us.v.numpy().shape == stored
    assert_same(by_us.v.numpy(), by_tf.v.numpy())


def test_the_fixed_sizes_of_an_open_shape_still_bind():
    root = {"v": tf.Variable(np.zeros((1, 2), "f4"), shape=[None, 2])}
    for shape in [(3, 4), (3,)]:
        with pytest.raises(bridge.MismatchError):
            bridge.tf.restore({"v": np.ones(shape, "f4")}, root)
    bridge.tf.restore({"v": np.ones((3, 4), "f4")}, root, resize=True)
    assert root["v"].numpy().shape == (3, 2)


def test_a_loaded_variable_is_not_replaced_by_a_value_that_would_not_be_saved(tmp_path):
    bridge.tf.save(tmp_path / "c", {"w": tf.Variable(4.0)}, to="tf")
    loaded = bridge.tf.load(tmp_path / "c")
    with pytest.raises(bridge.BridgeError, match="assign"):
        loaded.w = loaded.w + 10
    loaded.w = tf.Variable(5.0)
    bridge.tf.save(tmp_path / "d", loaded)
    assert bridge.open(tmp_path / "d")["w"].read() == 5


def test_a_load_keeps_an_object_whose_only_variable_is_tied(tmp_path):
    def tied(value):
        embed, head = tf.Module(), tf.Module()
        embed.w = head.w = tf.Variable([value])
        return tf.train.Checkpoint(embed=embed, head=head)

    loaded = bridge.tf.load(tied(1.0).write(str(tmp_path / "old")))
    assert loaded.head.w is loaded.embed.w
    loaded.head.w.assign([2.0])
    bridge.tf.save(tmp_path / "new", loaded, to="tf")
    (other := tied(0.0)).read(str(tmp_path / "new")).assert_consumed()
    assert other.head.w.numpy() == 2
