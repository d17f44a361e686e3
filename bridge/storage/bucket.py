"""A path in S3 or GCS: reading its object, and changing it."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from bridge.core import limits
from bridge.core.errors import DeniedError, DestinationError, StorageError
from bridge.storage import bucket_upload, overlap, pages, read_ahead
from bridge.storage.bucket_client import BucketClient, Download, ObjectInfo, Refusal
from bridge.storage.bucket_prefix import DENIED, BucketPrefix
from bridge.storage.bucket_upload import Upload
from bridge.storage.connections import client_of
from bridge.storage.location import Location, Sink
from bridge.storage.remembered_answers import answers, is_remembering
from bridge.storage.staging import PARTS
from bridge.storage.versions import ANY, Version, Versions, changed

_READ_BYTES = 2 << 20  # in each request of a long read
_MISSING, _BUSY, _CHANGED, _PAST_THE_END = 404, 409, 412, 416
_NOT_IMPLEMENTED = 501
_TRIES_WHILE_BUSY = 5


class BucketPath(BucketPrefix):
    """An object, or a folder of them. A change with `expected` is made only to that version, or for None to no file."""

    def _client(self) -> BucketClient:
        scheme, _, rest = self.url.partition("://")
        return client_of(scheme, rest.partition("/")[0])

    def modified(self) -> float:
        """From listings, whose times are finer than a HEAD's."""
        if self.is_file():
            found = (self._siblings() or self._list(self.key)).objects.get(self.key)
            return found.modified if found else 0
        newest = max((found.modified for found in self._contents().objects.values()), default=0)
        return newest or max(((self / name).modified() for name in self.names()), default=0)

    # Versions

    def info(self) -> ObjectInfo | None:
        """Of the object as it is now."""
        if self.key:
            with self._asking("read", _MISSING):
                return self._client().head(self.key)
        return None

    def version(self) -> Version | None:
        """Within `unchanging`, that of the bytes which have been read."""
        found = answers().starts.get(self.url) or self._as_known()
        return found.version if found else None

    def _as_known(self) -> ObjectInfo | Download | None:
        known = answers()
        if self.url in known.starts:
            start = known.starts[self.url]
            if start is None or start.size is not None:
                return start
        if self.url not in known.objects:
            above = self._siblings()
            known.objects[self.url] = self.info() if above is None else above.objects.get(self.key)
        return known.objects[self.url]

    def _saw(self, found: ObjectInfo | Download | None) -> None:
        if self.versions is not None:
            self.versions.check(self.url, found.version if found else None)
            if found and found.size is not None:
                self.versions.sizes[self.url] = found.size

    def look(self) -> None:
        self._saw(self.info())

    def pinned_with(self, inside: str) -> BucketPath:
        pinned = BucketPath(self.url, Versions())
        (pinned / inside).pin("")
        assert pinned.versions is not None
        pinned.versions.whole_folder = (self / inside).url
        return pinned

    def pin(self, prefix: str) -> None:
        if self.versions is not None:
            for name, found in self._below(self._list(self._folder_key + prefix, deep=True)).items():
                BucketPath(f"{self}/{name}", self.versions)._saw(found)

    def check_pins(self) -> None:
        by_folder = defaultdict(list)
        for url in list(self.versions.seen if self.versions else ()):
            file = BucketPath(url, self.versions)
            by_folder[file.parent].append(file)
        few = []
        for files in by_folder.values():
            if len(files) <= overlap.IN_FLIGHT or not self._check_by_listing(files):
                few += files
        self.each(BucketPath.look, few)

    def _check_by_listing(self, files: list[BucketPath]) -> bool:
        """False if that is denied: the right to read objects does not bring the right to list them."""
        try:
            listed = self._list(os.path.commonprefix([file.key for file in files])).objects  # noqa: RUF071
        except DeniedError:
            return False
        for file in files:
            file._saw(listed.get(file.key))
        return True

    # Reads

    def size(self) -> int | None:
        """A pinned object's is asked only once, since each read checks the version."""
        if self.versions is not None:
            if self.url in self.versions.sizes:
                return self.versions.sizes[self.url]
            if self.versions.is_in_whole_folder(self.url):
                return None
        found = self._as_known()
        self._saw(found)
        return found.size if found else None

    def _get(self, start: int, stop: int, room: memoryview | None = None) -> Download | None:
        pinned = self.versions.seen.get(self.url) if self.versions else None
        with self._asking("read", _MISSING):
            try:
                found = self._client().get(self.key, start, stop, pinned or ANY, room)
            except Refusal as error:
                if error.status == _CHANGED:
                    raise changed(self) from None
                if error.status != _PAST_THE_END:
                    raise
                about = self._client().head(self.key)
                if about.size > start:
                    raise changed(self) from None
                found = Download(b"", about.version, about.size)
            self._saw(found)
            return found
        self._saw(None)
        return None

    def _start(self) -> Download | None:
        """The first bytes, which within `unchanging` are fetched once for all who look at them."""
        starts = answers().starts
        if self.url not in starts:
            above = self._siblings()
            is_absent = not self.key or (above is not None and self.key not in above.objects)
            found = None if is_absent else self._get(0, pages.PAGE_BYTES)
            if found is not None and found.size is None and len(found.data) < pages.PAGE_BYTES:
                found = found._replace(size=len(found.data))
            if found is not None:
                answers().pages.add((self.url, found.version), 0, found.data)
            starts[self.url] = found
        self._saw(starts[self.url])
        return starts[self.url]

    def head(self, size: int = 512) -> bytes:
        if size > pages.PAGE_BYTES:
            return super().head(size)
        found = self._start()
        return bytes(found.data[:size]) if found else b""

    def read(self) -> bytes:
        file = self.pinned()
        found = file._start()
        if found is None:
            raise self.missing()
        size = file.size() or 0
        limits.check(size, limits.METADATA_BYTES, "the size of the metadata", self)
        start = bytes(found.data)
        self.refuse_pointer(start)
        return start + file.read_range(len(start), size - len(start))

    def fetch_range(self, start: int, stop: int, room: memoryview | None = None) -> bytes | memoryview:
        """Straight from the service, in one request. It may be put in `room`."""
        found = self._get(start, stop, room)
        if found is None:
            raise self.missing()
        if len(found.data) != stop - start:
            self.require(stop)
            raise changed(self)
        return found.data

    def read_into(self, offset: int, buffer: Any) -> None:
        view = memoryview(buffer)
        if (ahead := read_ahead.current()) is not None:
            ahead.read_into(self, offset, view)
        elif is_remembering() and len(view) <= pages.LARGEST_READ:
            file = self.pinned()
            if offset < pages.PAGE_BYTES:
                file._start()  # which tells the size too
            file.require(offset + len(view))
            view[:] = answers().pages.read(*file._for_pages(), file.fetch_range, offset, offset + len(view))
        else:
            self.fetch_into(offset, view)

    def _for_pages(self) -> tuple[object, int]:
        """What tells this version of a pinned object from any other, and its size."""
        size = self.size() or 0
        assert self.versions is not None
        return (self.url, self.versions.seen.get(self.url)), size

    def prefetch(self, spans: Iterable[range]) -> None:
        if is_remembering() and self.versions is not None:
            version, size = self._for_pages()
            runs = answers().pages.missing(version, size, spans)
            self.each(lambda run: answers().pages.add(version, run.start, self.fetch_range(run.start, run.stop)), runs)

    def prefetch_starts(self, names: Iterable[str]) -> None:
        def start(name: str) -> None:
            with suppress(DeniedError):
                (BucketPath(self.url) / name)._start()

        if is_remembering():
            self.each(start, names)

    def fetch_into(self, offset: int, view: memoryview) -> None:
        end = offset + len(view)
        file = self.pinned()  # so that the parts are of one version
        starts = range(offset, end, _READ_BYTES)
        parts = overlap.each(lambda at: file.fetch_range(at, min(at + _READ_BYTES, end)), starts)
        for at, data in zip(starts, parts, strict=True):
            view[at - offset : at - offset + len(data)] = data

    # Changes

    @contextmanager
    def _uploading(self, scratch: Location) -> Iterator[Upload]:
        assert isinstance(scratch, BucketPath)
        upload = Upload(self._client, self.key, f"{scratch.key}/")
        try:
            with self._asking("write"):
                yield upload
        except BaseException:
            upload.abort()
            raise

    @contextmanager
    def sink(self, offset: int = 0, buffer_bytes: int = 0) -> Iterator[Sink]:
        """The object appears whole when the block ends."""
        assert offset == 0
        with self._uploading(self.parent / PARTS) as upload:
            yield upload
            if not upload.is_in_parts:
                overlap.result(overlap.start(lambda: self.publish(upload.unsent)))
                return
            upload.finish()
            if not overlap.result(overlap.start(lambda: self.complete(upload.receipt))):
                raise StorageError(f"cannot write {self}: its upload was removed before it was finished. Run again")

    @contextmanager
    def upload(self, scratch: Location, is_revocable: bool = False) -> Iterator[Upload]:
        """A sink of which nothing shows until `complete` is given its receipt. Parts may be kept under `scratch`."""
        with self._uploading(scratch) as upload:
            upload.is_revocable = is_revocable
            try:
                yield upload
                upload.finish()
            except Refusal as error:
                if is_revocable and error.status == _MISSING:
                    raise DestinationError(f"another writer aborted the upload of {self}, so it is not saved") from None
                raise

    def complete(self, receipt: str, expected: Version | None = ANY) -> bool:
        """False if the condition fails, or the upload is gone."""
        write_id = bucket_upload.write_id_of(receipt)
        return self._write_once(lambda client: bucket_upload.complete(client, self.key, receipt, expected), write_id)

    def unfinished_uploads(self, prefix: str = "") -> list[tuple[str, str]] | None:
        """The name of each in this folder, and a receipt for `discard`. None if we may not see them."""
        with self._asking("list the uploads of", *DENIED, _NOT_IMPLEMENTED):
            found = self._client().unfinished_uploads(self._folder_key + prefix)
            return [(key.removeprefix(self._folder_key), bucket_upload.receipt_of(upload)) for key, upload in found]
        return None

    def discard(self, receipt: str) -> None:
        with self._asking("remove the upload of", _MISSING):
            bucket_upload.discard(self._client(), self.key, receipt)

    def publish(self, data: bytes | bytearray, expected: Version | None = ANY, mark: str = "") -> bool:
        """`mark` is what the object's `write_id` is to start with."""
        write_id = mark + bucket_upload.new_write_id()
        if expected != ANY:
            return self._write_once(lambda client: client.put(self.key, data, expected, write_id), write_id)
        with self._asking("write"):
            self._client().put(self.key, data, ANY, write_id)
        return True

    def _write_once(self, request: Callable[[BucketClient], None], write_id: str) -> bool:
        """A write that took effect but lost its answer is sent again, and then refused because of our own object."""
        for attempt in range(_TRIES_WHILE_BUSY):
            with self._asking("write"):
                try:
                    request(self._client())
                    return True
                except Refusal as error:
                    if error.status in (_MISSING, _CHANGED):
                        break
                    if error.status != _BUSY:
                        raise
            time.sleep(0.05 * 2**attempt)
        found = self.info()
        return found is not None and found.write_id == write_id

    def copy_to(self, target: Location) -> bool:
        """Inside the service, to a key of the same bucket. False if this object is missing."""
        assert isinstance(target, BucketPath)
        with self._asking("copy", _MISSING):
            self._client().copy(self.key, target.key)
            return True
        return False

    def make_dir(self) -> None:
        return None

    def remove_version(self, version: Version) -> None:
        """Does nothing if the object has changed or gone."""
        if version != ANY:  # some servers ignore the condition of a DELETE
            now = self.info()
            if now is None or now.version != version:
                return
        with self._asking("remove", _MISSING, _BUSY, _CHANGED):
            self._client().delete(self.key, version)

    def remove(self) -> None:
        def delete(key: str) -> None:
            with self._asking("remove", _MISSING):
                self._client().delete(key, ANY)

        self.each(delete, [self.key] if self.is_file() else self._list(self._folder_key, deep=True).objects)
