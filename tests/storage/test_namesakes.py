"""Two kinds of thing under one name: a write never hides or removes what is not its own."""

import itertools
import random

import numpy as np
import pytest

import bridge
from bridge.storage import bucket
from tests.frameworks import tf
from tests.storage.interleavings import Stage
from tests.storage.memory_bucket import MemoryBucket
from tests.storage.test_racing_writers import (
    BUCKET_REQUESTS,
    has_succeeded,
    pause_at_requests,
    planned_save,
    require_success_or_refusal,
    whole_save_at,
)

SHARDS = {"to": "safetensors", "max_shard_size": 16}


class BucketWithPartsAsObjects(MemoryBucket):
    """As on GCS, an upload is in no list of uploads, and ends when its parts are removed."""

    def begin_upload(self, key, write_id, scratch):
        return f"{scratch}{write_id}-"

    def put_part(self, key, upload, number, data):
        self._store(f"{upload}{number}", data, "")
        return {"name": f"{upload}{number}"}

    def complete_upload(self, key, upload, parts, expected, write_id):
        self._require(key, expected)
        self._store(key, b"".join(self._found(part["name"])[1] for part in parts), write_id)
        for part in parts:
            del self.objects[part["name"]]


def values(number):
    return {"a": np.full(4, number, "f4"), "b": np.full(4, number, "f4")}


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    template = str(tmp_path_factory.mktemp("template"))
    module = tf.Module()
    module.a, module.b = tf.Variable(np.zeros(4, "f4")), tf.Variable(np.zeros(4, "f4"))
    tf.saved_model.save(module, template)
    return {
        "store": {"to": "orbax"},
        "tf": {"to": "tf"},
        "npz": {"to": "npz"},
        "saved_model": {"like": template},
        "whole": {},
        "shards": SHARDS,
    }


def is_saved(path, number, options, **more):
    try:
        bridge.convert(values(number), path, overwrite=True, **options, **more)
    except bridge.DestinationError:
        return False
    return True


def overtake_at(request, client, path, slow, quick, before):
    """Makes one whole write before that request of another. False once the other has fewer requests."""
    counted, quick_outcome = [], []

    def counting(call):
        def counted_call(*arguments):
            if counted and not quick_outcome:
                counted.append(call)
                if len(counted) > request:
                    quick_outcome.append(None)
                    quick_outcome[0] = is_saved(path, 3, quick)
            return call(*arguments)

        return counted_call

    with pytest.MonkeyPatch.context() as patch:
        pause_at_requests(patch, client, 0)
        for name in BUCKET_REQUESTS:
            patch.setattr(client, name, counting(getattr(client, name)))
        if before is not None:
            bridge.convert(values(1), path, **before)
        slow_outcome = is_saved(path, 2, slow, progress=lambda done, total: counted or counted.append(None))
        counted.clear()
        if quick_outcome:
            assert quick_outcome[0] or slow_outcome, request
            assert whole_save_at(path) == (3 if quick_outcome[0] else 2), request
    return bool(quick_outcome)


@pytest.mark.parametrize("service", [MemoryBucket, BucketWithPartsAsObjects])
@pytest.mark.parametrize("before", [None, "whole", "shards"])
@pytest.mark.parametrize("slow, quick", [("whole", "shards"), ("shards", "whole")])
def test_shards_against_one_file_at_every_request(kinds, service, before, slow, quick):
    request = 1
    while overtake_at(request, service(), "s3://bucket/m.safetensors", kinds[slow], kinds[quick], kinds.get(before)):
        request += 1
    assert request > 5


@pytest.mark.parametrize("slow, quick", itertools.permutations(["store", "tf", "npz", "saved_model"], 2))
def test_two_formats_under_one_name(kinds, slow, quick, tmp_path):
    request = 1
    while overtake_at(request, MemoryBucket(), "s3://bucket/m", kinds[slow], kinds[quick], None):
        request += 1
    path, outcomes = tmp_path / "m", []

    def overtake(done, total):
        if not outcomes:
            outcomes.append(is_saved(path, 3, kinds[quick]))

    assert not is_saved(path, 2, kinds[slow], progress=overtake)
    assert outcomes == [True] and whole_save_at(path) == 3


