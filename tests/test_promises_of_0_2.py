"""What release 0.2.0 (383aa35) promised. It made everything in tests/stored/0.2.0, so none of that is ever edited."""

import dataclasses
import hashlib
import inspect
import json
import re
from operator import attrgetter

import ml_dtypes
import numpy as np
import pytest

import bridge
from bridge.cli.main import main
from tests import manual
from tests.support import CORPUS, ROOT, assert_holds

STORED = ROOT / "tests/stored/0.2.0"
API, FLAGS, NAMES = (json.loads((STORED / f"{name}.json").read_text()) for name in ("api", "flags", "names"))
VALUES = {
    "w": np.arange(24, dtype="f4").reshape(4, 6),
    "half": np.array([1.5, -0.0], ml_dtypes.bfloat16),
    "layers/0": np.arange(3, dtype="i4"),
    "layers/1": np.array(True),
}


@pytest.mark.parametrize("name", API)
def test_public_names_keep_their_arguments_and_members(name):
    found, promised = attrgetter(name)(bridge), API[name]
    if inspect.isclass(found):
        fields = dataclasses.fields(found) if dataclasses.is_dataclass(found) else ()
        assert set(promised["members"]) <= {*dir(found), *(field.name for field in fields)}
    else:
        parameters = inspect.signature(found).parameters
        assert [p.name for p in parameters.values() if p.kind == p.POSITIONAL_OR_KEYWORD] == promised["positional"]
        assert set(promised["keywords"]) <= parameters.keys()


@pytest.mark.parametrize("command", FLAGS)
def test_commands_keep_their_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(FLAGS[command]) <= set(re.findall(r"-[\w-]+", capsys.readouterr().out))


@pytest.mark.parametrize("case", NAMES)
def test_tensors_keep_their_names(case):
    path, want = CORPUS.parent / case, NAMES[case]
    if not path.is_dir():
        pytest.skip(f"the published checkpoint is not at {path}")
    for names in ("auto", "paths", "keys"):
        checkpoint = bridge.open(path, names=names)
        listing = json.dumps(sorted((name, tensor.key) for name, tensor in checkpoint.items()))
        assert (checkpoint.format, len(checkpoint)) == (want["format"], want["tensors"])
        assert hashlib.sha256(listing.encode()).hexdigest()[:16] == want[names], listing


@pytest.mark.parametrize("page", sorted((STORED / "manual").rglob("*.txt")), ids=lambda page: page.stem)
def test_the_released_manual_still_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    if page.stem == "outputs-differ":  # it loads rules whose check failed, so it takes the changelog's upgrade step
        text = text.replace("load(old, like=fresh, rules=rules)", "load(old, like=fresh, rules=rules.accept())")
    manual.run(page, text)


@pytest.mark.parametrize(
    "path", ["store", "tf/ckpt", "tf1/ckpt", "tree.safetensors", "tree.npz", "tree.msgpack", "shards"]
)
def test_every_written_format_opens_whole(path):
    assert_holds(bridge.open(STORED / "formats" / path), VALUES)
    assert bridge.verify(STORED / "formats" / path).ok


@pytest.mark.parametrize("run", ["run", "tf-run"])
def test_runs_keep_their_steps_and_metadata(run):
    assert bridge.steps(STORED / run) == [1, 2]
    for step in (1, 2):
        checkpoint = bridge.open(STORED / run, step=step)
        assert (checkpoint["w"].read(), checkpoint.metadata) == (step, {"epoch": step})


def test_a_step_keeps_its_other_item():
    assert bridge.open(STORED / "run", item="data").tree() == {"position": 20}


@pytest.mark.parametrize("draft", ["traced", "by-name", "keras-file"])
def test_drafted_rules_do_what_they_did(draft, tmp_path):
    folder = STORED / draft
    rules = bridge.Rules.load(folder / "rules.toml")
    assert rules.to_toml() == (folder / "rules.toml").read_text()
    if draft == "by-name":  # it has assumptions, so it takes the changelog's upgrade step
        with pytest.raises(bridge.RuleError, match="3 assumptions"):
            bridge.open(folder / "source", rules=rules)
        rules = rules.accept()
    bridge.convert(folder / "source", tmp_path / "out", like=STORED / "train-state", rules=rules)
    assert bridge.diff(tmp_path / "out", folder / "result").equal
