"""S3 through botocore, which finds endpoints, regions and credentials as the AWS command does."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import botocore.config
import botocore.session
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError, IncompleteReadError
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

_ATTEMPTS = 7  # unless AWS_MAX_ATTEMPTS or the profile says otherwise
_LARGEST_COPY, _COPIED_PART = 5 << 30, 1 << 30
_BROKEN_BODY = (HTTPClientError, IncompleteReadError, HTTPError, OSError)


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        is_no_bucket = error.response.get("Error", {}).get("Code") == "NoSuchBucket"
        raise Refusal(error, None if is_no_bucket else status) from error
    except (BotoCoreError, HTTPError, OSError, ValueError) as error:
        raise Refusal(error) from error


class S3Client(BucketClient):
    """A bucket of S3, or of a service that speaks its protocol."""

    def __init__(self, bucket: str) -> None:
        self.common = {"Bucket": bucket}
        if payer := os.environ.get("AWS_REQUEST_PAYER"):
            self.common["RequestPayer"] = payer
        with _refusals():
            self.s3 = _connect()
        self.has_checksums = self.s3.meta.config.request_checksum_calculation == "when_supported"

    def _call(self, operation: str, **arguments: Any) -> Any:
        with _refusals():
            return getattr(self.s3, operation)(**self.common, **arguments)

    def head(self, key: str) -> ObjectInfo:
        found = self._call("head_object", Key=key)
        metadata = {name.lower(): value for name, value in found["Metadata"].items()}
        modified = found["LastModified"].timestamp()
        return ObjectInfo(found["ContentLength"], modified, _version(found), metadata.get(WRITE_ID))

    def get(self, key: str, start: int, stop: int, expected: Version, room: memoryview | None = None) -> Download:
        attempt = 1
        while True:
            found = self._call("get_object", Key=key, Range=f"bytes={start}-{stop - 1}", **_condition(expected))
            try:
                is_range = "ContentRange" in found and found["ContentLength"] <= stop - start
                data = (
                    _filled(room[: found["ContentLength"]], found["Body"])
                    if room and is_range
                    else found["Body"].read()
                )
                break
            except _BROKEN_BODY as error:  # botocore's own retries end when the headers have come
                if attempt == _ATTEMPTS:
                    raise Refusal(error) from error
                attempt += 1
        if "ContentRange" not in found:  # a server may answer with the whole object
            return Download(data[start:stop], _version(found), len(data))
        return Download(data, _version(found), int(found["ContentRange"].rpartition("/")[2]))

    def list(self, prefix: str, deep: bool, most: int | None = None) -> Listing:
        found = Listing()
        delimiter = {} if deep else {"Delimiter": "/"}
        with _refusals():
            for page in self.s3.get_paginator("list_objects_v2").paginate(**self.common, Prefix=prefix, **delimiter):
                found.folders.update(folder["Prefix"] for folder in page.get("CommonPrefixes", ()))
                for item in page.get("Contents", ()):
                    found.objects[item["Key"]] = ObjectInfo(
                        item["Size"], item["LastModified"].timestamp(), _version(item)
                    )
                if most is not None and len(found.objects) >= most:
                    break
        return found

    def put(self, key: str, data: bytes | bytearray, expected: Version | None, write_id: str) -> None:
        self._call("put_object", Key=key, Body=data, Metadata={WRITE_ID: write_id}, **_condition(expected))

    def delete(self, key: str, expected: Version) -> None:
        self._call("delete_object", Key=key, **_condition(expected))

    def begin_upload(self, key: str, write_id: str, scratch: str) -> str:
        checksum = {"ChecksumAlgorithm": "CRC32"} if self.has_checksums else {}
        return str(
            self._call("create_multipart_upload", Key=key, Metadata={WRITE_ID: write_id}, **checksum)["UploadId"]
        )

    def put_part(self, key: str, upload: str, number: int, data: bytearray) -> Part:
        answer = self._call("upload_part", Key=key, UploadId=upload, PartNumber=number, Body=data)
        part = {"PartNumber": number, "ETag": answer["ETag"]}
        if self.has_checksums and "ChecksumCRC32" in answer:
            part["ChecksumCRC32"] = answer["ChecksumCRC32"]
        return part

    def complete_upload(
        self, key: str, upload: str, parts: Sequence[Part], expected: Version | None, write_id: str
    ) -> None:
        whole = {"Parts": parts}
        self._call("complete_multipart_upload", Key=key, UploadId=upload, MultipartUpload=whole, **_condition(expected))

    def abort_upload(self, key: str, upload: str) -> None:
        self._call("abort_multipart_upload", Key=key, UploadId=upload)

    def unfinished_uploads(self, prefix: str) -> Sequence[tuple[str, str]]:
        with _refusals():
            pages = self.s3.get_paginator("list_multipart_uploads").paginate(**self.common, Prefix=prefix)
            return [(upload["Key"], upload["UploadId"]) for page in pages for upload in page.get("Uploads", ())]

    def copy(self, key: str, to: str) -> None:
        source = {"Bucket": self.common["Bucket"], "Key": key}
        try:
            self._call("copy_object", Key=to, CopySource=source)
        except Refusal as error:
            if error.status != 400 or (found := self.head(key)).size <= _LARGEST_COPY:
                raise
            self._copy_in_parts(source, found, to)

    def _copy_in_parts(self, source: dict[str, str], found: ObjectInfo, to: str) -> None:
        upload = self._call("create_multipart_upload", Key=to)["UploadId"]

        def copy_part(start: int) -> Part:
            number = 1 + start // _COPIED_PART
            answer = self._call(
                "upload_part_copy",
                Key=to,
                UploadId=upload,
                PartNumber=number,
                CopySource=source,
                CopySourceIfMatch=found.version.decode(),
                CopySourceRange=f"bytes={start}-{min(start + _COPIED_PART, found.size) - 1}",
            )
            return {"PartNumber": number, "ETag": answer["CopyPartResult"]["ETag"]}

        try:
            parts = list(overlap.each(copy_part, range(0, found.size, _COPIED_PART)))
            self.complete_upload(to, upload, parts, ANY, "")
        except Refusal:
            self.abort_upload(to, upload)
            raise


def _connect() -> Any:
    session = botocore.session.Session()
    # Looking for credentials may ask a metadata server, so it is not done for one who wants none.
    is_anonymous = os.environ.get("AWS_NO_SIGN_REQUEST", "").lower() in ("1", "true", "yes")
    is_anonymous = is_anonymous or session.get_credentials() is None
    attempts = session.get_config_variable("max_attempts") or _ATTEMPTS
    mode = session.get_config_variable("retry_mode").replace("legacy", "standard")
    config = botocore.config.Config(
        signature_version=botocore.UNSIGNED if is_anonymous else None,
        retries={"mode": mode, "total_max_attempts": attempts},
        max_pool_connections=CONNECTIONS,
        read_timeout=TIMEOUT_SECONDS,
        response_checksum_validation="when_required",  # a range has none
    )
    client = session.create_client("s3", os.environ.get("AWS_REGION") or None, config=config)
    client.meta.events.register_last("before-call.s3", _send_body_at_once)
    return client


def _filled(room: memoryview, body: Any) -> memoryview:
    """From the standard library's response. urllib3's `readinto` copies, which costs a third of a load's time."""
    with body as response:
        count = getattr(response, "_original_response", response).readinto(room)
        if count < len(room):
            raise IncompleteReadError(actual_bytes=count, expected_bytes=len(room))
        response.read()  # which gives the connection back
    return room


def _send_body_at_once(params: dict[str, Any], **_: Any) -> None:
    """Waiting for "100 Continue" would cost each upload a second round trip."""
    params["headers"].pop("Expect", None)


def _version(described: dict[str, Any]) -> Version:
    """The ETag, in quotes, which some servers leave out of a listing."""
    return b'"%s"' % described["ETag"].strip('"').encode()


def _condition(expected: Version | None) -> dict[str, str]:
    if expected == ANY:
        return {}
    return {"IfNoneMatch": "*"} if expected is None else {"IfMatch": expected.decode()}
