"""The rule itself: whatever writers and tasks do, a destination is one whole save, and never goes back to an older."""

import errno
import json
import os
import random
import stat
import warnings
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pytest

import bridge
from bridge.formats.writer_protocol import Share
from bridge.runs.run import Run
from bridge.storage import bucket, bucket_upload, overlap, staging, system, turn_marks
from bridge.storage.paths import locate
from bridge.transfer import opener
from bridge.transfer.save_request import SaveRequest
from tests.network import isolated
from tests.storage import servers
from tests.storage.interleavings import Killed, Stage, UnreliableCluster, current_actor, give_way, pause, paused
from tests.storage.memory_bucket import MemoryBucket

SEEDS = int(os.environ.get("BRIDGE_RACE_SEEDS", "6"))
SHARDS = {"max_shard_size": 16}
# For each format: the destination's name, the options that a writer chooses from, and the template.
FORMATS = {
    "store": ("c", [{}], None),
    "tf": ("c", [{"to": "tf"}, {"to": "tf1"}], None),
    "safetensors": ("m.safetensors", [{}], None),
    "shards": ("m.safetensors", [SHARDS], None),
    "shards or one file": ("m.safetensors", [SHARDS, {}], None),
    "npz": ("m.npz", [{}], None),
    "flax": ("m.msgpack", [{}], None),
    "saved_model": ("c", [{}], "saved_model"),
    "keras": ("m.keras", [{}], "model.keras"),
    "keras_folder": ("c", [{}], "keras_folder"),
}
FOLDERS = ("store", "saved_model", "keras_folder")
BUCKET_CHANGES = ("put", "delete", "copy", "complete_upload")
BUCKET_REQUESTS = (*BUCKET_CHANGES, "head", "get", "list", "begin_upload", "put_part", "abort_upload")
RACES = [*FORMATS, "items", "steps of orbax", "steps of tf"]


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    import keras
    import tensorflow as tf

    folder = tmp_path_factory.mktemp("templates")
    module = tf.Module()
    module.a, module.b = tf.Variable(np.zeros(4, "f4")), tf.Variable(np.zeros(4, "f4"))
    tf.saved_model.save(module, str(folder / "saved_model"))
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.save(folder / "model.keras")
    model.save(folder / "keras_folder", zipped=False)
    return folder


def is_seen_by_readers(*paths):
    return any(isinstance(path, str) and not any(map(staging.is_scratch, path.split("/"))) for path in paths)


def pause_at_system_calls(patch, file_system):
    def replace(source, destination, real=os.replace):
        if file_system == "gcsfuse" and os.path.isdir(source) and os.listdir(source):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        real(source, destination)

    def no_link(source, destination):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    def lock(descriptor):
        pause()
        while not system._lock_if_free(descriptor):
            pause(is_blocked=True)
        return True

    patch.setattr(os, "fsync", lambda descriptor: None)
    patch.setattr(os, "replace", replace)
    patch.setattr(system, "lock", lock)
    if file_system != "ext4":
        put_each_writer_on_its_own_host(patch)
        patch.setattr(system, "exchange", lambda a, b: False)
    if file_system == "gcsfuse":
        patch.setattr(os, "link", no_link)
    for name in ("replace", "link", "unlink", "rmdir", "mkdir"):
        patch.setattr(os, name, paused(getattr(os, name), is_seen_by_readers))
    patch.setattr(system, "exchange", paused(system.exchange, is_seen_by_readers))
    patch.setattr(system, "open_for_writing", paused(system.open_for_writing, is_seen_by_readers))
    patch.setattr(system, "write_at", paused(system.write_at, lambda *arguments: False))


def put_each_writer_on_its_own_host(patch):
    """No lock on a folder keeps another out. A mark goes still as soon as its writer has ended."""
    writers = {}

    def name_of_lock(descriptor):
        name = f"{random.Random(len(writers)).random()}"
        writers[turn_marks.TURN_MARK + name] = current_actor()
        return name

    def lock(descriptor, real=system.lock):
        return stat.S_ISDIR(os.fstat(descriptor).st_mode) or real(descriptor)

    patch.setattr(system, "lock", lock)
    patch.setattr(system, "is_on_own_disk", lambda descriptor: False)
    patch.setattr(system, "name_of_lock", name_of_lock)
    patch.setattr(turn_marks, "_pause", give_way)
    patch.setattr(turn_marks, "_has_gone_still", lambda mark, seen: writers[mark.name].outcome.done())
    patch.setattr(Path, "touch", paused(Path.touch, lambda *arguments: False))


