"""The client of each bucket, which is made anew when its settings or credentials change."""

from __future__ import annotations

import os
import threading
from functools import lru_cache

from bridge.storage.bucket_client import BucketClient

_VARIABLES = ("AWS_", "GOOGLE_", "CLOUDSDK_", "STORAGE_EMULATOR_HOST")
_FILES = {
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CONFIG_FILE": "~/.aws/config",
    "GOOGLE_APPLICATION_CREDENTIALS": "~/.config/gcloud/application_default_credentials.json",
}
_locks: dict[int, threading.RLock] = {}  # by process, since a child may be forked while its parent holds one


def client_of(scheme: str, bucket: str) -> BucketClient:
    process = os.getpid()
    with _locks.setdefault(process, threading.RLock()):
        return _client(scheme, bucket, process, _settings())


def _settings() -> tuple[object, ...]:
    """Clients renew temporary credentials by themselves, but read variables and files only once."""
    settings: list[object] = [(name, os.environ.get(name)) for name in os.environ if name.startswith(_VARIABLES)]
    for variable, default in _FILES.items():
        try:
            found = os.stat(os.path.expanduser(os.environ.get(variable, default)))
        except OSError:
            continue
        settings.append((variable, found.st_mtime_ns, found.st_size, found.st_ino))
    return tuple(settings)


@lru_cache(maxsize=16)
def _client(scheme: str, bucket: str, process: int, settings: tuple[object, ...]) -> BucketClient:
    """The last two are only the cache's key. A forked child must not share its parent's connections."""
    if scheme == "s3":
        from bridge.storage.s3_client import S3Client

        return S3Client(bucket)
    from bridge.storage.gcs_client import GcsClient

    return GcsClient(bucket)
