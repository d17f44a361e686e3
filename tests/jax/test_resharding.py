import base64
import json

import numpy as np
import pytest
from jax.experimental.array_serialization import serialization

import bridge
from bridge.cli.main import main
from bridge.storage.local import LocalPath
from tests.frameworks import assert_shards_hold, jax, jax_mesh, orbax_restore, orbax_save, sharded, tf
from tests.jax_releases import P, needs_jax, set_mesh
from tests.support import assert_same, random_bits, run_python, write

W = random_bits((16, 8))


def abstract(shape, dtype, mesh, *spec, **options):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, P(*spec), **options))


@pytest.fixture
def saved(tmp_path):
    bridge.jax.save(tmp_path / "saved", {"w": sharded(W, jax_mesh(x=4, y=2), "x", "y")})
    return tmp_path / "saved"


def test_8_to_4_to_1_to_8_and_transposed(saved, tmp_path):
    for n, mesh in enumerate([jax_mesh(x=2, y=2), jax_mesh(x=1, y=1), jax_mesh(x=4, y=2), jax_mesh(y=4, x=2)]):
        tree = bridge.jax.load(saved, mesh=mesh)
        assert tree["w"].sharding == jax.NamedSharding(mesh, P("x", "y"))
        assert_shards_hold(tree["w"], W)
        bridge.jax.save(saved := tmp_path / str(n), tree)
        assert_same(orbax_restore(saved)["w"], W)


def test_axes_that_are_missing_or_do_not_divide_warn_once(tmp_path):
    mesh = jax_mesh(x=2, y=2)
    bridge.jax.save(tmp_path / "c", {"a": sharded(W[:2], mesh, "x", "y"), "b": sharded(W, mesh, "x", "y")})
    with pytest.warns(bridge.BridgeWarning, match="x=8 does not divide.*no axis 'y'") as caught:
        tree = bridge.jax.load(tmp_path / "c", mesh=jax_mesh(x=8))
    assert len(caught) == 1 and tree["a"].is_fully_replicated and tree["b"].sharding.spec == P("x", None)
    assert_shards_hold(tree["b"], W)


@pytest.mark.parametrize("memory_kind", [memory.kind for memory in jax.devices()[0].addressable_memories()])
def test_the_targets_sharding_wins(saved, memory_kind):
    like = {"w": abstract(W.shape, W.dtype, jax_mesh(jax.devices()[::-1], rows=8), "rows", memory_kind=memory_kind)}
    array = bridge.jax.load(saved, like=like, mesh=jax_mesh(x=2))["w"]
    assert array.sharding == like["w"].sharding and array.sharding.memory_kind == memory_kind
    assert_shards_hold(array, W)


@needs_jax(0, 7, 0)
def test_abstract_targets_under_an_explicit_mesh(saved):
    mesh = jax.make_mesh((2, 4), ("a", "b"), axis_types=(jax.sharding.AxisType.Explicit,) * 2)
    with set_mesh(mesh):
        like = jax.eval_shape(lambda: {"w": jax.numpy.zeros(W.shape, out_sharding=P("b", "a"))})
        array = bridge.jax.load(saved, like=like)["w"]
        assert (array + array).sharding.spec == P("b", "a")
    assert array.sharding == jax.NamedSharding(mesh, P("b", "a"))
    assert_shards_hold(array, W)
    assert_shards_hold(bridge.jax.load(saved, like=like)["w"], W)


def test_a_source_with_no_layouts(tmp_path):
    values = {"big": random_bits((250, 512)), "small": W}
    path, mesh = write(tmp_path / "c", values, "tf"), jax_mesh(x=4, y=2)
    assert bridge.jax.load(path, mesh=mesh)["big"].sharding == jax.NamedSharding(mesh, P(None, None))
    tree = bridge.jax.load(path, mesh=mesh, shard=True)
    assert (
        tree["big"].addressable_shards[0].data.nbytes * 8 == values["big"].nbytes and tree["small"].is_fully_replicated
    )
    assert_shards_hold(tree["big"], values["big"])


@pytest.mark.parametrize("to", ["orbax", "tf"])
def test_each_byte_is_written_once_and_read_once(to, tmp_path, monkeypatch):
    values = random_bits((2048, 2048))
    bridge.jax.save(tmp_path / "c", {"w": sharded(values, jax_mesh(x=4, y=2), "x")}, to=to)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 1.01 * values.nbytes
    sizes, read_into = [], LocalPath.read_into
    monkeypatch.setattr(
        LocalPath, "read_into", lambda self, at, out: (sizes.append(len(out)), read_into(self, at, out))
    )
    array = bridge.jax.load(tmp_path / "c", like={"w": abstract(values.shape, "f4", jax_mesh(x=4, y=2), None, "x")})[
        "w"
    ]
    assert_shards_hold(array, values)
    assert sum(sizes) < 1.01 * values.nbytes
    assert len({shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards}) == 8


def test_ls_shows_layouts(saved, capsys):
    main(["ls", str(saved)])
    assert "(x, y) on x=4,y=2" in capsys.readouterr().out


