"""A checkpoint is one save, whichever of three real processes is late, missing, failing or dead."""

import itertools
import os
import random
import signal
import subprocess
import threading
import time
import traceback
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import bridge
from bridge.hosts import save_identity
from bridge.storage.paths import locate
from bridge.transfer.save_request import SaveKeywords, SaveRequest
from tests.hosts.test_hosts import io_bytes
from tests.network import isolated, python_call
from tests.support import assert_holds, random_bits

SIZE = 3
SHORT = 0.2  # the timeout of a save that is meant to fail, or is free to


class Host:
    def __init__(self, folder, rank):
        import jax

        address = "127.0.0.1:7000"
        jax.distributed.initialize(
            address, SIZE, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
        )
        self.jax, self.folder, self.rank, self.barriers = jax, Path(folder), rank, 0
        self.mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))

    def array(self, values, *spec):
        sharding = self.jax.NamedSharding(self.mesh, self.jax.P(*spec))
        return self.jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

    def state(self, step, counted=True):
        """Without the counter, nothing that the processes can compare tells one step from another."""
        tree = {"w": self.array(np.full(2 * SIZE, step, "f4"), "x")}
        return tree | {"step": self.array(np.array(step, "i4"))} if counted else tree

    def sync(self):
        """As the collectives of a training step do."""
        from jax._src import distributed

        self.barriers += 1
        distributed.global_state.client.wait_at_barrier(f"step {self.barriers}", 60_000)

    def save(self, name, step, tree=None, *, counted=True, wait=True, **options):
        """Checks that what was committed is this step, in every shard."""
        tree = self.state(step, counted) | (tree or {})
        outcome = bridge.jax.save(self.folder / name, tree, wait=wait, **{"overwrite": True} | options)
        assert (outcome if wait else outcome.result()).ok
        assert bridge.open(self.folder / name)["w"].read().tolist() == [step] * 2 * SIZE

    def attempt(self, *arguments, **options):
        try:
            self.save(*arguments, **options)
        except bridge.BridgeError as error:
            return str(error)
        return "saved"


@contextmanager
def before_each_write(action):
    write = os.pwritev
    os.pwritev = lambda *arguments: (action(), write(*arguments))[1]
    try:
        yield
    finally:
        os.pwritev = write


def fill_disk():
    raise OSError(28, "No space left on device")


def a_save_by_one_process_leaves_no_trace(host):
    for alone in range(SIZE):
        for name in ("config", "latest"):
            if host.rank == alone:
                assert "was not heard from" in host.attempt(name, 0, timeout=SHORT)
            for step in (1, 2):
                host.sync()
                host.save("latest", step, wait=step == 1)
    assert not (host.folder / "config").exists()


def all_hear_which_process_is_missing(host):
    if host.rank != 1:
        assert "process 1 was not heard from" in host.attempt("missing", 0, timeout=60 if host.rank else 2)


def options_must_agree(host):
    for odd in range(SIZE):
        for option in ({"rules": bridge.Rules([bridge.Rule("w", "k")])}, {"to": "tf"}, {"overwrite": False}):
            error = host.attempt("options", 1, **(option if host.rank == odd else {}))
            assert "disagree" in error and f"{next(iter(option))}=" in error
            host.save("options", 2)
        assert "keep=" in host.attempt("options", 3, keep=1 if host.rank == odd else None)
    host.save("options", 4, **({"to": "orbax", "optimizer": True, "memory": "1GiB"} if host.rank else {}))


def replicas_must_agree(host):
    drifted = {"bias": host.array(np.full(5, host.rank == 2, "f4"))}
    assert "process 2 has bias with CRC" in host.attempt("replicas", 1, drifted)
    assert not (host.folder / "replicas").exists()
    large = np.zeros((700, 600), "f4")
    large[-1, -1] = host.rank == 1
    for wait in (True, False):
        assert "process 1 has large with CRC" in host.attempt("replicas", 1, {"large": host.array(large)}, wait=wait)
    assert not (host.folder / "replicas").exists()
    host.sync()
    host.save("replicas", 1, drifted, exclude="bias")


