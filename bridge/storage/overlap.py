"""Requests that are in flight together, each on a thread that nobody need wait for after an error or Ctrl-C."""

from __future__ import annotations

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

from bridge.core.cancellation import stop_if_asked
from bridge.core.errors import DeniedError
from bridge.core.user_warnings import for_the_caller
from bridge.storage.location import Location

T = TypeVar("T")
R = TypeVar("R")
IN_FLIGHT = 32  # a request mostly waits, so this owes nothing to the number of cores
POLL_SECONDS = 0.1


def start(request: Callable[[], R]) -> Future[R]:
    """Not on a pool, which refuses work while the interpreter exits, and makes it wait for a stuck request."""
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(request())
        except BaseException as error:
            future.set_exception(error)

    in_context = partial(contextvars.copy_context().run, for_the_caller(run))
    try:
        threading.Thread(target=in_context, name="bridge-request", daemon=True).start()
    except RuntimeError:  # from Python 3.12 on, no thread starts once the interpreter is exiting
        run()
    return future


def result(future: Future[R]) -> R:
    """Waits for a request, unless the work that wants it is stopped."""
    while not future.done():
        stop_if_asked()
        wait([future], POLL_SECONDS)
    return future.result()


def each(request: Callable[[T], R], items: Iterable[T], at_once: int = IN_FLIGHT) -> Iterator[R]:
    """The results, in the order of the items."""
    started: deque[Future[R]] = deque()
    for item in items:
        if len(started) == at_once:
            yield result(started.popleft())
        started.append(start(partial(request, item)))
    while started:
        yield result(started.popleft())


def together(place: Location, *requests: Callable[[], Any]) -> list[Any]:
    return place.each(lambda request: request(), requests)


def ask_ahead(place: Location, *questions: Callable[[], object]) -> None:
    """Asks a bucket at one time what would be asked in turn. Within `unchanging`, the answers are remembered."""

    def ask(question: Callable[[], object]) -> None:
        with suppress(DeniedError):
            question()

    if place.remote:
        place.each(ask, questions)


def meanwhile(place: Location, work: Callable[[], R]) -> Callable[[], R]:
    """A function that gives the work's result. In a bucket the work starts now, and otherwise at the first call."""
    return partial(result, start(work)) if place.remote else cache(work)
