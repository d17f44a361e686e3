"""From a path as a person typed it to a location."""

from __future__ import annotations

import os
import re

from bridge.core.errors import BridgeError, FormatError
from bridge.storage.local import LocalPath
from bridge.storage.location import Location

PathLike = str | os.PathLike[str]


def locate(path: PathLike) -> Location:
    if not isinstance(path, str | bytes | os.PathLike):
        raise BridgeError(f"expected a path, and got {type(path).__name__}")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise BridgeError(f"{text!r} is not a path")
    if found := re.match(r"(gs|s3):/+(?=[^/])", text):  # pathlib folds the two slashes into one
        from bridge.storage.bucket import BucketPath

        return BucketPath(f"{found[1]}://{text[found.end() :].rstrip('/')}")
    text = text.removeprefix("file://")
    if re.match(r"[a-zA-Z][\w+.-]*://", text):
        raise FormatError(f"{text}: only local paths, s3:// and gs:// can be opened. Download it first")
    text = os.path.expanduser(text)
    return LocalPath(os.path.realpath(text) if ".." in text.split("/") else os.path.abspath(text))
