"""A checkpoint that is replaced while it is open gives its old values or an error."""

import os
import pickle

import flax.serialization
import numpy as np
import pytest
import tensorstore as ts

import bridge
from tests.frameworks import ocp, tf, tf_write
from tests.support import write


def values(number):
    return {name: np.full((64, 64), number, np.float32) for name in "ab"}


def by_orbax(**options):
    return lambda path, new: ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(path, new, force=True)


def as_zarr(**metadata):
    def in_place(path, new):
        for name, value in new.items():
            spec = {"driver": "zarr", "kvstore": f"file://{path}/{name}", "metadata": {"chunks": [32, 64], **metadata}}
            ts.open(spec, create=True, open=True, shape=value.shape, dtype=ts.float32).result().write(value).result()

    return in_place


def with_its_old_time(path, new):
    path.write_bytes(flax.serialization.to_bytes(new))
    os.utime(path, (1000, 1000))


WRITERS = {
    **{to: lambda path, new, to=to: write(path, new, to, overwrite=True) for to in ("orbax", "tf", "safetensors")},
    "stock TF": lambda path, new: tf_write(path, **{name: tf.Variable(value) for name, value in new.items()}),
    "TF V1": lambda path, new: tf.raw_ops.Save(filename=str(path), tensor_names=list(new), data=list(new.values())),
    "stock Orbax": by_orbax(),
    "Orbax without OCDBT": by_orbax(use_ocdbt=False),
    "zarr": as_zarr(compressor=None),
    "zarr with blosc": as_zarr(),
    "Flax, keeping its time": with_its_old_time,
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("rewrites", [1, 2])
def test_an_open_checkpoint_never_gives_new_values(writer, rewrites, tmp_path):
    WRITERS[writer](tmp_path / "c", values(1))
    checkpoint = bridge.open(tmp_path / "c")
    assert checkpoint["a"][:32].max() == 1
    sent = pickle.loads(pickle.dumps(checkpoint))
    for number in range(rewrites):
        WRITERS[writer](tmp_path / "c", values(2 + number))
    for opened in (checkpoint, sent):
        for name in "ab":
            try:
                assert (opened[name][32:] == 1).all()
            except bridge.DamagedError as error:
                assert "after the checkpoint was opened" in str(error) or "missing" in str(error)
    assert bridge.open(tmp_path / "c")["b"][0, 0] == 1 + rewrites


@pytest.mark.parametrize("before, after", [(0, 2), (1, 0)])
def test_a_chunk_that_appears_or_goes_is_a_change(before, after, tmp_path):
    write_zarr = as_zarr(compressor=None, dtype="<f4", fill_value=0)
    write_zarr(tmp_path, values(before))
    checkpoint = bridge.open(tmp_path / "a")
    write_zarr(tmp_path, values(after))
    with pytest.raises(bridge.DamagedError, match="after the checkpoint was opened"):
        checkpoint["a"].read()


def test_a_conversion_whose_source_is_replaced_commits_nothing(tmp_path):
    def replace_source(done, total):
        WRITERS["stock TF"](tmp_path / "c", values(2))

    WRITERS["stock TF"](tmp_path / "c", {name: np.ones((1024, 1024), "f4") for name in "ab"})
    rules = bridge.Rules([bridge.Rule("a", transpose=[1, 0])])
    with pytest.raises(bridge.DamagedError, match="changed after"):
        bridge.convert(tmp_path / "c", tmp_path / "out", rules=rules, progress=replace_source, memory="4MiB")
    assert not (tmp_path / "out").exists()
