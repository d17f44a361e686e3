"""Warnings that point at the user's own line, however deep in this package, or on whichever thread, they arise."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple, ParamSpec, TypeVar

from bridge.core.errors import BridgeWarning, plain

P = ParamSpec("P")
T = TypeVar("T")

# The standard modules are those whose frames can lie between ours.
_NOT_THE_CALLER = ("bridge", "contextlib", "functools", "dataclasses", "collections", "_collections_abc")


class _Site(NamedTuple):
    file: str
    line: int
    namespace: dict[str, Any]


_started_from: ContextVar[_Site | None] = ContextVar("started_from", default=None)


def warn(message: str, rows: str = "") -> None:
    """As in an error, the message is kept to one line of plain text, and `rows` follow it."""
    message = plain(message) + rows
    site = _caller()
    seen = site.namespace.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, BridgeWarning, site.file, site.line, site.namespace.get("__name__", "?"), seen)


def for_the_caller(work: Callable[P, T]) -> Callable[P, T]:
    """Wraps work for another thread, whose own stack will not show who asked for it."""
    site = _caller()

    def run(*arguments: P.args, **keywords: P.kwargs) -> T:
        token = _started_from.set(site)
        try:
            return work(*arguments, **keywords)
        finally:
            _started_from.reset(token)

    return run


def _caller() -> _Site:
    if site := _started_from.get():
        return site
    frame = sys._getframe()
    while frame.f_back and _package_of(frame) in _NOT_THE_CALLER:
        frame = frame.f_back
    return _Site(frame.f_code.co_filename, frame.f_lineno, frame.f_globals)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