def pause_at_requests(patch, client, seed):
    """Requests that would be in flight together are made in turn, in a random order. Every file goes up in parts."""
    order = random.Random(seed)

    def start(request):
        future = Future()
        try:
            future.set_result(request())
        except BaseException as error:
            future.set_exception(error)
        return future

    def each(folder, function, items):
        items = list(items)
        results = {number: function(items[number]) for number in order.sample(range(len(items)), len(items))}
        return [results[number] for number in range(len(items))]

    patch.setattr(overlap, "start", start)
    patch.setattr(bucket.BucketPath, "each", each)
    patch.setattr(bucket_upload, "_INLINE_BYTES", 0 if seed % 2 else 1 << 16)
    patch.setattr(bucket, "client_of", lambda scheme, name: client)
    for name in BUCKET_REQUESTS:
        patch.setattr(client, name, paused(getattr(client, name), partial(changes_an_object, name)))


def changes_an_object(request, key, *arguments):
    return request in BUCKET_CHANGES and is_seen_by_readers(arguments[0] if request == "copy" else key)


class Race:
    """Writers of one destination. Each fills every tensor with its own number."""

    def __init__(self, folder, format, templates, seed):
        name, self.choices, template = FORMATS[format]
        self.folder, self.path = folder, f"{folder}/{name}"
        self.template = template and str(Path(templates, template))
        self.shapes = {"a": (4,), "b": (4,)}
        if template:
            self.shapes = {name: tensor.shape for name, tensor in bridge.open(self.template).items()}
        self.random = random.Random(f"{format} {seed}")
        self.stage = Stage(self.random)
        self.cluster = UnreliableCluster(self.stage)
        self.can_overwrite = not (format in FOLDERS and locate(folder).remote)
        # A bucket cannot make the change of one object depend on another, and the two forms commit by different ones.
        self.is_ordered = not (format == "shards or one file" and locate(folder).remote)
        self.begun = 0
        self.succeeded = []
        self.shown = [None]
        self.shown_while_writing = {}  # by each writer's number, what was there when it wrote its first bytes

    def write(self, **options):
        self.begun = number = self.begun + 1
        values = {name: np.full(shape, number, "f4") for name, shape in self.shapes.items()}
        options |= self.random.choice(self.choices)

        def note(done, total):
            self.shown_while_writing.setdefault(number, self.shown[-1])

        bridge.convert(values, self.path, like=self.template, memory="1MiB", progress=note, **options)
        self.succeeded.append(number)

    def look(self):
        """By the destination's path, and by that of the folder which holds it."""
        now = whole_save_at(self.path)
        assert now is None or whole_save_at(self.folder) == now
        if now != self.shown[-1]:
            assert now not in self.shown, f"it went back from {self.shown} to {now}"
            if self.is_ordered:
                assert self.shown_while_writing[now] == self.shown[-1], f"{now} has undone a later save"
            self.shown.append(now)

    def after_turn(self, has_changed):
        if has_changed:
            self.look()
        assert set(self.succeeded) <= set(self.shown) or not self.is_ordered

    def run(self):
        overwrite = self.random.random() < 0.7
        if overwrite and self.can_overwrite and self.random.random() < 0.7:
            self.write()
            self.look()
        writers = []
        for _ in range(self.random.choice([2, 3])):
            executor = self.random.choice([None, self.cluster])
            writers.append(self.stage.start(partial(self.write, overwrite=overwrite, executor=executor)))
        self.stage.run(self.after_turn)
        for writer in writers:
            require_success_or_refusal(writer)
        if not any(actor.is_killed for actor in self.stage.actors):
            assert any(writer.outcome.exception() is None for writer in writers)
        if self.is_ordered:
            assert len(self.shown) <= 2 or (overwrite and self.can_overwrite)
        self.run_again_and_wake_old_tasks()

    def run_again_and_wake_old_tasks(self):
        if self.shown[-1] is None or self.can_overwrite:
            self.write(overwrite=self.shown[-1] is not None)
            self.look()
            assert self.shown[-1] == self.begun
            assert not [path for path in locate(self.folder).files() if staging.UNFINISHED in path]
        before = bridge.open(self.path)
        for task in self.cluster.tasks:
            with suppress(bridge.StorageError):
                task()
        assert numbers_in(before) == {self.shown[-1]} == {whole_save_at(self.path)}


def numbers_in(checkpoint):
    return {int(value) for tensor in checkpoint.values() for value in tensor.read().flat}


def whole_save_at(path):
    """The number of the save that opens there, or None."""
    try:
        checkpoint = bridge.open(path)
    except bridge.FormatError:
        return None
    except bridge.DamagedError as error:
        assert ".index is missing" in str(error)  # what is said of TF's data files before their first index
        return None
    (number,) = numbers_in(checkpoint)
    assert len(checkpoint) == 2
    return number


