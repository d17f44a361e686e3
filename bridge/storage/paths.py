"""From a path as a person typed it to a location."""

from __future__ import annotations

import os
import re

from bridge.core.errors import BridgeError, FormatError
from bridge.core.lazy import require
from bridge.storage import system
from bridge.storage.local import LocalPath
from bridge.storage.location import Location

PathLike = str | os.PathLike[str]


def locate(path: PathLike) -> Location:
    if not isinstance(path, str | bytes | os.PathLike):
        raise BridgeError(f"expected a path, and got {type(path).__name__}")
    text = system.with_slashes(os.fsdecode(path))
    if not text or "\0" in text:
        raise BridgeError(f"{text!r} is not a path")
    if found := re.match(r"(gs|s3):/+(?=[^/])", text):  # pathlib folds the two slashes into one
        from bridge.storage.bucket import BucketPath

        require("tensorstore", "0.1.81", f"a path in {found[1]}://")  # the first that reads part of an object
        return BucketPath(f"{found[1]}://{text[found.end() :].rstrip('/')}")
    if text.startswith("file://"):
        text = text.removeprefix("file://")
        if os.path.splitdrive(text[1:])[0]:  # file:///C:/run
            text = text[1:]
    if re.match(r"[a-zA-Z][\w+.-]+://", text):  # one letter is a drive
        raise FormatError(f"{text}: only local paths, s3:// and gs:// can be opened. Download it first")
    text = os.path.expanduser(text)
    return LocalPath(system.with_slashes(os.path.realpath(text) if ".." in text.split("/") else os.path.abspath(text)))
