"""Transactions on a file system. Writers take turns through a lock, and commit by renaming."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

from bridge.core import log
from bridge.core.errors import BridgeError, StorageError
from bridge.storage import claims, commits, folder_moves, permissions, staging, system
from bridge.storage.local import LocalPath
from bridge.storage.location import Location
from bridge.storage.locks import locked
from bridge.storage.transaction import Content, FileTransaction, FolderTransaction, Transaction

_committing: dict[tuple[int, str], Location] = {}  # by thread and destination, the staging folder of each commit


@contextmanager
def _turn(transaction: Transaction, place: Location, scratch: Location) -> Iterator[None]:
    """The sole right to change `place`. Every change made within must be a move into or out of `scratch`.

    A signal's handler gets past the locks of the commit that it interrupts. It then removes that commit's staging
    folder, so that no further change of its can succeed.
    """
    key = (threading.get_ident(), place.resolved().url)
    with locked(place.parent), ExitStack() as held:
        if place.is_dir():
            held.enter_context(locked(place))
        if key in _committing:
            _committing[key].remove()
        _committing[key] = scratch
        try:
            staging.check_intact(scratch)
            yield
        except StorageError as error:
            if _committing.get(key) != scratch:
                raise transaction.superseded() from error
            raise
        finally:
            _committing.pop(key, None)


class _Stamps:
    """How some files stood at one time."""

    def __init__(self, files: Callable[[], Mapping[str, Location]]) -> None:
        self.files = files
        self.first = self._now(to_keep=True)

    def _now(self, to_keep: bool) -> dict[str, str]:
        stamps = {name: LocalPath(file.url).stamp(to_keep) for name, file in self.files().items()}
        return {name: stamp for name, stamp in stamps.items() if stamp}

    def have_changed(self) -> bool:
        """If they have only been removed, there is no checkpoint that a commit could undo."""
        now = self._now(to_keep=False)
        if not now:
            return False
        return now.keys() != self.first.keys() or not all(now[name].startswith(self.first[name]) for name in now)


class LocalFiles(FileTransaction):
    """Renames the data files into place, and then the file that commits them."""

    scratch: LocalPath

    def _watched(self) -> dict[str, Location]:
        files = [self.destination] if self.other is None else [self.destination, self.other.file]
        return {file.name: file for file in files}

    @property
    def _namesake(self) -> Location:
        """What temporary files are named after: the checkpoint's own name, whichever form it has."""
        return LocalPath(min(self._watched().values()).url.removesuffix(".index"))

    @property
    def _journal(self) -> Location:
        return self._namesake.suffixed(f"{staging.UNFINISHED}-journal")

    def leftovers(self) -> Collection[str]:
        return claims.read(self._journal).files

    @contextmanager
    def begun(self) -> Iterator[None]:
        self.stamps = _Stamps(self._watched)
        with self._blaming_a_rival(self.stamps.have_changed):
            self.check()
        with staging.staging(self._namesake, [*self._watched().values(), *self.data_files()]) as self.scratch:
            yield

    def commit(self, content: Content, data: Mapping[Location, Content], reserved: Collection[Location] = ()) -> None:
        staged = {target: self._staged(part) for target, part in data.items()}
        last = self._staged(content)
        with _turn(self, self.destination, self.scratch):
            self.check()
            self.check_name()
            if self.stamps.have_changed():
                raise self.superseded()
            old_data = self.data_files()
            permissions.copy([*self._watched().values(), *old_data], [last, *staged.values()])
            if self.other is not None and (data or old_data):
                names = frozenset(file.name for file in (*data, *old_data))
                journal = self._staged(claims.Claim(names).dumps())
                permissions.copy([last], [journal])
                journal.rename(self._journal)
            self._rename_all(staged, last, is_journal_needed=bool(old_data))
            if self.other is not None and self.other.file.is_file():
                self._take_away([self.other.file])
                LocalPath(self.destination.parent.url).sync()
            log.debug(f"committed {self.destination}")
            self._take_away([file for file in old_data if file not in data])
            self._take_away([self._journal])

    def _rename_all(self, staged: Mapping[Location, LocalPath], last: LocalPath, is_journal_needed: bool) -> None:
        """If that fails, the data files are taken away again."""
        folder = LocalPath(self.destination.parent.url)
        try:
            for target, file in staged.items():
                file.rename(target)
            if staged:
                folder.sync()
            last.rename(self.destination)
        except BaseException:
            with suppress(BridgeError):
                if last.is_file():
                    self._take_away([target for target, file in staged.items() if not file.is_file()])
                    if not is_journal_needed:
                        self._take_away([self._journal])
            raise
        folder.sync()

    def _staged(self, content: Content) -> LocalPath:
        if isinstance(content, str):
            return self.scratch / content
        file = self.scratch / os.urandom(12).hex()
        file.write(content)
        return file

    def _take_away(self, files: Collection[Location]) -> None:
        for file in files:
            if file.is_file():
                folder_moves.take_away(LocalPath(file.url), self.scratch)


