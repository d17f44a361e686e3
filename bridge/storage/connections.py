"""The client of each bucket, which is made anew when its settings or credentials change."""

from __future__ import annotations

import os
import threading

from bridge.storage import overlap
from bridge.storage.bucket_client import BucketClient

_VARIABLES = ("AWS_", "GOOGLE_", "CLOUDSDK_", "STORAGE_EMULATOR_HOST")
_FILES = {
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CONFIG_FILE": "~/.aws/config",
    "GOOGLE_APPLICATION_CREDENTIALS": "~/.config/gcloud/application_default_credentials.json",
}
Settings = tuple[object, ...]
_clients: dict[tuple[str, str], tuple[Settings, BucketClient]] = {}
_locks: dict[int, threading.Lock] = {}  # by process, since a child may be forked while its parent holds one


def client_of(scheme: str, bucket: str) -> BucketClient:
    """The caller's thread takes no lock, since a signal handler that saves may interrupt it."""
    settings = _settings()
    return _kept(scheme, bucket, settings) or overlap.result(overlap.start(lambda: _made(scheme, bucket, settings)))


def _kept(scheme: str, bucket: str, settings: Settings) -> BucketClient | None:
    kept = _clients.get((scheme, bucket))
    return kept[1] if kept and kept[0] == settings else None


def _made(scheme: str, bucket: str, settings: Settings) -> BucketClient:
    with _locks.setdefault(os.getpid(), threading.Lock()):
        client = _kept(scheme, bucket, settings) or _new_client(scheme, bucket)
        _clients[scheme, bucket] = (settings, client)
        return client


def _settings() -> Settings:
    """Clients renew temporary credentials by themselves, but read variables and files only once."""
    settings: list[object] = [os.getpid()]  # a forked child must not share its parent's connections
    settings += [(name, os.environ.get(name)) for name in os.environ if name.startswith(_VARIABLES)]
    for variable, default in _FILES.items():
        try:
            found = os.stat(os.path.expanduser(os.environ.get(variable, default)))
        except OSError:
            continue
        settings.append((variable, found.st_mtime_ns, found.st_size, found.st_ino))
    return tuple(settings)


def _new_client(scheme: str, bucket: str) -> BucketClient:
    if scheme == "s3":
        from bridge.storage.s3_client import S3Client

        return S3Client(bucket)
    from bridge.storage.gcs_client import GcsClient

    return GcsClient(bucket)
