"""A bucket in memory that counts requests, bytes and round trips, the same on a busy machine as on an idle one."""

import os
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from bridge.storage import bucket
from bridge.storage.bucket_client import BucketClient, Download, Listing, ObjectInfo, Refusal
from bridge.storage.versions import ANY


@dataclass
class Cost:
    rounds: list[list[str]] = field(default_factory=list)  # the requests that were in flight together
    fetched: list[int] = field(default_factory=list)  # the bytes of each GET

    @property
    def round_trips(self):
        return len(self.rounds)

    @property
    def requests(self):
        return sum(map(len, self.rounds))

    def __repr__(self):
        return "\n".join(f"{len(together)}: {', '.join(together[:4])}" for together in self.rounds)


class CountedBucket(BucketClient):
    """While counting, all requests are answered together, once the process has nothing left to do but wait for them."""

    def __init__(self):
        self.objects, self.parts = {}, {}
        self.cost = None
        self.before_answer = lambda request: None
        self._waiting = []

    @contextmanager
    def counting(self):
        self.cost = cost = Cost()
        server = threading.Thread(target=self._serve, args=(cost,))
        server.start()
        try:
            yield cost
        finally:
            self.cost = None
            server.join()

    def _serve(self, cost):
        quiet = 0
        while self.cost is cost or self._waiting:
            before = (len(self._waiting), _seconds_used_by_others())
            time.sleep(0.002)
            is_idle = _others_are_asleep() and _seconds_used_by_others() - before[1] < 1e-4
            quiet = quiet + 1 if is_idle and 0 < len(self._waiting) == before[0] else 0
            if quiet == 3:
                together = [self._waiting.pop(0) for _ in range(len(self._waiting))]
                cost.rounds.append([request for request, _ in together])
                for _, answered in together:
                    answered.set()
                quiet = 0

    def _travel(self, request):
        if self.cost is not None:
            answered = threading.Event()
            self._waiting.append((request, answered))
            answered.wait()
        self.before_answer(request)

    def _find(self, key, expected=ANY):
        if key not in self.objects:
            raise Refusal("not found", 404)
        self._check(key, expected)
        return self.objects[key]

    def _check(self, key, expected):
        if expected not in (ANY, self.objects[key][1].version if key in self.objects else None):
            raise Refusal("precondition failed", 412)

    def store(self, key, data, write_id=None):
        self.objects[key] = (
            bytes(data),
            ObjectInfo(len(data), time.time(), b'"%s"' % os.urandom(8).hex().encode(), write_id),
        )

    def upload(self, folder, prefix):
        for file in Path(folder).rglob("*"):
            if file.is_file():
                self.store(f"{prefix}/{file.relative_to(folder)}", file.read_bytes())
        return f"s3://bucket/{prefix}"

    def head(self, key):
        self._travel(f"HEAD {key}")
        return self._find(key)[1]

    def get(self, key, start, stop, expected, room=None):
        self._travel(f"GET {key} {start}+{stop - start}")
        data, about = self._find(key, expected)
        part = memoryview(data)[start:stop]
        if self.cost is not None:
            self.cost.fetched.append(len(part))
        if room is not None:
            room[: len(part)] = part
        return Download(bytes(part) if room is None else room[: len(part)], about.version, about.size)

    def list(self, prefix, deep, most=None):
        self._travel(f"LIST {prefix}{'**' if deep else '*'}")
        found = Listing()
        for key, (_, about) in sorted(self.objects.copy().items()):
            if key.startswith(prefix):
                name, slash, _ = key.removeprefix(prefix).partition("/")
                if slash and not deep:
                    found.folders.add(f"{prefix}{name}/")
                else:
                    found.objects[key] = about
        return found

    def put(self, key, data, expected, write_id):
        self._travel(f"PUT {key}")
        self._check(key, expected)
        self.store(key, data, write_id)

    def delete(self, key, expected):
        self._travel(f"DELETE {key}")
        self._find(key, expected)
        del self.objects[key]

    def copy(self, key, to):
        self._travel(f"COPY {key}")
        self.store(to, self._find(key)[0])

    def begin_upload(self, key, write_id, scratch):
        self._travel(f"BEGIN {key}")
        self.parts[write_id] = {}
        return write_id

    def put_part(self, key, upload, number, data):
        self._travel(f"PART {key} {number}")
        self.parts.get(upload, {})[number] = data
        return {"number": number}

    def complete_upload(self, key, upload, parts, expected, write_id):
        self._travel(f"COMPLETE {key}")
        self._check(key, expected)
        sent = self.parts.pop(upload)
        self.store(key, b"".join(sent[part["number"]] for part in parts), write_id)

    def abort_upload(self, key, upload):
        self._travel(f"ABORT {key}")
        self.parts.pop(upload, None)

    def unfinished_uploads(self, prefix):
        self._travel(f"UPLOADS {prefix}")
        return []


def _seconds_used_by_others():
    return time.process_time() - time.thread_time()


def _others_are_asleep():
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError):
            state = Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(") ")[2][:1]
            if state in ("R", "D") and int(thread) != threading.get_native_id():
                return False
    return True


def counted_bucket(monkeypatch):
    """Stands for every bucket, until the test ends."""
    if not os.path.isdir("/proc/self/task"):
        pytest.skip("round trips are counted by watching threads in /proc")
    client = CountedBucket()
    monkeypatch.setattr(bucket, "client_of", lambda scheme, name: client)
    return client