class LocalFolder(FolderTransaction):
    """Swaps a staged folder in, or else fills the destination in place.

    With `item`, the folder is a step that holds that one item. `join` may then add the staged item to a step that
    another writer has made meanwhile, and says whether it did.
    """

    scratch: LocalPath

    def __init__(
        self,
        destination: Location,
        check: Callable[[], None],
        item: str = "",
        join: Callable[[LocalPath, LocalPath], bool] = lambda staged, scratch: False,
    ) -> None:
        super().__init__(destination, check)
        self.item = item
        self.join = join

    @property
    def _new(self) -> LocalPath:
        return self.scratch / "whole"

    def _watched(self) -> dict[str, Location]:
        folder = commits.standing_for(self.place)
        if self.item:
            folder = commits.standing_for(folder / self.item)
        return {name: folder / name for name in commits.contents(folder)}

    @contextmanager
    def begun(self) -> Iterator[None]:
        self.place = place = LocalPath(self.destination.resolved().url)
        self._recover(place.parent)  # a step, if this is an item of one
        self._recover(place)
        self.stamps = _Stamps(self._watched)
        with self._blaming_a_rival(self.stamps.have_changed):
            self.check()
        self.must_stay = _must_stay(place)
        if self.must_stay:
            with suppress(BridgeError), locked(place.parent):  # the parent need not be ours to change
                staging.clear_abandoned(place)
        beside = place / "next" if self.must_stay else place
        with staging.staging(beside, [place, *_files_in(place)]) as self.scratch:
            self._new.make_dir()
            yield

    def _recover(self, folder: LocalPath) -> None:
        if (folder / commits.ARRIVING).is_dir() or (folder / claims.CLAIM).is_file():
            with staging.staging(folder / "next") as scratch, _turn(self, folder, scratch):
                folder_moves.settle(folder, scratch)

    def file(self, path: str) -> LocalPath:
        staging.check_intact(self.scratch)
        (self._new / path).parent.make_dir()
        return self._new / path

    def make_dir(self, path: str) -> None:
        (self._new / path).make_dir()

    def add(self, path: str, receipt: str) -> None:
        (self.scratch / receipt).rename(self.file(path))

    def commit(self, marker: str, is_of_format: Callable[[str], bool] = lambda path: False) -> None:
        place, new = self.place, self._new
        for inner in (new, *_folders_in(new)):
            inner.sync()
        with _turn(self, place, self.scratch):
            has_changed = self.stamps.have_changed()
            folder_moves.settle(place, self.scratch)
            self.check()
            self.check_name()
            if has_changed:
                raise self.superseded()
            permissions.copy(_files_in(place), _files_in(new))
            permissions.copy(_folders_in(place), _folders_in(new))
            if not self.join(new, self.scratch):
                folder_moves.replace(new, place, self.scratch, self.must_stay)
        log.debug(f"committed {self.destination}")


def _must_stay(folder: LocalPath) -> bool:
    """Whether a folder is filled in place. Somebody made an empty one for the purpose, and may have it open."""
    if not folder.is_dir():
        return False
    is_in_use = os.path.ismount(folder.url) or any(map(staging.is_scratch, folder.names()))
    with suppress(FileNotFoundError):
        is_in_use = is_in_use or os.path.samefile(folder.url, os.curdir)
    return is_in_use or not commits.contents(folder) or not system.can_move(folder.url)


def _files_in(folder: LocalPath) -> list[LocalPath]:
    return [LocalPath(f"{folder}/{path}") for path in folder.files() if not commits.is_bookkeeping(path)]


def _folders_in(folder: LocalPath) -> list[LocalPath]:
    found = []
    for name in commits.contents(folder):
        found += [LocalPath(inner) for inner, _, _ in os.walk(f"{folder}/{name}")]
    return found
