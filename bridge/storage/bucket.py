"""S3 and GCS, through TensorStore's key-value stores. A folder is only a prefix that some keys share."""

from __future__ import annotations

import json
import os
import re
import threading
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from bridge.core.errors import StorageError
from bridge.storage.location import Location, Sink

_RETRIES = {"max_retries": 6, "initial_delay": "0.25s", "max_delay": "8s"}  # TensorStore's own go on for 15 minutes
_REQUEST_SECONDS = 900
_PROBE_BYTES = 64 << 10
_PAST_THE_END = ("OUT_OF_RANGE", "Unexpected Content-Range")
_changing_environment = threading.Lock()
_listings: ContextVar[dict[str, list[str]] | None] = ContextVar("listings", default=None)


def _bucket_spec(scheme: str, bucket: str) -> dict[str, Any]:
    """TensorStore finds credentials by itself, but knows neither cloud's setting for another endpoint."""
    setting = os.environ.get
    if scheme == "gs":
        return {"driver": "gcs", "bucket": bucket, "context": {"gcs_request_retries": _RETRIES}}
    spec: dict[str, Any] = {"driver": "s3", "bucket": bucket, "context": {"s3_request_retries": _RETRIES}}
    if endpoint := setting("AWS_ENDPOINT_URL_S3") or setting("AWS_ENDPOINT_URL"):
        spec["endpoint"] = endpoint.rstrip("/")
    if region := setting("AWS_REGION") or setting("AWS_DEFAULT_REGION") or (endpoint and "us-east-1"):
        spec["aws_region"] = region
    if setting("AWS_ACCESS_KEY_ID"):
        spec["aws_credentials"] = {"type": "environment"}
    return spec


@lru_cache(maxsize=64)
def _connect(spec: str, access_key: str | None) -> Any:
    """`access_key` is only part of the cache key: other credentials get another connection."""
    import tensorstore

    parsed = json.loads(spec)
    emulator = os.environ.get("STORAGE_EMULATOR_HOST")
    if parsed["driver"] != "gcs" or not emulator:
        return tensorstore.KvStore.open(parsed).result()
    with _pointed_at(emulator):
        store = tensorstore.KvStore.open(parsed).result()
        store.read("-", byte_range=slice(0, 0)).result(timeout=_REQUEST_SECONDS)
    return store


@contextmanager
def _pointed_at(emulator: str) -> Iterator[None]:
    """TensorStore takes these from the environment alone, at its first request, and then remembers them."""
    settings = {
        "TENSORSTORE_GCS_HTTP_URL": emulator if "://" in emulator else f"http://{emulator}",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "emulator",  # real credentials stay away from it
    }
    with _changing_environment:
        added = {name: value for name, value in settings.items() if name not in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                del os.environ[name]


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
        return BucketPath(self.url.rpartition("/")[0]) if self._parts[2] else self

    def suffixed(self, suffix: str) -> BucketPath:
        return BucketPath(self.url + ("" if self._parts[2] else "/") + suffix)

    def _request(self, action: str, method: str, *arguments: Any, **options: Any) -> Any:
        with self._asking(action) as store:
            return getattr(store, method)(*arguments, **options).result(timeout=_REQUEST_SECONDS)

    @contextmanager
    def _asking(self, action: str) -> Iterator[Any]:
        try:
            yield _connect(json.dumps(_bucket_spec(*self._parts[:2])), os.environ.get("AWS_ACCESS_KEY_ID"))
        except (ValueError, TimeoutError) as error:
            if action == "read" and any(sign in str(error) for sign in _PAST_THE_END):
                raise _PastTheEnd(str(error)) from error
            cause = re.sub(r" \[\w[\w -]*=.*", "", str(error), flags=re.DOTALL)[:300] or "no answer"
            is_denial = "PERMISSION_DENIED" in cause or "UNAUTHENTICATED" in cause
            hint = (
                "Access is denied: check the credentials and the bucket's policy"
                if is_denial
                else "Check the bucket's name, the endpoint and the network"
            )
            raise StorageError(f"cannot {action} {self}: {cause}. {hint}") from error

    def _get(self, start: int, stop: int) -> bytes | None:
        found = self._request("read", "read", self._parts[2], byte_range=slice(start, stop))
        return None if found.state == "missing" else found.value

    @contextmanager
    def unchanging(self) -> Iterator[None]:
        token = _listings.set({})
        try:
            yield
        finally:
            _listings.reset(token)

    def _listed(self, prefix: str) -> list[str] | None:
        """The keys that start with `prefix`, if a listing that is being remembered covers them."""
        scheme, bucket, _ = self._parts
        for covered, keys in (_listings.get() or {}).items():
            if f"{scheme}://{bucket}/{prefix}".startswith(covered):
                return keys[bisect_left(keys, prefix) : bisect_left(keys, prefix + "\U0010ffff")]
        return None

    def _keys(self, prefix: str) -> list[str]:
        if (keys := self._listed(prefix)) is None:
            found = self._request("list", "list", _starting_with(prefix))
            # Filtered again, because some servers ignore the range.
            keys = sorted(key.decode("utf-8", "replace") for key in found if key.startswith(prefix.encode()))
            if (listings := _listings.get()) is not None:
                listings["{}://{}/{}".format(*self._parts[:2], prefix)] = keys
        return keys

    def is_file(self) -> bool:
        key = self._parts[2]
        if (keys := self._listed(key)) is not None:
            return keys[:1] == [key]
        return bool(key) and self._get(0, 0) is not None

    def size(self) -> int | None:
        """TensorStore cannot be asked for a size, but names it when a read runs off the end. So search for the end."""
        if not self.is_file():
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
        start = len(self._folder_key)
        return sorted(
            {key[start:].partition("/")[0] for key in self._keys(self._folder_key + prefix)} - {"", ".", ".."}
        )

    def read_into(self, offset: int, buffer: Any) -> None:
        view = memoryview(buffer)
        try:
            data = self._get(offset, offset + len(view))
        except _PastTheEnd:
            super().require(offset + len(view))
            raise StorageError(f"{self} changed while it was being read. Run again") from None
        if data is None:
            raise self.missing()
        view[:] = data

    @contextmanager
    def sink(self, offset: int = 0, buffer_bytes: int = 0) -> Iterator[Sink]:
        sink = _Upload()
        yield sink
        self._request("write", "write", self._parts[2], sink.data)

    def publish(self, data: bytes, replace: bool = True) -> bool:
        if replace:
            self.write(data)
            return True
        current = self._request("read", "read", self._parts[2], byte_range=slice(0, 0))
        if current.state != "missing":
            return False
        return bool(self._request("write", "write", self._parts[2], data, if_equal=current.stamp.generation).generation)

    def kvstore_spec(self) -> dict[str, Any]:
        return _bucket_spec(*self._parts[:2]) | {"path": self._folder_key}

    def make_dir(self) -> None:
        return None

    def remove(self) -> None:
        """Key by key: on a server that ignores ranges, deleting a range would empty the bucket."""
        keys = [self._parts[2]] if self.is_file() else self._keys(self._folder_key)
        with self._asking("remove") as store:
            for deletion in [store.write(key, None) for key in keys]:
                deletion.result(timeout=_REQUEST_SECONDS)


def _starting_with(prefix: str) -> Any:
    import tensorstore

    start = prefix.encode()
    return tensorstore.KvStore.KeyRange(start, start and start[:-1] + bytes([start[-1] + 1]))


class _Upload:
    def __init__(self) -> None:
        self.data = bytearray()

    def write(self, data: Any) -> None:
        self.data += memoryview(data)
