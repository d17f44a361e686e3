"""What a bucket has said within `Location.unchanging`, so that nothing is asked twice while a checkpoint is found."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from bridge.storage.bucket_client import Download, Listing, ObjectInfo
from bridge.storage.pages import Pages


@dataclass
class BucketAnswers:
    """Answers by URL, where None stands for an object that is not there. Pages are kept by version."""

    listings: dict[str, Listing] = field(default_factory=dict)
    deep_listings: dict[str, Listing] = field(default_factory=dict)
    objects: dict[str, ObjectInfo | None] = field(default_factory=dict)
    starts: dict[str, Download | None] = field(default_factory=dict)
    pages: Pages = field(default_factory=Pages)

    @contextmanager
    def remembered(self) -> Iterator[None]:
        token = _remembered.set(self)
        try:
            yield
        finally:
            _remembered.reset(token)

    def forget(self) -> None:
        self.listings.clear()
        self.deep_listings.clear()
        self.objects.clear()
        self.starts.clear()


_remembered: ContextVar[BucketAnswers | None] = ContextVar("remembered", default=None)


def is_remembering() -> bool:
    return _remembered.get() is not None


def answers() -> BucketAnswers:
    """Outside `unchanging`, an empty record that is not kept."""
    return _remembered.get() or BucketAnswers()
