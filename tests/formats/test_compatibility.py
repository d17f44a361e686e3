"""What was stored once opens for good, and old versions of our neighbours still work with us."""

import configparser
import subprocess
import sys

import numpy as np
import pytest

import bridge
from tests.frameworks import jax, orbax_restore, tf_values
from tests.support import ROOT, VALUE, assert_same, random_bits, run_python, write

STORED = ROOT / "tests/stored"


@pytest.mark.parametrize("path", ["store", "tf/ckpt", "tree.safetensors"])
def test_version_1_of_a_pytree(path):
    tree = bridge.jax.load(STORED / "v1" / path)
    assert tree.pop("key") == jax.random.key(7)
    w = tree.pop("w")
    assert_same(w, np.arange(8, dtype="f4").reshape(4, 2))
    assert w.sharding.spec == jax.P("x", None) and dict(w.sharding.mesh.shape) == {"x": 2}
    text = {} if "safetensors" in path else {"text": "é"}
    assert tree == {"a.b": 1, "a": {"b": 2.5}, "pair": (True, None), "by_number": {3: []}, **text}


def test_version_1_of_a_tf_checkpoint(tmp_path):
    checkpoint = bridge.open(STORED / "v1/store-of-tf")
    assert checkpoint["tied"] is checkpoint["v"] and orbax_restore(STORED / "v1/store-of-tf")["tied"] == 1.5
    bridge.convert(checkpoint, tmp_path / "c", to="tf")
    values = tf_values(tmp_path / "c")
    assert (values["tied" + VALUE], values["words" + VALUE].tolist()) == (1.5, [b"a", b"\xff"])


def environment(path, *requirements):
    run_python("-m", "uv", "venv", "--python", sys.executable, path)
    run_python("-m", "uv", "pip", "install", "--python", path, *requirements)
    return path / "bin/python"


OLD_ORBAX = """
import sys, numpy as np, orbax.checkpoint as ocp
assert ocp.__version__ == "0.6.4"
plain = ocp.StandardCheckpointer().restore(sys.argv[1])
for tree in (plain, ocp.StandardCheckpointer().restore(sys.argv[1], plain)):
    assert tree["big"].tobytes() == np.load(sys.argv[2]).tobytes()
    assert tree["layers"][1].dtype.name == "bfloat16" and tree["n"] == 3 and tree["none"] is None
"""


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="those releases have no wheels for this Python")
def test_orbax_0_6_4_restores_the_store(tmp_path):
    python = environment(tmp_path / "venv", "orbax-checkpoint==0.6.4", "jax==0.4.34", "tensorstore==0.1.71")
    big = random_bits((1001, 700))
    np.save(tmp_path / "big.npy", big)
    tree = {"big": big, "layers": [np.ones(2, "f4"), random_bits((2,), "bfloat16")], "n": 3, "none": None}
    bridge.jax.save(tmp_path / "s", tree)
    subprocess.run([python, "-c", OLD_ORBAX, tmp_path / "s", tmp_path / "big.npy"], check=True)


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="those releases have no wheels for this Python")
def test_the_lower_bounds_of_our_dependencies_work(tmp_path):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    python = environment(tmp_path / "venv", *setup["options"]["install_requires"].replace(">=", "==").split())
    source = write(tmp_path / "c", {"w": random_bits((600, 600), "bfloat16")}, "tf")
    real = [
        path
        for name in ("tf2-sonnet-convnet", "orbax-v1", "flax-dncnn")
        if (path := ROOT.parent / "shared/corpus" / name).exists()
    ]
    for number, path in enumerate([source, STORED / "v1/store", *real]):
        for command in (["convert", path, tmp_path / str(number)], ["diff", path, tmp_path / str(number)]):
            subprocess.run([python, "-m", "bridge", *command], check=True, cwd=ROOT)
        assert bridge.diff(path, tmp_path / str(number)).equal
