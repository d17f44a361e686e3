"""Published Keras and JAX files, against the hashes that the stock readers gave."""

import hashlib
import json

import numpy as np
import pytest

import bridge
from tests.frameworks import tf_values
from tests.keras_models import KERAS_CORPUS
from tests.support import run_python, sha256

pytestmark = pytest.mark.skipif(not KERAS_CORPUS.is_dir(), reason=f"the published files are not at {KERAS_CORPUS}")
EXPECTED = json.loads((KERAS_CORPUS / "expected.json").read_text()) if KERAS_CORPUS.is_dir() else {}
CASES = list(EXPECTED)
WITH_NO_FRAMEWORK = """
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "keras", "tf_keras", "jax", "flax", "equinox", "orbax"]))
import bridge
corpus, out, *cases = sys.argv[1:]
for case in cases:
    bridge.convert(f"{corpus}/{case}", f"{out}/{case}/store")
    bridge.convert(f"{out}/{case}/store", f"{out}/{case}/tf", to="tf")
"""


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    run_python("-c", WITH_NO_FRAMEWORK, KERAS_CORPUS, out := tmp_path_factory.mktemp("converted"), *CASES)
    return out


@pytest.mark.parametrize("case", CASES)
def test_goes_to_the_store_and_on_to_tf_with_no_framework(case, converted):
    source = bridge.open(KERAS_CORPUS / case / EXPECTED[case]["open"])
    written, in_tf = bridge.open(converted / case / "tf"), tf_values(converted / case / "tf")
    assert len(source) == len(EXPECTED[case]["tensors"]) and sorted(written) == sorted(source)
    for key, want in EXPECTED[case]["tensors"].items():
        got = np.asarray(in_tf[written[source[key].name].key])
        assert (got.dtype.name, list(got.shape), sha256(got)) == (want["dtype"], want["shape"], want["sha256"])
    assert not [name for name in source if "vars/" in name or "_variables/" in name]


NAMES = {
    "eqx-adept": {"9": "9"},
    "npz-flat-weights": {"w_rec": "w_rec"},
    "h5-keras1-2016-weights": {"convolution2d_2/convolution2d_2_W": "convolution2d_2/W"},
    "h5-keras1-bilstm": {"model_weights/bidirectional_1/backward_lstm_1_U_f": "bidirectional_1/backward_lstm_1/U_f"},
    "h5-keras2-drqn": {"lstm_1/lstm_1/recurrent_kernel:0": "lstm_1/recurrent_kernel"},
    "h5-keras2-xception": {
        "optimizer_weights/iterations:0": "optimizer/iterations",
        "optimizer_weights/Variable:0": "optimizer/m/batch_normalization_1/beta",
        "optimizer_weights/Variable_90:0": "optimizer/v/separable_conv2d_2/depthwise_kernel",
    },
    "h5-keras3-weights": {"layers/conv2d_1/vars/0": "conv2d_1/kernel", "optimizer/vars/11": "optimizer/v/dense/kernel"},
    "h5-tfkeras-gesture": {"optimizer_weights/Adam/dense_1/bias/v:0": "optimizer/v/dense_1/bias"},
    "keras-2.13-bilstm": {
        "_layer_checkpoint_dependencies/bidirectional_2/backward_layer/cell/vars/1": (
            "bidirectional_27/backward_lstm_25/lstm_cell/recurrent_kernel"
        ),
        "_layer_checkpoint_dependencies/batch_normalization/vars/3": "batch_normalization_14/moving_variance",
    },
    "keras-3.7-transformer": {
        "layers/dense_1/vars/0": "dense_2/kernel",
        "optimizer/vars/9": "optimizer/v/multi_head_attention/key/bias",
    },
    "keras-3.9-mlp": {"layers/dense_3/vars/1": "sequential/dense_3/bias", "optimizer/vars/0": "optimizer/_iterations"},
}
DIGESTS = {
    "eqx-adept": "d8e9c6369e54",
    "h5-keras1-2016-weights": "db7115b5a26f",
    "h5-keras1-bilstm": "5011c5ec0233",
    "h5-keras2-drqn": "a58a9a474978",
    "h5-keras2-xception": "49b29d2ef3ce",
    "h5-keras3-weights": "a8828756e9b6",
    "h5-tfkeras-bilstm": "98493d2fed86",
    "h5-tfkeras-gesture": "a74d07272d0e",
    "h5-tfkeras-nested": "a2c14a036e1b",
    "keras-2.13-bilstm": "dbdbdac95ad2",
    "keras-3.7-transformer": "089a2722d825",
    "keras-3.9-mlp": "2fe027c64538",
    "npz-flat-weights": "a4809996e452",
    "tf2-keras-nested": "feed1dd92f6e",
}


@pytest.mark.parametrize("case", NAMES)
def test_default_names_stay(case):
    checkpoint = bridge.open(KERAS_CORPUS / case)
    assert {key: checkpoint[key].name for key in NAMES[case]} == NAMES[case]


@pytest.mark.parametrize("case", CASES)
def test_no_default_name_changes(case):
    """They are in users' rules and stores. NAMES has some to read, and this holds them all."""
    names = sorted(f"{tensor.key} {name}" for name, tensor in bridge.open(KERAS_CORPUS / case).items())
    assert hashlib.sha256("\n".join(names).encode()).hexdigest()[:12] == DIGESTS[case], names


def test_names_are_those_of_the_same_models_saved_model():
    ours, theirs = (bridge.open(KERAS_CORPUS / case) for case in ("h5-tfkeras-nested", "tf2-keras-nested"))
    assert {name: tensor.shape for name, tensor in ours.items()}.items() <= {
        name: tensor.shape for name, tensor in theirs.items()
    }.items()
