"""A path in S3 or GCS as a folder, which is only a prefix that some keys share."""

from __future__ import annotations

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Self, TypeVar

from bridge.core.errors import DeniedError, StorageError
from bridge.storage import overlap
from bridge.storage.bucket_client import BucketClient, Listing, ObjectInfo, Refusal
from bridge.storage.location import Location, is_litter
from bridge.storage.remembered_answers import BucketAnswers, answers, is_remembering
from bridge.storage.urls import without_secrets
from bridge.storage.versions import Version

T = TypeVar("T")
R = TypeVar("R")
DENIED = (401, 403)
_BUSY = (429, 500, 502, 503, 504)
_KEYS_IN_A_PAGE = 1000


class BucketPrefix(Location):
    """The listings of a path. Within `unchanging`, each answers all the questions that it can."""

    remote = True

    @property
    def key(self) -> str:
        return self.url.partition("://")[2].partition("/")[2]

    @property
    def _folder_key(self) -> str:
        return f"{self.key}/".lstrip("/")

    @property
    def parent(self) -> Self:
        return type(self)(self.url.rpartition("/")[0], self.versions) if self.key else self

    def suffixed(self, suffix: str) -> Self:
        return type(self)(self.url + ("" if self.key else "/") + suffix, self.versions)

    @abstractmethod
    def _client(self) -> BucketClient: ...

    @contextmanager
    def _asking(self, action: str, *harmless: int) -> Iterator[None]:
        """An answer with a `harmless` status ends the block without an error. The cause may hold a password."""
        try:
            yield
        except Refusal as error:
            if error.status in harmless:
                return
            start = f"cannot {action} {self}: {without_secrets(str(error))[:300].rstrip('.')}"
            if error.status in DENIED:
                raise DeniedError(f"{start}. Access is denied: check the credentials and the bucket's policy") from None
            if error.status in _BUSY:
                raise StorageError(f"{start}. The service is busy or failing: try again later") from None
            raise StorageError(f"{start}. Check the bucket's name, the endpoint and the credentials") from None

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return list(overlap.each(function, items))

    def unchanging(self, anew: bool = True) -> AbstractContextManager[None]:
        return (BucketAnswers() if anew else answers()).remembered()

    def _list(self, prefix: str, deep: bool = False, most: int | None = None) -> Listing:
        with self._asking("list"):
            return self._client().list(prefix, deep, most)

    def _contents(self) -> Listing:
        listings = answers().listings
        if self.url not in listings:
            listings[self.url] = Listing() if self._is_no_folder() else self._list(self._folder_key)
        return listings[self.url]

    def _is_no_folder(self) -> bool:
        """As far as remembered listings tell."""
        above = self._siblings()
        return above is not None and self._folder_key not in above.folders

    def _siblings(self) -> Listing | None:
        """The listing of the folder above, if that is remembered."""
        if not self.key or not is_remembering():
            return None
        listed = answers().listings.get(self.parent.url)
        return Listing() if listed is None and self.parent._is_no_folder() else listed

    def is_dir(self) -> bool:
        return bool(self.names())

    def names(self, prefix: str = "") -> list[str]:
        is_worth_asking = prefix and self.url not in answers().listings
        found = self._list(self._folder_key + prefix) if is_worth_asking else self._contents()
        start = len(self._folder_key)
        names = {key[start:].partition("/")[0] for key in (*found.objects, *found.folders)} - {"", ".", ".."}
        return sorted(name for name in names if name.startswith(prefix) and not is_litter(name))

    def names_now(self) -> list[str]:
        with self.unchanging():
            names = self.names()
        if self.url in answers().listings and names != self.names():
            answers().forget()
        return names

    def _below(self, deep: Listing) -> dict[str, ObjectInfo]:
        below = {}
        for key, found in deep.objects.items():
            name = key.removeprefix(self._folder_key)
            if not key.endswith("/") and not any(map(is_litter, name.split("/"))):
                below[name] = found
        return below

    def files(self, prefix: str = "") -> dict[str, Version | None]:
        deep = None if prefix else answers().deep_listings.get(self.url)
        if deep is None:
            deep = self._list(self._folder_key + prefix, deep=True)
            if not prefix and is_remembering():
                self._remember(deep)
        return {name: found.version for name, found in self._below(deep).items()}

    def glance_below(self) -> None:
        """Lists all that is below, if that fits one page."""
        deep = self._list(self._folder_key, deep=True, most=_KEYS_IN_A_PAGE)
        if len(deep.objects) < _KEYS_IN_A_PAGE:
            self._remember(deep)

    def _remember(self, deep: Listing) -> None:
        """For every folder inside too, in place of older answers, so that all that is said of them agrees."""
        listings = defaultdict(Listing, {self.url: Listing()})
        deep_listings = defaultdict(Listing, {self.url: deep})
        for key, found in deep.objects.items():
            url = self.url
            folder_key = self._folder_key
            for name in key.removeprefix(folder_key).split("/")[:-1]:
                folder_key += f"{name}/"
                listings[url].folders.add(folder_key)
                url += f"/{name}"
                deep_listings[url].objects[key] = found
            listings[url].objects[key] = found
        answers().listings.update(listings)
        answers().deep_listings.update(deep_listings)
