"""What release f73d919 promised. That release made everything in tests/stored/v1, so none of it is ever edited."""

import hashlib
import inspect
import json
import re

import numpy as np
import pytest

import bridge
from bridge.cli.main import main
from bridge.transfer.public_checkpoint import record_of
from tests.frameworks import jax, tf
from tests.support import CORPUS, ROOT, assert_same

V1 = ROOT / "tests/stored/v1"
NAMES = json.loads((V1 / "names.json").read_text())

SELECTION = {"names": "paths", "rules": bridge.Rules(), "include": "w", "exclude": None, "optimizer": False}
READING = {"step": 1, "item": "default", "unreplicate": False, **SELECTION}
FIT = {"partial": True, "cast": True, "resize": True}
SAVING = {"overwrite": True, "step": 3, "keep": 1, "wait": True, "memory": "64MiB", "timeout": 5, **SELECTION}

POSITIONAL = {
    "open": "path",
    "convert": "src dst",
    "diff": "a b",
    "verify": "path",
    "suggest": "src like",
    "jax.save": "path tree",
    "jax.load": "path",
    "jax.from_sharding": "sharding ndim",
    "jax.to_sharding": "layout mesh",
    "tf.save": "path root",
    "tf.restore": "path root",
    "tf.load": "path",
    "tf.from_dtensor": "layout",
    "tf.to_dtensor": "layout mesh",
    "Mesh": "axis_names shape",
    "Layout": "mesh spec",
    "Rule": "from_ to",
    "Rules": "rules",
    "Rules.load": "path",
    "Rules.from_toml": "text",
}
FLAGS = {
    "convert": "--to --like --partial --cast --resize --overwrite --dry-run --memory --scheduler",
    "ls": "--aliases --json",
    "diff": "--atol --rtol",
    "verify": "",
    "map": "--like --pair -o --output --overwrite --dry-run",
}


@pytest.mark.parametrize("name", POSITIONAL)
def test_positional_arguments_keep_their_names(name):
    function = bridge
    for part in name.split("."):
        function = getattr(function, part)
    parameters = inspect.signature(function).parameters.values()
    assert [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD] == POSITIONAL[name].split()


def test_every_keyword_is_still_taken(tmp_path):
    run, variable = V1 / "run", tf.Variable([0.0])
    assert bridge.open(run, **READING)["w"].read() == 1
    assert bridge.verify(run, **READING).ok and bridge.diff(run, run / "1", atol=0, rtol=0, **READING).equal
    writing = {"overwrite": True, "memory": 1 << 26, "executor": None, "dry_run": False, "progress": lambda *_: None}
    bridge.convert(run, tmp_path / "a", to="tf", like=V1 / "tf-run", **FIT, **writing, **READING)
    assert bridge.open(tmp_path / "a")["w"].read() == 1
    assert bridge.jax.load(run, like={"w": np.zeros(1, "f4")}, mesh=None, shard=False, **FIT, **READING)["w"] == 1
    assert bridge.tf.load(run, mesh=None, shard=False, **READING).w.numpy() == 1
    assert bridge.tf.restore(run, {"w": variable}, **FIT, **READING).ok and variable.numpy() == 1
    for save, value in ((bridge.jax.save, jax.numpy.ones(1)), (bridge.tf.save, variable)):
        save(tmp_path / "b", {"w": value}, to="orbax", like=run, unreplicate=False, **FIT, **SAVING)
        assert bridge.open(tmp_path / "b", step=3)["w"].read() == 1
    assert not bridge.suggest(run, run, pairs={}, optimizer=True, step=1, item="default", names="auto").undecided


def test_classes_keep_their_members():
    checkpoint = bridge.open(V1 / "store")
    members = {
        bridge.Checkpoint: (checkpoint, "format path tree keys items values get"),
        bridge.Tensor: (checkpoint["w"], "name key aliases shape dtype nbytes layout read"),
        bridge.Report: (bridge.verify(checkpoint), "ok summary tensors nbytes mapping missing unused problems notes"),
        bridge.Diff: (bridge.diff(checkpoint, checkpoint), "equal compared differences"),
        bridge.Mesh: (checkpoint["w"].layout.mesh, "axis_names shape axes size to_json from_json"),
        bridge.Layout: (checkpoint["w"].layout, "mesh spec regions to_json from_json"),
        bridge.Rules: (bridge.Rules(), "load from_toml save to_toml inverse undecided notes rules slots source_only"),
    }
    for kind, (instance, names) in members.items():
        assert isinstance(instance, kind)
        assert [name for name in names.split() if not hasattr(instance, name)] == []
    for error in ("Format", "Damaged", "Mismatch", "Rule", "Destination", "Storage"):
        assert issubclass(getattr(bridge, f"{error}Error"), bridge.BridgeError)
    assert issubclass(bridge.BridgeWarning, UserWarning)


@pytest.mark.parametrize("command", FLAGS)
def test_commands_keep_their_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    wanted = f"{FLAGS[command]} --step --item --names --no-optimizer"
    if command != "map":
        wanted += " --include --exclude --unreplicate --rules --reverse"
    assert set(wanted.split()) <= set(re.findall(r"-[\w-]+", capsys.readouterr().out))


@pytest.mark.parametrize("case", NAMES)
def test_tensors_keep_their_names(case):
    path, want = CORPUS.parent / case, NAMES[case]
    if not path.is_dir():
        pytest.skip(f"the published checkpoint is not at {path}")
    for names in ("auto", "paths", "keys"):
        checkpoint = bridge.open(path, names=names)
        # What a SavedModel's graph holds, such as a vocabulary, was not listed then, and has no released name.
        released = [tensor for tensor in record_of(checkpoint).tensors if not tensor.is_fixed]
        listing = json.dumps(sorted((tensor.name, tensor.key) for tensor in released))
        assert (checkpoint.format, len(released)) == (want["format"], want["tensors"])
        assert hashlib.sha256(listing.encode()).hexdigest()[:16] == want[names], listing


@pytest.mark.parametrize("page", sorted((V1 / "manual").iterdir()), ids=lambda page: page.stem)
def test_the_released_manual_still_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
        else:
            assert bridge.Rules.from_toml(code) != bridge.Rules()


def test_a_released_rules_file_does_what_it_did():
    folder = V1 / "ruled"
    rules = bridge.Rules.load(folder / "rules.toml")
    assert rules.to_toml() == (folder / "rules.toml").read_text()
    assert bridge.diff(folder / "source", folder / "result", rules=rules).equal
    assert bridge.open(folder / "source", rules=rules)["params/wide/a/b"].layout.spec == ("x",)
    back = bridge.open(folder / "result", rules=rules.inverse())
    for name, tensor in bridge.open(folder / "source", exclude="rate").items():
        assert_same(back[name].read(), tensor.read())


@pytest.mark.parametrize("run", ["run", "tf-run"])
def test_released_runs_open_by_step(run):
    assert (bridge.jax.load(V1 / run)["w"], bridge.jax.load(V1 / run, step=1)["w"]) == (2, 1)
