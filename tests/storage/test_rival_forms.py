"""Shards race a whole safetensors file in a bucket whose policy keeps writers from aborting each other's uploads."""

import random
from functools import partial

import numpy as np
import pytest

import bridge
from bridge.storage.bucket_client import Refusal
from tests.storage.interleavings import Stage
from tests.storage.memory_bucket import MemoryBucket
from tests.storage.test_racing_writers import has_succeeded, pause_at_requests, whole_save_at

PATH = "s3://bucket/hub/model.safetensors"


def write(number, **options):
    bridge.convert({"a": np.full(4, number, "f4"), "b": np.full(4, number, "f4")}, PATH, memory="1MiB", **options)


def deny(*arguments):
    raise Refusal("access denied", 403)


@pytest.mark.parametrize("denied", [["abort_upload"], ["abort_upload", "unfinished_uploads"]])
def test_a_writer_that_reports_success_is_the_one_that_opens(denied):
    winners = set()
    for seed in range(100):
        client = MemoryBucket()
        for request in denied:
            setattr(client, request, deny)
        stage = Stage(random.Random(seed))
        stage.kill_rate = 0
        stage.delay_rate = 0.3
        with pytest.MonkeyPatch.context() as patch:
            pause_at_requests(patch, client, seed)
            writers = {1: stage.start(partial(write, 1)), 2: stage.start(partial(write, 2, max_shard_size=16))}
            stage.run(lambda has_changed: None)
            opens = whole_save_at(PATH)
            assert opens is not None, seed
            for number, writer in writers.items():
                if has_succeeded(writer):
                    assert number == opens, seed
                    winners.add(number)
                else:
                    assert isinstance(writer.outcome.exception(), bridge.DestinationError), seed
    assert winners == {1, 2}


def test_shards_are_written_where_uploads_cannot_be_listed(monkeypatch):
    client = MemoryBucket()
    client.abort_upload = client.unfinished_uploads = deny
    pause_at_requests(monkeypatch, client, 0)
    write(1, max_shard_size=16)
    assert whole_save_at(PATH) == 1
    write(2, overwrite=True)
    assert whole_save_at(PATH) == 2