def has_succeeded(writer):
    return writer.outcome.done() and writer.outcome.exception() is None


def require_success_or_refusal(writer):
    error = writer.outcome.exception()
    if not (isinstance(error, Killed | bridge.DestinationError | None) or "the executor failed" in str(error)):
        raise error


def planned_save(folder, number, **options):
    """What `save` does, without the rule that one process makes one save at a time."""
    request = SaveRequest.of(locate(folder), {"memory": "1MiB", **options})
    values = opener.opened({"a": np.full(4, number), "b": np.full(4, number)}, request.reading)
    output, order = request.output(values)

    def save():
        writer = output.writer(order)
        with writer.staged() as draft:
            written = request.runner.run(writer.tasks(draft, Share()))
            retention = request.retention(output)
            writer.commit(draft, written)
        request.finish(output, order, retention)

    return save


def race_for_steps(folder, to, seed):
    """Saves of different steps prune each other. The run never opens below the highest that reported success."""
    stage = Stage(random.Random(seed))
    planned_save(folder, 0, step=0, to=to)()
    keep = 1 + seed % 3
    writers = {step: stage.start(planned_save(folder, step, step=step, to=to, keep=keep)) for step in (1, 2, 3)}

    def after_turn(has_changed):
        if has_changed:
            done = [step for step, writer in writers.items() if has_succeeded(writer)]
            assert whole_save_at(folder) >= max(done, default=0)

    stage.run(after_turn)
    after_turn(True)
    for writer in writers.values():
        require_success_or_refusal(writer)
    planned_save(folder, 4, step=4, to=to, keep=1)()
    assert bridge.steps(folder) == [4]


def race_for_items(folder, seed):
    """Each item that reports success is recorded and whole, and of two saves of one item at most one succeeds."""
    choice = random.Random(seed)
    stage = Stage(choice)

    items = [choice.choice(["state", "data", "ema"]) for _ in range(3)]

    def save(item, number):
        planned_save(folder, number, step=1, item=item)()

    writers = [stage.start(partial(save, item, number)) for number, item in enumerate(items)]

    def after_turn(has_changed):
        for number, writer in enumerate(writers):
            if has_changed and has_succeeded(writer):
                assert whole_save_at(f"{folder}/1/{items[number]}") == number
                record = json.loads(locate(f"{folder}/1/_CHECKPOINT_METADATA").read())
                assert items[number] in record["item_handlers"]

    stage.run(after_turn)
    after_turn(True)
    for writer in writers:
        require_success_or_refusal(writer)
    if not any(writer.is_killed for writer in writers):
        assert {item for item, writer in zip(items, writers, strict=True) if not writer.outcome.exception()} == {*items}


def race(folder, format, templates, seed):
    try:
        with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
            # In Python 3.11 one lock serves all instances, and these threads stand for processes.
            for cached in vars(Run).values():
                if isinstance(cached, cached_property):
                    patch.setattr(cached, "lock", nullcontext(), raising=False)
            warnings.simplefilter("ignore", bridge.BridgeWarning)
            if format == "items":
                race_for_items(folder, seed)
            elif format.startswith("steps of "):
                race_for_steps(folder, format.removeprefix("steps of "), seed)
            else:
                Race(folder, format, templates, seed).run()
    except BaseException as error:
        error.add_note(f"in {folder}, with the format {format!r} and the seed {seed}")
        raise


@pytest.mark.parametrize("format", RACES)
def test_on_file_systems(format, templates, tmp_path):
    for seed in range(SEEDS):
        with pytest.MonkeyPatch.context() as patch:
            pause_at_system_calls(patch, ["ext4", "nfs", "gcsfuse"][seed % 3])
            race(f"{tmp_path}/{seed}", format, templates, seed)


@pytest.mark.parametrize("format", RACES)
def test_in_a_bucket_in_memory(format, templates):
    for seed in range(2 * SEEDS):
        with pytest.MonkeyPatch.context() as patch:
            pause_at_requests(patch, MemoryBucket(), seed)
            race("s3://bucket/race", format, templates, seed)


def scenario_on_a_server(templates, kind):
    server = servers.Server(kind)
    client = bucket.client_of("s3", "bucket")
    for number, format in enumerate(RACES):
        with pytest.MonkeyPatch.context() as patch:
            pause_at_requests(patch, client, number)
            race(f"{server.url}/{number}", format, templates, number)


def test_on_s3(templates):
    isolated(scenario_on_a_server, templates, "minio" if servers.minio() else "s3")