def test_shardings_of_absent_devices_load_on_one_cpu(tmp_path):
    values = random_bits((64, 8))
    path = orbax_save(tmp_path / "o", {"gpu": jax.numpy.asarray(values), "pod": jax.numpy.asarray(values)})
    shardings = {
        "gpu": {"sharding_type": "SingleDeviceSharding", "device_str": "cuda:0"},
        "pod": {
            "sharding_type": "NamedSharding",
            "shape": [16, 4],
            "axis_names": ["d", "m"],
            "partition_spec": ["d", "m"],
        },
    }
    (path / "_sharding").write_text(
        json.dumps({base64.b64encode(k.encode()).decode(): json.dumps(v) for k, v in shardings.items()})
    )
    assert bridge.open(path)["pod"].layout.mesh.size == 64 and bridge.jax.load(path)["pod"].sharding.num_devices == 8
    code = "import bridge, sys; print(*(v.tobytes().hex() for v in bridge.jax.load(sys.argv[1]).values()))"
    assert run_python("-c", code, path).split() == [values.tobytes().hex()] * 2


@pytest.mark.parametrize("to", ["orbax", "tf"])
def test_zero_size_arrays_replicated(to, tmp_path):
    tree = {
        "none": sharded(np.zeros((0, 4), "f4"), jax_mesh(x=8)),
        "split": sharded(np.zeros((8, 0), "f4"), jax_mesh(x=8), "x"),
    }
    bridge.jax.save(tmp_path / "c", tree, to=to)
    for loaded in (bridge.jax.load(tmp_path / "c"), bridge.jax.load(tmp_path / "c", like=tree)):
        assert loaded["none"].shape == (0, 4) and loaded["none"].sharding.num_devices == 8
    assert bridge.tf.load(tmp_path / "c").none.shape == (0, 4)


def test_a_pmap_state(tmp_path):
    state = jax.pmap(lambda i: {"step": 0 * i + 5, "w": jax.numpy.ones(3)})(np.arange(8))
    bridge.jax.save(tmp_path / "c", state)
    assert jax.pmap(lambda s: s["step"])(bridge.jax.load(tmp_path / "c", like=state)).tolist() == [5] * 8
    per_device = {"step": tf.Variable([0] * 8), "w": tf.Variable(np.zeros((8, 3), "f4"))}
    bridge.tf.restore(tmp_path / "c", per_device)
    single = {"step": tf.Variable(0, dtype=tf.int64), "w": tf.Variable(np.zeros(3, "f4"))}
    bridge.tf.restore(tmp_path / "c", single, unreplicate=True)
    assert per_device["step"].numpy().sum() == 40 and single["step"].numpy() == 5
    assert bridge.jax.load(tmp_path / "c", unreplicate=True)["w"].shape == (3,)
    with pytest.raises(bridge.MismatchError, match="replica 1 differs"):
        bridge.jax.save(tmp_path / "d", jax.pmap(lambda i: {"i": i})(np.arange(8)), unreplicate=True)


def test_fewer_axes_cast_and_resize(tmp_path):
    values = np.arange(16, dtype=np.int32).reshape(8, 2)
    bridge.jax.save(tmp_path / "a", [sharded(values, jax_mesh(x=4, y=2), "x", "y")])
    assert_shards_hold(
        bridge.jax.load(tmp_path / "a", like=[abstract((8, 2), "i4", jax_mesh(x=4, y=2), "x")])[0], values
    )
    bridge.jax.save(tmp_path / "b", [sharded(values, jax_mesh(x=2, y=2), "x", "y"), jax.numpy.int32(7)])
    like = [abstract((12, 2), "f4", jax_mesh(x=4, y=2), "x", "y"), abstract((), "f4", jax_mesh(x=8))]
    padded, scalar = bridge.jax.load(tmp_path / "b", like=like, cast=True, resize=True)
    assert_shards_hold(padded, np.pad(values, ((0, 4), (0, 0))).astype("f4"))
    assert [float(shard.data) for shard in scalar.addressable_shards] == [7.0] * 8
    for allowed, needed in (("cast", "resize"), ("resize", "cast")):
        with pytest.raises(bridge.MismatchError, match=f"{needed}=True"):
            bridge.jax.load(tmp_path / "b", like=like, **{allowed: True})


@pytest.mark.parametrize("ocdbt", [False, True])
def test_array_serialization_folders(ocdbt, tmp_path):
    array = sharded(W, jax_mesh(x=4, y=2), "x", "y")
    spec = serialization.get_tensorstore_spec(str(tmp_path / "run/first"), ocdbt=ocdbt)
    bare = json.loads(json.dumps(spec))
    manager = serialization.GlobalAsyncCheckpointManager()
    manager.serialize([array], [spec], on_commit_callback=lambda: None)
    manager.wait_until_finished()
    with_metadata = bare | {"metadata": {"shape": [16, 8], "chunks": [4, 4], "compressor": {"id": "zstd"}}}
    for path in (bare, with_metadata, *([] if ocdbt else [tmp_path / "run/first"])):
        assert_shards_hold(bridge.jax.load(path, like=array), W)
    assert_same(bridge.open(tmp_path / "run")["first"].read(), W)


@needs_jax(0, 7)
def test_partial_sums_are_refused():
    mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    with pytest.raises(bridge.BridgeError, match="partial sums"):
        bridge.jax.from_sharding(jax.NamedSharding(mesh, P(unreduced={"x"})), 1)


def test_sharded_prng_keys(tmp_path):
    keys = sharded(jax.random.split(jax.random.key(0), 8), jax_mesh(x=8), "x")
    bridge.jax.save(tmp_path / "c", {"keys": keys})
    for like in (None, {"keys": keys}):
        loaded = bridge.jax.load(tmp_path / "c", like=like)["keys"]
        assert loaded.sharding.is_equivalent_to(keys.sharding, 1)
        assert_same(jax.random.key_data(loaded), jax.random.key_data(keys))