def saves_that_look_alike_are_refused(host):
    """Each process is at a step of its own, as after one has skipped a save."""
    constants = {"seed": 0, "frozen": host.array(np.ones(3, "f4")), "rngs": {"count": 0}, "num_steps": 100}
    for tree in ({}, constants):
        assert "nothing tells this save" in host.attempt("alike", host.rank, tree, counted=False)
    assert "disagree" in host.attempt("alike", host.rank, exclude="step")
    assert not (host.folder / "alike").exists()
    host.sync()
    host.save("alike", 1, exclude="step")
    host.save("alike", 2, counted=False, metadata={"step": 2})
    host.save("alike", 3, {"optimizer": [{"count": 3}]}, counted=False)
    bridge.jax.save(host.folder / "alike", {"replicated": host.array(np.ones((700, 600), "f4"))}, overwrite=True)
    bridge.jax.save(host.folder / "alike run", host.state(4, counted=False), step=4, overwrite=True)


def an_uneven_model_is_shared_out_and_pruned(host):
    values = {"embedding": random_bits((1001, 700)), "columns": random_bits((100, 3 * 256), seed=1)}
    tree = {"embedding": host.array(values["embedding"]), "columns": host.array(values["columns"], None, "x")}
    for step, to in itertools.product((1, 2), ("tf", "orbax")):
        before = io_bytes("wchar")
        bridge.jax.save(host.folder / f"uneven {to}", tree, to=to, step=step, keep=1, memory=(host.rank + 1) << 24)
        assert io_bytes("wchar") - before < 1.25 * sum(array.nbytes for array in values.values()) / SIZE
        assert_holds(bridge.open(host.folder / f"uneven {to}"), values)
        host.sync()
    assert {name.partition(".")[0] for name in os.listdir(host.folder / "uneven tf")} == {"checkpoint", "ckpt-2"}


def a_process_saves_alone(host):
    path, state = host.folder / f"data/{host.rank}", host.state(5) | {"position": host.rank}
    for step in range(host.rank + 1):
        bridge.jax.save(path, state, step=step, exclude="w", collective=False, wait=False)
    assert bridge.open(path).tree() == {"step": 5, "position": host.rank}
    with pytest.raises(bridge.BridgeError, match="'w' has shards that only other processes hold"):
        bridge.jax.save(path, state, step=9, collective=False)
    host.save("after alone", 1)


def a_late_call_is_not_paired_with_the_next_step(host):
    for late in range(SIZE):
        for counted in (True, False):
            save = partial(host.attempt, f"late {late} {counted}", counted=counted, overwrite=counted)
            outcomes = []
            for step in (1, 2):
                if step == (1 if host.rank == late else 2):
                    host.sync()  # so the late one starts step 1 as the others start step 2
                outcomes.append(save(step, timeout=SHORT if step == 1 and host.rank != late else 60))
                if "different steps" in outcomes[-1]:
                    break
            if counted:
                assert outcomes[1] == "saved" and ("too late" in outcomes[0]) == (host.rank == late)
            else:
                assert "Pass step=" in outcomes[-1] and not (host.folder / f"late {late} {counted}").exists()
            host.save("after late", 3)


def a_process_that_is_a_step_ahead_does_not_join_the_save(host):
    """Each step has a collective, as in training. Nothing in the tree counts the steps, and the path is new."""
    train = host.jax.jit(lambda w: w + w.sum() / w.sum())
    for ahead in (0, 1):
        path, w = host.folder / f"ahead {ahead}", train(host.state(0.5)["w"]).block_until_ready()
        if host.rank == ahead:
            w = train(w)
        with pytest.raises(bridge.BridgeError, match=r"was not heard from|too late"):
            bridge.jax.save(path, {"w": w}, timeout=SHORT)
        if host.rank != ahead:
            train(w).block_until_ready()
        host.sync()
        assert not path.exists()
        host.save("after ahead", 1)


def a_stuck_process_is_given_up(host):
    freed = threading.Event()
    if host.rank == 2:
        threading.Thread(target=lambda: (host.sync(), freed.set())).start()
    with before_each_write(lambda: host.rank != 2 or freed.wait(60)):
        assert host.attempt("stuck", 1, timeout=SHORT) != "saved"
    if host.rank != 2:
        host.sync()
    host.save("stuck", 2)


def a_signal_handler_saves_during_a_save(host):
    signal.signal(signal.SIGTERM, lambda *_: host.save("preempted", 2))
    signals = [signal.SIGTERM]
    with before_each_write(lambda: signals and signal.raise_signal(signals.pop())):
        assert host.attempt("interrupted", 1) != "saved"
    assert bridge.verify(host.folder / "preempted").ok and not (host.folder / "interrupted").exists()


def a_forked_child_saves_only_alone(host):
    if not (child := os.fork()):
        try:
            with pytest.raises(bridge.BridgeError, match="forked child"):
                bridge.jax.save(host.folder / "child", {"w": 1})
            bridge.jax.save(host.folder / f"child {host.rank}", {"w": 1}, collective=False)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert bridge.open(host.folder / f"child {host.rank}").tree() == {"w": 1}


