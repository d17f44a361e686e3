"""`python -m tests.matrix.stores write|read FOLDER`: what one environment writes, all the others must open."""

import sys
from pathlib import Path

import numpy as np

import bridge
from tests.frameworks import (
    assert_dvariable_holds,
    assert_shards_hold,
    dvariable,
    jax,
    jax_mesh,
    orbax_restore,
    orbax_save,
    sharded,
    tf,
    tf_mesh,
    tf_values,
    tf_write,
)
from tests.jax_releases import P
from tests.support import VALUE, assert_holds, assert_same, random_bits

W, HALF = random_bits((16, 8)), random_bits((3, 5), "bfloat16")
FILES = {"flat.safetensors": "safetensors", "flat.npz": "npz", "flat.msgpack": "flax"}
PLAIN = {"step": 7, "name": "é", "nothing": None}


def write(folder):
    tree = {"w": sharded(W, jax_mesh(x=4, y=2), "x", "y"), "half": jax.numpy.asarray(HALF)}
    root = {"w": dvariable(W, tf_mesh(x=4, y=2), "x", "y"), "half": tf.Variable(HALF)}
    for to in ("orbax", "tf"):
        bridge.jax.save(folder / f"jax-as-{to}", tree | PLAIN | {"key": jax.random.key(7)}, to=to)
        bridge.tf.save(folder / f"tf-as-{to}", root, to=to)
    for file, to in FILES.items():
        bridge.jax.save(folder / file, tree, to=to)
    bridge.tf.save(folder / "run", root, step=3, metadata={"epoch": 1}, wait=False).result()
    orbax_save(folder / "stock-orbax", tree)
    tf_write(folder / "stock-tf", w=tf.Variable(W), half=tf.Variable(HALF))


def read(folder):
    writers = sorted(folder.iterdir())
    assert len(writers) > 1
    for writer in writers:
        for name in ("jax-as-orbax", "jax-as-tf", "tf-as-orbax", "tf-as-tf", "stock-orbax", "stock-tf"):
            assert_loads(writer / name, has_layout=name != "stock-tf")
        assert bridge.steps(writer / "run") == [3] and bridge.open(writer / "run").metadata == {"epoch": 1}
        for name in (*FILES, "run"):
            assert_holds(bridge.open(writer / name), {"w": W, "half": HALF})
        for name in ("jax-as-orbax", "jax-as-tf"):
            tree = bridge.jax.load(writer / name)
            assert tree["key"] == jax.random.key(7) and {key: tree[key] for key in PLAIN} == PLAIN
        for framework in ("jax", "tf"):
            assert_same(orbax_restore(writer / f"{framework}-as-orbax")["w"], W)
            assert_same(tf_values(writer / f"{framework}-as-tf")["w" + VALUE], W)


def assert_loads(path, has_layout):
    tree = bridge.jax.load(path, mesh=jax_mesh(x=2, y=4))
    assert_shards_hold(tree["w"], W)
    assert_shards_hold(tree["half"], HALF)
    assert tree["w"].sharding.spec == (P("x", "y") if has_layout else P(None, None))
    root = {"w": dvariable(np.zeros_like(W), tf_mesh(z=8), "z"), "half": tf.Variable(np.zeros_like(HALF))}
    bridge.tf.restore(path, root, include=["w", "half"])
    assert_dvariable_holds(root["w"], W)
    assert_same(root["half"].numpy(), HALF)


if __name__ == "__main__":
    {"write": write, "read": read}[sys.argv[1]](Path(sys.argv[2]).resolve())
