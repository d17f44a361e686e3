"""What `convert --all-steps` and a save do with a destination that already has the steps."""

import json

import ml_dtypes
import numpy as np
import pytest

import bridge
from bridge.cli.main import main
from bridge.storage import staging
from bridge.storage.paths import locate
from tests.storage.counted_bucket import counted_bucket


def test_a_run_is_not_its_own_destination(tmp_path, capsys):
    bridge.jax.save(tmp_path, {"w": np.ones(3)}, step=5)
    assert main(["convert", str(tmp_path), f"{tmp_path}/", "--all-steps", "--to", "tf"]) == 2
    assert "is the source run itself" in capsys.readouterr().err


def test_running_again_clears_what_a_kill_after_the_last_commit_left(tmp_path):
    bridge.jax.save(tmp_path / "run", {"w": np.ones(3)}, step=5)
    command = ["convert", f"{tmp_path}/run", f"{tmp_path}/out", "--all-steps", "--to", "tf"]
    assert main(command) == 0
    left = staging.scratch_beside(locate(tmp_path / "out/ckpt-5"))
    left.make_dir()
    assert main(command) == 0
    assert not left.is_dir() and bridge.verify(tmp_path / "out").ok


def test_a_run_is_not_finished_with_other_rules_than_it_was_begun_with(tmp_path, capsys):
    bridge.jax.save(tmp_path / "run", {"w": np.ones(3)}, step=5)
    bridge.Rules([bridge.Rule("w", "kernel")]).save(tmp_path / "rules.toml")
    command = ["convert", f"{tmp_path}/run", f"{tmp_path}/out", "--all-steps"]
    assert main([*command, "--rules", f"{tmp_path}/rules.toml"]) == 0
    bridge.jax.save(tmp_path / "run", {"w": np.ones(3)}, step=6)
    assert main(command) == 2 and "has other tensors" in capsys.readouterr().err
    assert bridge.steps(tmp_path / "out") == [5]


@pytest.mark.parametrize("to", ["orbax", "tf", "tf1", "safetensors", "npz", "flax"])
def test_nor_with_rules_that_give_the_same_names_other_values(to, tmp_path, capsys):
    state = {"w": np.arange(4.0).reshape(2, 2), "half": np.ones(2, ml_dtypes.bfloat16), "step": 5, "on": True}
    bridge.jax.save(tmp_path / "run", state, step=5)
    bridge.Rules([bridge.Rule("w", transpose=[1, 0])]).save(tmp_path / "rules.toml")
    command = ["convert", f"{tmp_path}/run", f"{tmp_path}/out", "--all-steps", "--to", to]
    for _ in range(2):
        assert main([*command, "--rules", f"{tmp_path}/rules.toml"]) == 0
    assert main(command) == 2 and "has other tensors" in capsys.readouterr().err


@pytest.mark.parametrize("then", ["the same step", "the next step", "all steps"])
def test_a_step_in_a_bucket_gets_the_record_that_a_kill_kept_from_it(then, tmp_path, monkeypatch):
    bucket, values = counted_bucket(monkeypatch), {"w": np.ones(3)}
    for run in ("s3://bucket/run", tmp_path):
        bridge.jax.save(run, values, step=5, metadata={"epoch": 3})
    del bucket.objects["run/5/_CHECKPOINT_METADATA"], bucket.objects["run/5/commit_success.txt"]
    if then == "the same step":
        with pytest.raises(bridge.DestinationError, match="exists"):
            bridge.jax.save("s3://bucket/run", values, step=5)
    elif then == "the next step":
        bridge.jax.save("s3://bucket/run", values, step=6, keep=2)
    else:
        assert main(["convert", str(tmp_path), "s3://bucket/run", "--all-steps"]) == 0
    record = json.loads(bucket.objects["run/5/_CHECKPOINT_METADATA"][0])
    assert record["custom_metadata"] == {"epoch": 3} and list(record["item_handlers"]) == ["default"]
    assert "run/5/commit_success.txt" in bucket.objects
