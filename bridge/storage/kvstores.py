"""Connects TensorStore to a bucket."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from bridge.storage import bucket_clients

RETRIES = {"max_retries": 6, "initial_delay": "0.25s", "max_delay": "8s"}  # TensorStore's own go on for 15 minutes
REQUEST_SECONDS = 900
_changing_environment = threading.Lock()


def spec(scheme: str, bucket: str) -> dict[str, Any]:
    """TensorStore finds credentials by itself, but knows neither cloud's setting for another endpoint."""
    if scheme == "gs":
        return {"driver": "gcs", "bucket": bucket, "context": {"gcs_request_retries": RETRIES}}
    found: dict[str, Any] = {"driver": "s3", "bucket": bucket, "context": {"s3_request_retries": RETRIES}}
    found["aws_region"] = bucket_clients.s3_region(bucket)
    if endpoint := bucket_clients.s3_endpoint():
        found["endpoint"] = endpoint.rstrip("/")
    if os.environ.get("AWS_ACCESS_KEY_ID"):
        found["aws_credentials"] = {"type": "environment"}
    return found


def connected(scheme: str, bucket: str) -> Any:
    return _connect(json.dumps(spec(scheme, bucket)), os.environ.get("AWS_ACCESS_KEY_ID"))


@lru_cache(maxsize=64)
def _connect(spec_text: str, access_key: str | None) -> Any:
    """`access_key` is only part of the cache key: other credentials get another connection."""
    import tensorstore

    parsed = json.loads(spec_text)
    emulator = bucket_clients.gcs_emulator()
    if parsed["driver"] != "gcs" or not emulator:
        return tensorstore.KvStore.open(parsed).result()
    with _pointed_at(emulator):
        store = tensorstore.KvStore.open(parsed).result()
        store.read("-", byte_range=slice(0, 0)).result(timeout=REQUEST_SECONDS)
    return store


@contextmanager
def _pointed_at(emulator: str) -> Iterator[None]:
    """TensorStore takes these from the environment alone, at its first request, and then remembers them."""
    settings = {
        "TENSORSTORE_GCS_HTTP_URL": emulator,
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