@pytest.mark.parametrize(
    "name, pair", [("m.safetensors", ("whole", "shards")), ("m", ("store", "saved_model")), ("m", ("store", "tf"))]
)
def test_of_two_first_writers_in_any_order_at_most_one_succeeds(kinds, name, pair):
    path = f"s3://bucket/{name}"
    for seed in range(25):
        with pytest.MonkeyPatch.context() as patch:
            pause_at_requests(patch, MemoryBucket(), seed)
            stage = Stage(random.Random(seed))
            stage.kill_rate = 0
            writers = [
                stage.start(lambda number=number, kind=kind: bridge.convert(values(number), path, **kinds[kind]))
                for number, kind in enumerate(pair)
            ]
            stage.run(lambda has_changed: None)
            for number, writer in enumerate(writers):
                require_success_or_refusal(writer)
                assert not has_succeeded(writer) or whole_save_at(path) == number, seed


def test_a_folder_that_a_writer_of_another_format_left_half_committed_is_taken_over(kinds, monkeypatch):
    client = MemoryBucket()
    monkeypatch.setattr(bucket, "client_of", lambda scheme, name: client)
    with monkeypatch.context() as patch, pytest.raises(bridge.StorageError):
        patch.setattr(client, "copy", refuse)
        bridge.convert(values(1), "s3://bucket/m", **kinds["saved_model"])
    bridge.convert(values(2), "s3://bucket/m")
    assert whole_save_at("s3://bucket/m") == 2


def refuse(*arguments):
    raise bucket.Refusal("the server is down", 500)


@pytest.mark.parametrize("name, first, second", [("m", "store", "shards"), ("m.safetensors", "shards", "tf")])
def test_a_name_that_opens_as_another_checkpoint_is_refused(kinds, tmp_path, name, first, second):
    bridge.convert(values(1), tmp_path / name, **kinds[first])
    assert not is_saved(tmp_path / name, 2, kinds[second])
    assert whole_save_at(tmp_path / name) == 1


@pytest.mark.filterwarnings("ignore:.*is itself a checkpoint")
def test_a_tf_step_spares_another_file_called_checkpoint(tmp_path):
    bridge.convert(values(1), tmp_path / "checkpoint", to="flax")
    with pytest.raises(bridge.DestinationError, match="not TF's list of steps"):
        bridge.jax.save(tmp_path, values(2), step=2, to="tf")
    assert whole_save_at(tmp_path / "checkpoint") == 1


@pytest.mark.parametrize("damaged", [b"", bytes(40), b"model_che", b'model_checkpoint_path: "ck'])
def test_a_tf_step_mends_a_damaged_list_of_steps(tmp_path, damaged):
    (tmp_path / "checkpoint").write_bytes(damaged)
    bridge.jax.save(tmp_path, values(2), step=2, to="tf")
    assert tf.train.latest_checkpoint(tmp_path) == f"{tmp_path}/ckpt-2"


@pytest.mark.parametrize("mine", ["assets/model", "assets/serve", "assets/1", "._drafts/notes.txt"])
def test_a_users_file_with_a_likely_name_is_neither_overwritten_nor_pruned(kinds, tmp_path, mine):
    bridge.jax.save(tmp_path, values(1), step=1, **kinds["saved_model"])
    file = tmp_path / "1" / mine
    file.parent.mkdir(exist_ok=True)
    file.write_text("mine")
    assert not is_saved(tmp_path / "1", 2, kinds["saved_model"])
    bridge.jax.save(tmp_path, values(2), step=2, keep=1, **kinds["saved_model"])
    assert file.read_text() == "mine"


@pytest.mark.parametrize("as_text", [False, True])
def test_the_assets_of_a_tf1_model_are_its_own(kinds, tmp_path, as_text):
    (tmp_path / "wörds.txt").write_text("a")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        builder = tf.compat.v1.saved_model.Builder(str(tmp_path / "m"))
        builder.add_meta_graph_and_variables(
            session, ["serve"], assets_collection=[tf.constant(f"{tmp_path}/wörds.txt")]
        )
        builder.save(as_text)
    assert (tmp_path / "m/assets/wörds.txt").is_file()
    assert is_saved(tmp_path / "m", 2, kinds["saved_model"])


@pytest.mark.parametrize("slow, quick", [("store", "saved_model"), ("saved_model", "store")])
def test_two_formats_for_one_step_in_a_bucket(kinds, monkeypatch, slow, quick):
    client = MemoryBucket()
    pause_at_requests(monkeypatch, client, 0)
    options = {"cast": True, **kinds[slow]} if slow == "saved_model" else kinds[slow]
    slow_save = planned_save("s3://bucket/run", 2, step=1, **options)
    real_put = client.put

    def overtaken_put(*arguments):
        client.put = real_put
        bridge.jax.save("s3://bucket/run", values(3), step=1, **kinds[quick])
        real_put(*arguments)

    monkeypatch.setattr(client, "put", overtaken_put)
    with pytest.raises(bridge.DestinationError):
        slow_save()
    assert whole_save_at("s3://bucket/run") == 3
