"""A bucket in memory that answers as S3 does, so that thousands of orders of requests can be tried in seconds."""

import hashlib
import os
import time

from bridge.storage.bucket_client import BucketClient, Download, Listing, ObjectInfo, Refusal
from bridge.storage.versions import ANY


class MemoryBucket(BucketClient):
    """As with S3's ETags, two objects of the same bytes have the same version."""

    def __init__(self):
        self.objects = {}
        self.parts = {}

    def _require(self, key, expected):
        found = self.objects[key][0].version if key in self.objects else None
        if expected not in (ANY, found):
            raise Refusal("the condition failed", 404 if found is None else 412)

    def _found(self, key):
        if key not in self.objects:
            raise Refusal("there is no such key", 404)
        return self.objects[key]

    def _store(self, key, data, write_id):
        version = hashlib.sha256(data).hexdigest().encode()
        self.objects[key] = ObjectInfo(len(data), time.time(), version, write_id), bytes(data)

    def head(self, key):
        return self._found(key)[0]

    def get(self, key, start, stop, expected, room=None):
        about, data = self._found(key)
        self._require(key, expected)
        return Download(data[start:stop], about.version, about.size)

    def list(self, prefix, deep, most=None):
        found = Listing()
        for key in sorted(self.objects):
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if key.startswith(prefix) and slash and not deep:
                found.folders.add(f"{prefix}{name}/")
            elif key.startswith(prefix):
                found.objects[key] = self.objects[key][0]
        return found

    def put(self, key, data, expected, write_id):
        self._require(key, expected)
        self._store(key, data, write_id)

    def delete(self, key, expected):
        self._require(key, expected)
        self.objects.pop(key, None)

    def copy(self, key, to):
        about, data = self._found(key)
        self._store(to, data, about.write_id)

    def begin_upload(self, key, write_id, scratch):
        upload = os.urandom(8).hex()
        self.parts[key, upload] = {}
        return upload

    def put_part(self, key, upload, number, data):
        if (key, upload) not in self.parts:
            raise Refusal("there is no such upload", 404)
        self.parts[key, upload][number] = bytes(data)
        return {"number": number}

    def complete_upload(self, key, upload, parts, expected, write_id):
        if (key, upload) not in self.parts:
            raise Refusal("there is no such upload", 404)
        self._require(key, expected)
        sent = self.parts.pop((key, upload))
        self._store(key, b"".join(sent[part["number"]] for part in parts), write_id)

    def unfinished_uploads(self, prefix):
        return [(key, upload) for key, upload in self.parts if key.startswith(prefix)]

    def abort_upload(self, key, upload):
        self.parts.pop((key, upload), None)
