"""S3 and GCS, through TensorStore's key-value stores. A folder is only a prefix that some keys share."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from bridge.core.errors import DeniedError, StorageError
from bridge.storage import kvstores
from bridge.storage.bucket_clients import Listing, Refusal, listing
from bridge.storage.kvstores import REQUEST_SECONDS
from bridge.storage.location import Location, Sink
from bridge.storage.versions import Version, changed

_PROBE_BYTES = 64 << 10
_PAST_THE_END = ("OUT_OF_RANGE", "Unexpected Content-Range")
_UNSAID = bytes(8)  # the generation of a download from a GCS emulator, which sends none
_LARGEST_UPLOAD = {"s3": 5 << 30, "gs": 5 << 40}
_listings: ContextVar[dict[str, Listing] | None] = ContextVar("listings", default=None)  # of folders, by URL


class _PastTheEnd(Exception):
    """`size` is the object's, if the server said."""

    def __init__(self, message: str) -> None:
        said = re.search(r'total size (\d+)|<ActualObjectSize>(\d+)|received: "bytes [^/]*/(\d+)', message)
        self.size = int(said[said.lastindex or 0]) if said else None


class BucketPath(Location):
    remote = True

    @property
    def _parts(self) -> tuple[str, str, str]:
        scheme, _, rest = self.url.partition("://")
        bucket, _, key = rest.partition("/")
        return scheme, bucket, key

    @property
    def _folder_key(self) -> str:
        return f"{self._parts[2]}/".lstrip("/")

    @property
    def parent(self) -> BucketPath:
        return BucketPath(self.url.rpartition("/")[0], self.versions) if self._parts[2] else self

    @property
    def largest_file(self) -> int:
        return _LARGEST_UPLOAD[self._parts[0]]

    def suffixed(self, suffix: str) -> BucketPath:
        return BucketPath(self.url + ("" if self._parts[2] else "/") + suffix, self.versions)

    def _request(self, action: str, method: str, *arguments: Any, **options: Any) -> Any:
        with self._asking(action):
            store = kvstores.connected(*self._parts[:2])
            return getattr(store, method)(*arguments, **options).result(timeout=REQUEST_SECONDS)

    @contextmanager
    def _asking(self, action: str) -> Iterator[None]:
        try:
            yield
        except Refusal as error:
            raise self._refused(action, str(error), error.is_denial) from error
        except (ValueError, TimeoutError) as error:
            if action == "read" and any(sign in str(error) for sign in _PAST_THE_END):
                raise _PastTheEnd(str(error)) from error
            cause = re.sub(r" \[\w[\w -]*=.*", "", str(error), flags=re.DOTALL) or "no answer"
            raise self._refused(action, cause, "PERMISSION_DENIED" in cause or "UNAUTHENTICATED" in cause) from error

    def _refused(self, action: str, cause: str, is_denial: bool) -> StorageError:
        start = f"cannot {action} {self}: {cause[:300]}"
        if is_denial:
            return DeniedError(f"{start}. Access is denied: check the credentials and the bucket's policy")
        return StorageError(f"{start}. Check the bucket's name, the endpoint and the network")

    def _get(self, start: int, stop: int) -> bytes | None:
        found = self._request("read", "read", self._parts[2], byte_range=slice(start, stop))
        is_missing = found.state == "missing"
        if self.versions is not None:
            if not is_missing and stop > start and found.stamp.generation.endswith(_UNSAID):
                self.look()  # an object that is unchanged now was unchanged during the read
            else:
                self.versions.check(self.url, None if is_missing else found.stamp.generation)
        return None if is_missing else found.value

    def look(self) -> None:
        self._get(0, 0)

    @contextmanager
    def unchanging(self) -> Iterator[None]:
        token = _listings.set({})
        try:
            yield
        finally:
            _listings.reset(token)

    def _list(self, prefix: str, deep: bool = False) -> Listing:
        with self._asking("list"):
            return listing(*self._parts[:2], prefix, deep)

    def _contents(self) -> Listing:
        remembered = _listings.get()
        if remembered is None:
            return self._list(self._folder_key)
        if self.url not in remembered:
            above = self._siblings()
            is_absent = above is not None and self._folder_key not in above.folders
            remembered[self.url] = Listing() if is_absent else self._list(self._folder_key)
        return remembered[self.url]

    def _siblings(self) -> Listing | None:
        """The listing of the folder above, if that is being remembered."""
        return (_listings.get() or {}).get(self.parent.url) if self._parts[2] else None

    def is_file(self) -> bool:
        if (above := self._siblings()) is not None:
            return self._parts[2] in above.objects
        return bool(self._parts[2]) and self._get(0, 0) is not None

    def size(self) -> int | None:
        """TensorStore cannot be asked for a size, but names it when a read runs off the end. So search for the end.

        A listing would say, but the right to read an object does not bring the right to list it.
        """
        if not self._parts[2] or (self._siblings() is not None and not self.is_file()) or self._get(0, 0) is None:
            return None
        least, most = 0, None
        while most is None or least < most:
            start = 16 * least if most is None else max(least, (least + most - _PROBE_BYTES) // 2)
            try:
                if self._get(start, start + _PROBE_BYTES) is None:
                    return None
                least = start + _PROBE_BYTES
            except _PastTheEnd as past:
                if past.size is not None:
                    return past.size
                most = start
        return least

    def head(self, size: int = 512) -> bytes:
        try:
            return (self._get(0, size) or b"") if self._parts[2] else b""
        except _PastTheEnd as past:
            return self.read_range(0, past.size or 0)

    def require(self, end: int) -> None:
        try:
            if self._get(max(0, end - 1), end) is not None:
                return
        except _PastTheEnd:
            pass
        super().require(end)

    def is_dir(self) -> bool:
        return bool(self.names())

    def names(self, prefix: str = "") -> list[str]:
        found = self._list(self._folder_key + prefix) if prefix else self._contents()
        start = len(self._folder_key)
        return sorted({key[start:].partition("/")[0] for key in (*found.objects, *found.folders)} - {"", ".", ".."})

    def files(self, prefix: str = "") -> dict[str, Version | None]:
        objects = self._list(self._folder_key + prefix, deep=True).objects
        start = len(self._folder_key)
        return {key[start:]: found.version for key, found in objects.items() if not key.endswith("/")}

    def modified(self) -> float:
        key = self._parts[2]
        objects = [self._list(key).objects.get(key)] if self.is_file() else self._contents().objects.values()
        newest = max((found.modified for found in objects if found), default=0)
        return newest or max(((self / name).modified() for name in self.names()), default=0)

    def read_into(self, offset: int, buffer: Any) -> None:
        view = memoryview(buffer)
        try:
            data = self._get(offset, offset + len(view))
        except _PastTheEnd:
            super().require(offset + len(view))
            raise changed(self) from None
        if data is None:
            raise self.missing()
        view[:] = data

    @contextmanager
    def sink(self, offset: int = 0, buffer_bytes: int = 0) -> Iterator[Sink]:
        sink = _Upload(self)
        yield sink
        self._request("write", "write", self._parts[2], sink.data)

    def publish(self, data: bytes, replace: bool = True) -> bool:
        """Without `replace`, no other writer may have the same `data`."""
        if replace:
            self.write(data)
            return True
        current = self._request("read", "read", self._parts[2], byte_range=slice(0, 0))
        if current.state != "missing":
            return False
        if self._request("write", "write", self._parts[2], data, if_equal=current.stamp.generation).generation:
            return True
        # A write that took effect but lost its answer is sent again, and then refused because of our own object.
        return bool(self._request("read", "read", self._parts[2]).value == data)

    def kvstore_spec(self) -> dict[str, Any]:
        with self._asking("open"):
            return kvstores.spec(*self._parts[:2]) | {"path": self._folder_key}

    def make_dir(self) -> None:
        return None

    def remove(self) -> None:
        """Key by key: on a server that ignores ranges, deleting a range would empty the bucket."""
        keys = [self._parts[2]] if self.is_file() else list(self._list(self._folder_key, deep=True).objects)
        with self._asking("remove"):
            store = kvstores.connected(*self._parts[:2])
            for deletion in [store.write(key, None) for key in keys]:
                deletion.result(timeout=REQUEST_SECONDS)


class _Upload:
    def __init__(self, file: Location) -> None:
        self.file, self.data = file, bytearray()

    def write(self, data: Any) -> None:
        view = memoryview(data)
        self.file.check_fits(len(self.data) + view.nbytes)
        self.data += view
