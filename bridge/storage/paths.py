"""From a path as a person typed it to a location."""

from __future__ import annotations

import os
import re

from bridge.core.errors import BridgeError, FormatError
from bridge.storage import system, urls
from bridge.storage.local import LocalPath
from bridge.storage.location import Location

PathLike = str | os.PathLike[str]
# pathlib folds a URL's two slashes into one. A scheme of one letter is a drive.
_SCHEME = re.compile(r"(gs|s3|file|https?|ftp):/+|\s*[a-zA-Z][\w+.:-]+://")
_BUCKET_NAME = re.compile(r"[\w.-]+(/|$)")
_SIGNED = re.compile(r"\?(.*&)?([\w-]*(signature|token|secret|password|credential)\w*|sig)=", re.IGNORECASE)


def locate(path: PathLike) -> Location:
    if not isinstance(path, str | bytes | os.PathLike):
        raise BridgeError(f"expected a path, and got {type(path).__name__}")
    text = system.with_slashes(os.fsdecode(path))
    if scheme := _SCHEME.match(text):
        rest = text[scheme.end() :]
        if scheme[1] in ("gs", "s3"):
            return _in_bucket(f"{scheme[1]}://", rest)
        if scheme[1] != "file":
            shown = urls.shown(scheme[0], rest)
            raise FormatError(f"{shown}: only local paths, s3:// and gs:// can be opened. Download it first")
        text = _path_of_file_url(scheme[0], rest)
    if not text or "\0" in text:
        raise BridgeError(f"{text!r} is not a path")
    text = os.path.expanduser(text)
    return LocalPath(system.with_slashes(os.path.realpath(text) if ".." in text.split("/") else os.path.abspath(text)))


def _in_bucket(scheme: str, rest: str) -> Location:
    from bridge.storage.bucket import BucketPath

    if not _BUCKET_NAME.match(rest) or _SIGNED.search(rest) or "\0" in rest:
        raise FormatError(
            f"{urls.shown(scheme, rest)} is not of the form {scheme}BUCKET/KEY. "
            "Credentials are taken from the environment or a profile, and never from a path"
        )
    return BucketPath(scheme + rest.rstrip("/"))


def _path_of_file_url(scheme: str, rest: str) -> str:
    from urllib.parse import unquote

    host, _, below_host = rest.partition("/")
    if scheme != "file://" or os.path.splitdrive(host)[0]:  # no host: file:///run, file:///C:/run or file://C:/run
        path = rest if os.path.splitdrive(rest)[0] else f"/{rest}"
    elif host.lower() == "localhost":
        return _path_of_file_url("file:///", below_host)
    elif host in (".", "..", "~"):
        path = rest
    elif os.path.splitdrive(f"//{rest}")[0] and "@" not in host:  # a share, on Windows
        path = f"//{rest}"
    else:
        raise FormatError(f"{urls.shown(scheme, rest)} names another host. Give a plain path, or file:///FULL/PATH")
    return unquote(path, errors="surrogateescape")
