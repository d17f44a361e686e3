"""GCS through Google's client, with Application Default Credentials and gcloud's own environment variables."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from google.api_core.exceptions import GoogleAPICallError, GoogleAPIError, NotFound
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError
from google.cloud.storage import Client
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse
from google.cloud.storage.retry import DEFAULT_RETRY
from requests.adapters import HTTPAdapter
from urllib3.exceptions import HTTPError

from bridge.storage import overlap
from bridge.storage.bucket_client import (
    CONNECTIONS,
    TIMEOUT_SECONDS,
    WRITE_ID,
    BucketClient,
    Download,
    Listing,
    ObjectInfo,
    Part,
    Refusal,
)
from bridge.storage.versions import ANY, Version

_PATIENCE = {"retry": DEFAULT_RETRY.with_delay(initial=0.25, maximum=8), "timeout": TIMEOUT_SECONDS}
_MOST_COMPOSED = 32
_PART_SUFFIX = ".bridge-part"  # by which a lifecycle rule can clear those of a killed writer


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except GoogleAPICallError as error:
        is_no_bucket = "bucket does not exist" in str(error)
        raise Refusal(error, None if is_no_bucket else error.code) from error
    except (GoogleAPIError, GoogleAuthError, DataCorruption, InvalidResponse, HTTPError, OSError) as error:
        raise Refusal(error) from error


class GcsClient(BucketClient):
    """A bucket of GCS. Its multipart uploads take no condition, so parts are objects, composed as gcloud does it."""

    def __init__(self, bucket: str) -> None:
        with _refusals():
            self.bucket = _connect().bucket(bucket, os.environ.get("CLOUDSDK_BILLING_QUOTA_PROJECT") or None)

    def head(self, key: str) -> ObjectInfo:
        blob = self.bucket.blob(key)
        with _refusals():
            blob.reload(**_PATIENCE)
        return _info(blob)

    def get(self, key: str, start: int, stop: int, expected: Version, room: memoryview | None = None) -> Download:
        blob = self.bucket.blob(key)
        with _refusals():
            data = blob.download_as_bytes(
                start=start,
                end=stop - 1,
                raw_download=True,
                single_shot_download=True,
                checksum=None,  # GCS has none for a range
                if_generation_match=_generation(expected),
                **_PATIENCE,
            )
        if blob.generation is None:  # emulators send none; what is unchanged now was unchanged during the read
            found = self.head(key)
            return Download(data, found.version, found.size)
        return Download(data, _version(blob))

    def list(self, prefix: str, deep: bool, most: int | None = None) -> Listing:
        with _refusals():
            blobs = self.bucket.list_blobs(
                max_results=most, prefix=prefix, delimiter=None if deep else "/", **_PATIENCE
            )
            objects = {blob.name: _info(blob) for blob in blobs}
        return Listing(objects, set(blobs.prefixes))

    def put(self, key: str, data: bytes | bytearray, expected: Version | None, write_id: str) -> None:
        blob = self.bucket.blob(key)
        blob.metadata = {WRITE_ID: write_id}
        with _refusals():
            blob.upload_from_string(
                bytes(data), "application/octet-stream", if_generation_match=_generation(expected), **_PATIENCE
            )

    def delete(self, key: str, expected: Version) -> None:
        with _refusals():
            self.bucket.delete_blob(key, if_generation_match=_generation(expected), **_PATIENCE)

    def copy(self, key: str, to: str) -> None:
        source = self.bucket.blob(key)
        target = self.bucket.blob(to)
        with _refusals():
            token, _, _ = target.rewrite(source, **_PATIENCE)
            while token:
                token, _, _ = target.rewrite(source, token, **_PATIENCE)

    def begin_upload(self, key: str, write_id: str, scratch: str) -> str:
        """The id is the prefix of the parts."""
        return f"{scratch}{write_id}-"

    def put_part(self, key: str, upload: str, number: int, data: bytearray) -> Part:
        name = f"{upload}{number}{_PART_SUFFIX}"
        self.put(name, data, ANY, "")
        return {"name": name}

    def complete_upload(
        self, key: str, upload: str, parts: Sequence[Part], expected: Version | None, write_id: str
    ) -> None:
        def join(group: Sequence[str]) -> str:
            name = f"{group[0].removesuffix(_PART_SUFFIX)}-joined{_PART_SUFFIX}"
            self._compose(name, group, ANY, "")
            return name

        names = [part["name"] for part in parts]
        while len(names) > _MOST_COMPOSED:
            groups = [names[at : at + _MOST_COMPOSED] for at in range(0, len(names), _MOST_COMPOSED)]
            names = list(overlap.each(join, groups))
        self._compose(key, names, expected, write_id)
        with suppress(Refusal):  # the object is there, whatever becomes of its parts
            self.abort_upload(key, upload)

    def _compose(self, key: str, names: Sequence[str], expected: Version | None, write_id: str) -> None:
        blob = self.bucket.blob(key)
        blob.metadata = {WRITE_ID: write_id}
        blob.content_type = "application/octet-stream"
        with _refusals():
            sources = [self.bucket.blob(name) for name in names]
            blob.compose(sources, if_generation_match=_generation(expected), **_PATIENCE)

    def abort_upload(self, key: str, upload: str) -> None:
        def remove(part: str) -> None:
            with _refusals(), suppress(NotFound):
                self.bucket.delete_blob(part, **_PATIENCE)

        list(overlap.each(remove, self.list(upload, deep=True).objects))


def _connect() -> Any:
    emulator = os.environ.get("STORAGE_EMULATOR_HOST")
    endpoint = emulator or os.environ.get("CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE")
    options = {}
    if endpoint:
        endpoint = endpoint.rstrip("/").removesuffix("/storage/v1")
        options["api_endpoint"] = endpoint if "://" in endpoint else f"http://{endpoint}"
    # Looking for credentials may ask a metadata server, so it is not done for one who wants none.
    is_anonymous = emulator or os.environ.get("CLOUDSDK_AUTH_DISABLE_CREDENTIALS", "").lower() in ("1", "true", "yes")
    try:
        client = Client(None, AnonymousCredentials() if is_anonymous else None, client_options=options)
    except DefaultCredentialsError:
        if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            raise
        client = Client(None, AnonymousCredentials(), client_options=options)  # a public bucket needs none
    session = client._http
    if not session.is_mtls:
        session.mount(client.api_endpoint, HTTPAdapter(pool_maxsize=CONNECTIONS))
    return client


def _info(blob: Any) -> ObjectInfo:
    return ObjectInfo(blob.size, blob.updated.timestamp(), _version(blob), (blob.metadata or {}).get(WRITE_ID))


def _version(blob: Any) -> Version:
    """In quotes, so that none is a part of another."""
    return b'"%d"' % blob.generation


def _generation(expected: Version | None) -> int | None:
    if expected == ANY:
        return None
    return 0 if expected is None else int(expected.strip(b'"'))
