"""Lists a bucket through its cloud's own client. TensorStore can only list every key below a folder, and no sizes."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

from bridge.storage.versions import Version

ATTEMPTS = 7
_SECONDS = 60
_GCS = "https://storage.googleapis.com"
_DENIED = (401, 403)


class Listed(NamedTuple):
    size: int
    modified: float
    version: Version  # as it stands inside the generation that TensorStore gives for a read


@dataclass
class Listing:
    objects: dict[str, Listed] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)  # each ends with a slash


class Refusal(Exception):
    def __init__(self, cause: object, status: int | None = None) -> None:
        super().__init__(cause)
        self.is_denial = status in _DENIED


def listing(scheme: str, bucket: str, prefix: str, deep: bool) -> Listing:
    """The keys that start with `prefix`. Unless `deep`, those in a further folder are given as that folder."""
    return (_in_s3 if scheme == "s3" else _in_gcs)(bucket, prefix, "" if deep else "/")


def s3_endpoint() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")


def s3_region(bucket: str) -> str:
    """The bucket's own region, which need not be the one that the environment names."""
    return _s3_region(bucket, *_s3_settings())


def _s3_settings() -> tuple[str | None, str, str | None]:
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    return s3_endpoint(), region, os.environ.get("AWS_ACCESS_KEY_ID")


@lru_cache(maxsize=64)
def _s3_client(endpoint: str | None, region: str, access_key: str | None) -> Any:
    """`access_key` is only part of the cache key: other credentials get another client."""
    import botocore.config
    import botocore.session

    session = botocore.session.Session()
    config = botocore.config.Config(
        signature_version=None if session.get_credentials() else botocore.UNSIGNED,  # a public bucket needs none
        retries={"mode": "standard", "total_max_attempts": ATTEMPTS},
    )
    return session.create_client("s3", region, endpoint_url=endpoint, config=config)


@lru_cache(maxsize=64)
def _s3_region(bucket: str, endpoint: str | None, configured: str, access_key: str | None) -> str:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        answer = _s3_client(endpoint, configured, access_key).head_bucket(Bucket=bucket)
    except ClientError as error:
        answer = error.response  # a refusal names the region too
    except (BotoCoreError, ValueError) as error:
        raise Refusal(error) from error
    return str(answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region") or configured)


def _in_s3(bucket: str, prefix: str, delimiter: str) -> Listing:
    from botocore.exceptions import BotoCoreError, ClientError

    endpoint, _, access_key = _s3_settings()
    pages = _s3_client(endpoint, s3_region(bucket), access_key).get_paginator("list_objects_v2")
    found = Listing()
    try:
        for page in pages.paginate(Bucket=bucket, Prefix=prefix, **({"Delimiter": delimiter} if delimiter else {})):
            found.folders.update(folder["Prefix"] for folder in page.get("CommonPrefixes", ()))
            for item in page.get("Contents", ()):
                version = item.get("ETag", "").strip('"').encode()
                found.objects[item["Key"]] = Listed(item["Size"], item["LastModified"].timestamp(), version)
    except ClientError as error:
        raise Refusal(error, error.response["ResponseMetadata"]["HTTPStatusCode"]) from error
    except BotoCoreError as error:
        raise Refusal(error) from error
    return found


def gcs_emulator() -> str | None:
    host = os.environ.get("STORAGE_EMULATOR_HOST")
    return f"http://{host}" if host and "://" not in host else host


@lru_cache(maxsize=4)
def _gcs_session(emulator: str | None) -> Any:
    import google.auth
    import requests
    from google.auth.exceptions import DefaultCredentialsError
    from google.auth.transport.requests import AuthorizedSession

    session = requests.Session()  # without credentials: for an emulator, or a public bucket
    if not emulator:
        with suppress(DefaultCredentialsError):
            session = AuthorizedSession(google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])[0])
    retries = requests.adapters.Retry(
        ATTEMPTS - 1, backoff_factor=0.25, status_forcelist=(408, 429, 500, 502, 503, 504)
    )
    session.mount(emulator or _GCS, requests.adapters.HTTPAdapter(max_retries=retries))
    return session


def _in_gcs(bucket: str, prefix: str, delimiter: str) -> Listing:
    found = Listing()
    for page in _gcs_pages(bucket, {"prefix": prefix, "delimiter": delimiter or None}):
        found.folders.update(page.get("prefixes", ()))
        for item in page.get("items", ()):
            modified = datetime.fromisoformat(item["updated"]).timestamp()
            found.objects[item["name"]] = Listed(
                int(item["size"]), modified, int(item["generation"]).to_bytes(8, "little")
            )
    return found


def _gcs_pages(bucket: str, query: dict[str, str | None]) -> Iterator[dict[str, Any]]:
    import requests
    from google.auth.exceptions import GoogleAuthError

    emulator = gcs_emulator()
    url, token = f"{emulator or _GCS}/storage/v1/b/{bucket}/o", None
    while True:
        try:
            answer = _gcs_session(emulator).get(url, params=query | {"pageToken": token}, timeout=_SECONDS)
            if not answer.ok:
                raise Refusal(f"{answer.status_code} {answer.reason}", answer.status_code)
            page = answer.json()
        except (requests.RequestException, GoogleAuthError) as error:
            raise Refusal(error) from error
        yield page
        if not (token := page.get("nextPageToken")):
            return
