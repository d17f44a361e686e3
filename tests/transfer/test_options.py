"""Every option does what it says or says why not, and a call leaves the process as it found it."""

import collections
import gc
import pickle
import warnings

import numpy as np
import pytest

import bridge
from bridge.cli.main import main
from bridge.formats.tensorflow import bundle
from tests.frameworks import orbax_restore, tf, tf_values, tf_write
from tests.support import ROOT, VALUE, assert_holds, assert_same, write

RUN = ROOT / "tests/stored/v1/run"
W = {"w": np.float32([1, 2])}


def test_a_step_or_item_that_an_open_checkpoint_is_not(tmp_path):
    latest = bridge.open(RUN)
    for choice in ({"step": 1}, {"item": "other"}):
        with pytest.raises(bridge.FormatError, match="is one checkpoint, with no"):
            bridge.convert(latest, tmp_path / "out", **choice)
    assert bridge.convert(latest, tmp_path / "out", step=2, item="default").tensors == 1


def test_names_apply_to_an_open_checkpoint_and_leave_it_unchanged(tmp_path):
    checkpoint = bridge.open(tf_write(tmp_path / "c", w=tf.Variable(1.0)))
    assert list(bridge.open(checkpoint, names="keys")) == ["w" + VALUE]
    assert list(checkpoint) == ["w"]


@pytest.mark.parametrize(
    "option",
    [{"item": 1}, {"step": "1"}, {"step": -1}, {"names": "key"}, {"include": 3}, {"optimizer": "no"}, {"rules": [1]}],
    ids=str,
)
def test_a_wrong_argument_is_named(option):
    with pytest.raises(bridge.BridgeError, match=f"^{next(iter(option))}=") as caught:
        bridge.open(RUN, **option)
    assert not isinstance(caught.value, bridge.DamagedError)


def test_an_unknown_keyword_is_refused_everywhere(tmp_path):
    for call in (bridge.open, bridge.verify, bridge.jax.load, bridge.tf.load):
        with pytest.raises(TypeError, match="'stpe'"):
            call(RUN, stpe=1)
    with pytest.raises(TypeError, match="'stpe'"):
        bridge.jax.save(tmp_path / "out", W, stpe=1)


def test_options_with_no_effect_warn_at_the_callers_line(tmp_path):
    template = write(tmp_path / "template", W, "tf")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        bridge.convert(W, tmp_path / "silent", like=template)
        assert not caught
        bridge.convert(W, tmp_path / "a", like=template, to="orbax")
        bridge.convert(W, tmp_path / "b", cast=True)
        bridge.jax.load(RUN, partial=True)
        bridge.jax.save(tmp_path / "c", W, resize=True, wait=False).result()
    assert len(caught) == 4 and "Leave out to='orbax'" in str(caught[0].message)
    assert {warning.filename for warning in caught} == {__file__}


@pytest.mark.parametrize("bug", [AttributeError, KeyError, TypeError, ValueError])
def test_a_bug_of_ours_is_not_called_damage(bug, tmp_path, monkeypatch, capsys):
    path = str(write(tmp_path / "c", W, "tf"))

    def broken(*_):
        raise bug("oops")

    monkeypatch.setattr(bundle, "data_file", broken)
    with pytest.raises(bug):
        bridge.verify(path)
    assert main(["ls", path]) == 2
    assert "bug in checkpoint-bridge" in (said := capsys.readouterr().err) and "Traceback" not in said
    for arguments in (["ls", path, "--debug"], ["--debug", "ls", path]):
        assert main(arguments) == 2 and "Traceback" in capsys.readouterr().err


def test_the_garbage_collector_stays_on(tmp_path):
    seen = []
    bridge.convert(RUN, tmp_path / "out", progress=lambda *_: seen.append(gc.isenabled()))
    assert seen and all(seen)


@pytest.mark.parametrize("to", ["orbax", "tf", "safetensors"])
def test_an_open_checkpoint_pickles(to, tmp_path):
    rules = bridge.Rules([bridge.Rule("w", "v", scale=2.0)], target_only=["extra"])
    checkpoint = bridge.open(write(tmp_path / "c", W, to), optimizer=False, rules=rules)
    assert "missing" not in checkpoint
    copy = pickle.loads(pickle.dumps(checkpoint))
    assert_holds(copy, {"v": 2 * W["w"]})
    assert bridge.jax.load(copy, like={"v": np.zeros(2, "f4"), "extra": 7})["extra"] == 7


def test_a_nest_of_arrays_is_written_as_a_pytree_would_be(tmp_path):
    pair = collections.namedtuple("Pair", "a b")
    nest = {
        "driver": "text",
        "layers": [W, (np.int8(3), None)],
        "pair": pair(1, 2.5),
        "by_number": {0: W["w"]},
        "no": {},
    }
    bridge.convert(nest, tmp_path / "nest")
    bridge.jax.save(tmp_path / "tree", nest)
    np.testing.assert_equal(bridge.open(tmp_path / "nest").tree(), bridge.open(tmp_path / "tree").tree())
    assert_same(orbax_restore(tmp_path / "nest")["layers"][0]["w"], W["w"])
    bridge.convert(nest, tmp_path / "tf", to="tf")
    assert_same(tf_values(tmp_path / "tf")["layers/0/w" + VALUE], W["w"])


@pytest.mark.parametrize(
    "leaf",
    [object(), np.array([None]), np.ma.array([1, 2], mask=[0, 1]), tf.ones(2)],
    ids=lambda leaf: type(leaf).__name__,
)
def test_a_leaf_that_cannot_be_written_is_named(leaf, tmp_path):
    with pytest.raises(bridge.BridgeError, match="the leaf 'a/b' cannot be saved"):
        bridge.convert({"a": {"b": leaf}}, tmp_path / "out")
