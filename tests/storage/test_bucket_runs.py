"""Runs in a bucket, behind a proxy that counts, denies and loses requests. The scenarios run in an isolated network."""

import math
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import bridge
from bridge.storage import bucket
from bridge.storage.bucket_client import Refusal
from bridge.storage.versions import ANY
from tests.network import isolated
from tests.storage.memory_bucket import MemoryBucket
from tests.storage.servers import DENIED, Server, hooked
from tests.storage.test_racing_writers import pause_at_requests
from tests.support import assert_holds, write


def values(number):
    return {name: np.full((64, 64), number, np.float32) for name in "ab"}


def access_to_the_runs_prefix_is_enough(server):
    hooked(lambda request, forward: forward() if request.key.startswith(("own/", "flat/")) else DENIED)
    assert_holds(bridge.open(write(f"{server.url}/flat/", values(1))), values(1))
    assert bridge.steps(f"{server.url}/own") == []
    for step, to in enumerate(["orbax", "orbax", "tf", "tf"], 1):
        bridge.jax.save(f"{server.url}/own", values(step), step=step, to=to, keep=1)
        assert_holds(bridge.open(f"{server.url}/own"), values(step))
    assert bridge.steps(f"{server.url}/own") == [2, 4]
    with pytest.raises(bridge.StorageError, match="Access is denied"):
        bridge.open(f"{server.url}/other")


def a_write_whose_answer_is_lost_is_ours(server):
    lost = set()

    def loses_answers(request, forward):
        answer = forward()
        if request.method == "PUT" and request.key not in lost:
            lost.add(request.key)
            return 500, [], b"<Error><Code>InternalError</Code></Error>"
        return answer

    hooked(loses_answers)
    for to in ("tf", "orbax"):
        assert_holds(bridge.open(write(f"{server.url}/retried/{to}", values(1), to)), values(1))


def opening_lists_only_the_latest_step(server):
    for step in (1, 2, 3):
        bridge.jax.save(f"{server.url}/long", values(step), step=step)
    listings = []
    hooked(lambda request, forward: (answer := forward(), listings.append(answer[2]))[0])
    assert_holds(bridge.open(f"{server.url}/long"), values(3))
    assert not any(f"<Key>long/{step}/".encode() in body for body in listings for step in (1, 2))


class Breaking(MemoryBucket):
    """Denies all changes after some."""

    changes_left = math.inf

    def _change(self):
        self.changes_left -= 1
        if self.changes_left < 0:
            raise Refusal("access denied", 403)

    def _store(self, key, data, write_id):
        self._change()
        super()._store(key, data, write_id)

    def delete(self, key, expected):
        self._change()
        super().delete(key, expected)


@pytest.mark.parametrize("to", ["orbax", "tf"])
def test_keep_clears_what_any_broken_save_left(to, monkeypatch):
    for allowed in range(100):
        client = Breaking()
        with monkeypatch.context() as patch:
            pause_at_requests(patch, client, allowed)
            bridge.jax.save("s3://bucket/run", values(1), step=1, to=to)
            client.changes_left = allowed
            with suppress(bridge.StorageError):
                bridge.jax.save("s3://bucket/run", values(2), step=2, to=to, keep=1)
            was_whole = client.changes_left >= 0
            client.changes_left = math.inf
            assert bridge.steps("s3://bucket/run") in ([1], [1, 2], [2])
            bridge.jax.save("s3://bucket/run", values(3), step=3, to=to, keep=1)
        left = {key.split("/")[1].partition(".")[0] for key in client.objects}
        assert left == ({"3"} if to == "orbax" else {"ckpt-3", "checkpoint"}), (allowed, left)
        if was_whole:
            break
    assert 5 < allowed < 99


def test_the_last_step_stays_until_one_that_orbax_abandoned_is_finished(monkeypatch):
    client = MemoryBucket()
    monkeypatch.setattr(bucket, "client_of", lambda scheme, name: client)
    bridge.jax.save("s3://bucket/run", values(1), step=1)
    client.put("run/2/_CHECKPOINT_METADATA", b'{"item_handlers": {}, "commit_timestamp_nsecs": null}', ANY, "")

    def put(key, *arguments, real=client.put):
        if key == "run/2/_CHECKPOINT_METADATA" or key == "run/2/commit_success.txt":
            raise Refusal("access denied", 403)
        real(key, *arguments)

    client.put = put
    with pytest.raises(bridge.StorageError, match="denied"):
        bridge.jax.save("s3://bucket/run", values(2), step=2, keep=1, overwrite=True)
    assert bridge.steps("s3://bucket/run") == [1]


def scenario_behind_a_proxy(folder):
    server = Server("s3").behind_proxy()
    for check in (
        access_to_the_runs_prefix_is_enough,
        a_write_whose_answer_is_lost_is_ours,
        opening_lists_only_the_latest_step,
    ):
        check(server)
        hooked(lambda request, forward: forward())

    hooked(lambda request, forward: DENIED if request[:2] == ("PUT", "long/4/default/manifest.ocdbt") else forward())
    with pytest.raises(bridge.StorageError):
        bridge.jax.save(f"{server.url}/long", values(4), step=4)
    assert bridge.steps(f"{server.url}/long") == [1, 2, 3]
    server.download("long", folder)


def test_policies_retries_listings_and_half_a_step(tmp_path):
    from orbax.checkpoint import options

    from tests.frameworks import ocp

    isolated(scenario_behind_a_proxy, tmp_path)
    # Off GCS, Orbax heeds the marker only when told to. Otherwise it meets the half step, and fails on it.
    mode = options.AtomicityOptions(mode=options.AtomicityMode.COMMIT_FILE)
    told = ocp.CheckpointManager(tmp_path / "long", options=ocp.CheckpointManagerOptions(atomicity_options=mode))
    assert told.latest_step() == 3 and ocp.CheckpointManager(tmp_path / "long").latest_step() == 4
    with pytest.raises(Exception, match="NOT_FOUND|not found|No such"):
        ocp.CheckpointManager(tmp_path / "long").restore(4, args=ocp.args.StandardRestore(values(0)))


def scenario_replaced(folder, scheme):
    server = Server(scheme)
    for name, source in [(path.name, path) for path in Path(folder).iterdir()]:
        checkpoint = bridge.open(server.upload(source / "1", name))
        assert checkpoint["a"][:32].max() == 1
        server.upload(source / "2", name)
        for tensor in checkpoint.values():
            with pytest.raises(bridge.DamagedError, match="after the checkpoint was opened"):
                tensor[32:]


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_objects_that_are_replaced_during_a_read(scheme, tmp_path):
    from tests.frameworks import orbax_save

    for number in (1, 2):
        for to in ("tf", "safetensors"):
            write(tmp_path / f"{to}/{number}/c", values(number), to)
        orbax_save(tmp_path / f"orbax/{number}", values(number), use_ocdbt=False)
    isolated(scenario_replaced, tmp_path, scheme)
