"""An NNX list is keyed like a sequence, but has fields of its own and leaves its functions out."""

import json

import numpy as np
import pytest
from flax import nnx

import bridge
from bridge.formats import description
from tests.frameworks import jax, orbax_restore
from tests.support import assert_same


def model(seed):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), jax.nn.relu, nnx.Linear(2, 2, rngs=rngs))


@pytest.mark.parametrize("to", ["orbax", "tf", "safetensors", "npz", "flax"])
def test_a_model_with_a_list_of_layers_comes_back(to, tmp_path):
    saved = model(0)
    bridge.jax.save(tmp_path / "c", saved, to=to)
    assert_same(bridge.jax.load(tmp_path / "c", like=model(1))(np.ones(2)), saved(np.ones(2)))
    if to == "orbax":
        assert_same(orbax_restore(tmp_path / "c")["layers"]["2"]["kernel"]["value"], saved.layers[2].kernel[...])


def test_a_store_that_recorded_the_list_as_a_sequence_opens(tmp_path):
    saved = model(0)
    bridge.jax.save(tmp_path / "c", saved)
    sidecar = json.loads((tmp_path / "c/bridge.json").read_text())
    del sidecar["crc32c"]
    sidecar["containers"] = [[path, "list" if path == ["layers"] else kind] for path, kind in sidecar["containers"]]
    (tmp_path / "c/bridge.json").write_bytes(description.dumps(sidecar))
    assert_same(bridge.open(tmp_path / "c")["layers/2/kernel"].read(), saved.layers[2].kernel[...])
