"""Published npz, Equinox and TF files, against the hashes that the stock readers gave."""

import json

import pytest

import bridge
from tests.frameworks import tf_values
from tests.support import CORPUS, run_python, sha256

FOLDER = CORPUS.with_name("corpus-keras-jax")
WITH_NO_FRAMEWORK = """
import sys
sys.modules.update(dict.fromkeys(["jax", "tensorflow", "keras", "flax", "equinox", "orbax"]))
import bridge
bridge.convert(sys.argv[1], sys.argv[2] + "/store")
bridge.convert(sys.argv[2] + "/store", sys.argv[2] + "/tf", to="tf")
"""


@pytest.mark.skipif(not FOLDER.is_dir(), reason=f"the published files are not at {FOLDER}")
@pytest.mark.parametrize("name", ["npz-flat-weights", "eqx-adept", "tf2-keras-nested"])
def test_goes_to_the_store_and_on_to_tf_with_no_framework(name, tmp_path):
    case = json.loads((FOLDER / "expected.json").read_text())[name]
    run_python("-c", WITH_NO_FRAMEWORK, FOLDER / name, tmp_path)
    source, written = bridge.open(FOLDER / name / case["open"]), bridge.open(tmp_path / "tf")
    in_tf = tf_values(tmp_path / "tf")
    assert len(source) == len(written) == len(case["tensors"])
    for key, want in case["tensors"].items():
        value = in_tf[written[source[key].name].key]
        assert (value.dtype.name, list(value.shape), sha256(value)) == (want["dtype"], want["shape"], want["sha256"])
