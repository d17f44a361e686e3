"""Random lives of a run: saves by us and by the stock managers, kills, pruning and restarts."""

import itertools
import json
import os
import signal
import subprocess
import sys

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import bridge
from tests.frameworks import ocp, tf
from tests.runs.killer import state
from tests.support import ROOT, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.* is newer\\.:bridge.BridgeWarning")
OURS = {"to": st.sampled_from(["orbax", "tf"]), "keep": st.sampled_from([None, 1, 2])}


@pytest.fixture(scope="module")
def killed_save(tmp_path_factory):
    """Returns whether the save was killed before it ended."""
    command = [sys.executable, "-m", "tests.runs.killer", tmp_path_factory.mktemp("warming")]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as killer:

        def save(path, **options):
            print(json.dumps({"path": str(path), **options}), file=killer.stdin, flush=True)
            status = int(killer.stdout.readline())
            assert status in (0, -signal.SIGKILL)
            return status != 0

        yield save


def assert_whole(run, want, **options):
    loaded = bridge.jax.load(run, **options)
    for name, value in state(want).items():
        assert_same(loaded[name], value)


def test_load_always_gives_the_latest_finished_step_whole(killed_save, tmp_path_factory):
    class Job(RuleBasedStateMachine):
        """Each save is by a job that has just restarted, and so knows only what is in the folder."""

        def __init__(self):
            super().__init__()
            self.run, self.latest, self.theirs = tmp_path_factory.mktemp("run"), 0, set()

        @rule(gap=st.sampled_from([1, 9]), **OURS)
        def we_save(self, gap, to, keep):
            self.latest += gap
            bridge.jax.save(self.run, state(self.latest), step=self.latest, to=to, keep=keep)

        @rule(at=st.integers(0, 45), **OURS)
        def we_are_killed(self, at, to, keep):
            step = self.latest + 1
            was_killed = killed_save(self.run, at=at, step=step, to=to, keep=keep)
            is_there = (self.run / (str(step) if to == "orbax" else f"ckpt-{step}.index")).exists()
            assert is_there or was_killed
            self.latest += is_there

        @rule(prunes=st.booleans())
        def tf_saves(self, prunes):
            self.latest += 2
            root = tf.train.Checkpoint(**{name: tf.Variable(value) for name, value in state(self.latest).items()})
            tf.train.CheckpointManager(root, str(self.run), 1 if prunes else None).save(self.latest)
            self.theirs = {*self.survivors(), self.latest}

        @rule(prunes=st.booleans())
        def orbax_saves(self, prunes):
            self.latest += 2
            options = ocp.CheckpointManagerOptions(max_to_keep=1 if prunes else None, enable_async_checkpointing=False)
            with ocp.CheckpointManager(self.run, options=options) as manager:
                for step in manager.all_steps()[-1:]:
                    assert manager.restore(step, args=ocp.args.StandardRestore(state(0)))["a"][0] == step
                assert manager.save(self.latest, args=ocp.args.StandardSave(state(self.latest)))
            self.theirs = {*self.survivors(), self.latest}

        def survivors(self):
            return self.theirs.intersection(bridge.steps(self.run))

        @invariant()
        def the_latest_loads_and_every_listed_step_is_whole(self):
            steps = bridge.steps(self.run)
            assert max(steps, default=0) == self.latest and self.theirs <= set(steps)
            if steps:
                assert_whole(self.run, self.latest)
                assert_whole(self.run, steps[0], step=steps[0])

    run_state_machine_as_test(Job, settings=settings(max_examples=20, stateful_step_count=12))


@pytest.mark.parametrize("to", ["orbax", "tf"])
def test_keep_bounds_the_disk_after_a_kill_at_any_call(killed_save, to, tmp_path):
    for at in itertools.count():
        run = tmp_path / str(at)
        bridge.jax.save(run, state(1), step=1, to=to)
        was_killed = killed_save(run, at=at, step=2, to=to, keep=1)
        assert_whole(run, bridge.steps(run)[-1])
        bridge.jax.save(run, state(3), step=3, to=to, keep=1)
        left = {"orbax": ["3"], "tf": ["checkpoint", "ckpt-3.data-00000-of-00001", "ckpt-3.index"]}
        assert sorted(os.listdir(run)) == left[to], at
        if not was_killed:
            break
    assert at > 10
