"""What `convert --all-steps` does with a destination that already has the steps."""

import numpy as np

import bridge
from bridge.cli.main import main
from bridge.storage import staging
from bridge.storage.paths import locate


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