def random_schedules(host):
    """All go to one path with the same options. `Host.save` checks each that commits."""
    for seed in range(16):
        chance, name = random.Random(seed), "schedule"
        is_coupled = seed % 2
        for step in range(10 * seed, 10 * seed + 4):
            faults = chance.choices(["none", "late", "missing", "bad leaf", "full disk"], [12, 2, 2, 1, 1], k=SIZE)
            delays, waits = [chance.uniform(0, 2 * SHORT) for _ in faults], [chance.random() < 0.5 for _ in faults]
            fault = faults[host.rank]
            if is_coupled:
                host.sync()
            if fault == "late":
                time.sleep(delays[host.rank])
            if fault != "missing":
                with before_each_write(fill_disk if fault == "full disk" else bool):
                    extra = {"bad": object()} if fault == "bad leaf" else {}
                    outcome = host.attempt(name, step, extra, wait=waits[host.rank], timeout=SHORT)
                assert outcome != "saved" or set(faults) <= {"none", "late"}, (seed, step)
        host.sync()
        host.save(name, 10 * seed + 9)


CASES = [
    a_save_by_one_process_leaves_no_trace,
    all_hear_which_process_is_missing,
    options_must_agree,
    replicas_must_agree,
    saves_that_look_alike_are_refused,
    an_uneven_model_is_shared_out_and_pruned,
    a_process_saves_alone,
    a_late_call_is_not_paired_with_the_next_step,
    a_process_that_is_a_step_ahead_does_not_join_the_save,
    a_stuck_process_is_given_up,
    a_signal_handler_saves_during_a_save,
    a_forked_child_saves_only_alone,
    random_schedules,
]


def run_cases(folder, rank):
    """The last thing that they do is a save in which process 0 dies."""
    host = Host(Path(folder) / "saves", int(rank))
    for case in CASES:
        try:
            host.sync()
            case(host)
        except BaseException:
            Path(folder, f"{case.__name__}.failed").write_text(f"process {rank}: {traceback.format_exc()}")
            os._exit(1)
        Path(folder, f"{case.__name__}.{rank}").touch()
    host.save("last", 1)
    host.sync()
    with before_each_write(lambda: host.rank or os.kill(os.getpid(), signal.SIGKILL)):
        outcome = host.attempt("last", 2, timeout=2)
    os._exit(0 if outcome == "saved" else 3)  # the runtime's own shutdown would wait for the dead


def scenario_three_processes(folder):
    processes = [subprocess.Popen(python_call(run_cases, folder, rank)) for rank in range(SIZE)]
    while any(process.poll() is None for process in processes) and not list(Path(folder).glob("*.failed")):
        time.sleep(0.1)
    Path(folder, "statuses").write_text(" ".join(str(process.poll()) for process in processes))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    isolated(scenario_three_processes, folder)
    return folder


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_with_three_processes(case, results):
    failures = [file.read_text() for file in results.glob("*.failed")]
    assert len(list(results.glob(f"{case}.?"))) == SIZE, "\n".join(failures)


def test_the_death_of_process_0_ends_the_others_and_keeps_the_old_checkpoint(results):
    leader, *others = map(int, (results / "statuses").read_text().split())
    assert leader == -signal.SIGKILL and all(others)
    saves = results / "saves"
    assert bridge.open(saves / "last")["w"].read().tolist() == [1] * 2 * SIZE
    bridge.convert({"w": np.ones(1)}, saves / "last", overwrite=True)
    assert not [name for name in os.listdir(saves) if "tmp" in name]


OTHER_VALUES = {
    "to": "tf", "like": "template", "overwrite": True, "step": 2, "keep": 3, "partial": True, "cast": True,
    "resize": True, "names": "keys", "include": "a", "exclude": "a", "optimizer": False, "unreplicate": True,
    "rules": bridge.Rules([bridge.Rule("a", "b")]), "item": "state", "metadata": {"epoch": 1}, "max_shard_size": "1MB",
}  # fmt: skip
OWN_TO_EACH = {"memory", "progress", "timeout", "collective"}


@pytest.mark.parametrize("option", sorted(SaveKeywords.__optional_keys__ - OWN_TO_EACH))
def test_every_option_that_bears_on_the_result_is_compared(option):
    def options(**given):
        return save_identity.options_of(SaveRequest.of(locate("run"), {"step": 1} | given))

    assert options(**{option: OTHER_VALUES[option]}) != options() == options(memory="1GiB", timeout=5, progress=print)
