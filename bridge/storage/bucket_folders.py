"""The commit and the removal of a folder in a bucket. Any request may be delayed for any time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial

from bridge.core import log
from bridge.core.errors import BridgeError, DestinationError, StorageError
from bridge.storage import claims, commits, overlap, staging
from bridge.storage.bucket import BucketPath
from bridge.storage.bucket_litter import clear_up, discard_uploads, remove_all, uploads_in
from bridge.storage.claims import CLAIM, Claim
from bridge.storage.location import Location
from bridge.storage.overlap import together
from bridge.storage.remembered_answers import answers
from bridge.storage.transaction import FolderTransaction
from bridge.storage.versions import ANY


class BucketFolder(FolderTransaction):
    """Copies staged objects to their names, the marker last. A folder that has its marker is never written again.

    The writer that is to do so is the last to have signed the claim. It first removes the staging folders of those
    before it, dead or only slow, so that none of their copies can succeed any more. For that their staging must be
    complete, so a writer goes on only if it is still the last to have signed once its own is.
    """

    def __init__(self, destination: Location, check: Callable[[], None], is_task_file: Callable[[str], bool]) -> None:
        super().__init__(BucketPath(destination.url), check)
        self.is_task_file = is_task_file
        self.sources: dict[str, Location] = {}  # by the path that each is to have
        self.unsent: dict[Location, bytes] = {}
        self.may_have_committed = False
        self.clearing: Future[None] | None = None

    @contextmanager
    def begun(self) -> Iterator[None]:
        with self._blaming_a_rival(self._is_taken_now), self.destination.unchanging(anew=False):
            self.check()
        self.scratch = BucketPath(staging.scratch_beside(self.destination / "next").url)
        try:
            with self._blaming_a_rival(self._is_taken_now):
                yield
        except BaseException as error:
            if not isinstance(error, StorageError):  # or each further request would fail too, and slowly
                with suppress(BridgeError):
                    self._withdraw()
            raise
        if self.clearing is not None:
            overlap.result(self.clearing)

    def _is_taken_now(self) -> bool:
        with self.destination.unchanging():
            return self._is_taken()

    def _is_taken(self) -> bool:
        try:
            self.check()
            self.check_name()
        except DestinationError:
            return not self.may_have_committed
        return False

    def _withdraw(self) -> None:
        self.scratch.remove()
        if not self.may_have_committed:
            own = self.destination.files(f"{commits.DATA_FOLDER}/{self.token}")
            remove_all(self.destination, [self.destination / path for path in own])

    def file(self, path: str) -> Location:
        self.sources[path] = self.destination / path if self.is_task_file(path) else self.scratch / "whole" / path
        return self.sources[path]

    def make_dir(self, path: str) -> None:
        """A bucket has no empty folders."""

    def add(self, path: str, receipt: str) -> None:
        self.sources[path] = self.destination / path if self.is_task_file(path) else self.scratch / receipt

    def write(self, files: Mapping[str, bytes]) -> None:
        """They are sent while the claim is signed."""
        for path, data in files.items():
            self.unsent[self.file(path)] = data

    def commit(self, marker: str, is_of_format: Callable[[str], bool] = lambda path: False) -> None:
        folder = self.destination
        to_copy = [path for path, source in self.sources.items() if source != folder / path]
        claim_file = BucketPath((folder / f"{marker}{CLAIM}").url)
        stage = partial(folder.each, lambda file: file.write(self.unsent[file]), self.unsent)
        sign = partial(self._sign, claim_file, to_copy)
        _, uploads, earlier = together(folder, stage, partial(uploads_in, folder), sign)
        with folder.unchanging():
            before, _, _ = together(folder, folder.files, claim_file.head, self.look_ahead)
            is_our_turn = self._is_all_in(before) and claims.read(claim_file) == self._signed(earlier, to_copy)
            if is_our_turn and marker not in before and CLAIM not in before:
                earlier = self._with_other_formats(earlier, claim_file)
                self._stop(earlier.writers)
            has_lost = CLAIM in before or (folder / marker).is_file() or self._is_taken()
        if has_lost:
            claim_file.remove_version(ANY)
        if has_lost or not is_our_turn:
            raise self.superseded()
        if not all(folder.each(self._copy, [path for path in to_copy if path != marker])):
            raise self.superseded()
        self.may_have_committed = True
        if not self._copy(marker):
            raise self.superseded()
        log.debug(f"committed {folder}")
        spent = {claim_file.name, *earlier.files}
        spent.update(path for path in before if self._is_of_a_writer(path) or is_of_format(path))
        files = [folder / path for path in spent - self.sources.keys()]
        uploads = [(path, receipt) for path, receipt in uploads if self._is_of_a_writer(path)]
        self.clearing = overlap.start(partial(clear_up, folder, files, uploads))

    def _is_of_a_writer(self, path: str) -> bool:
        return commits.is_staged(path) or self.is_task_file(path)

    def _is_all_in(self, paths: Collection[str]) -> bool:
        urls = {f"{self.destination}/{path}" for path in paths}
        return all(source.url in urls for source in self.sources.values())

    def _stop(self, writers: Collection[str]) -> None:
        """They may have got further until then, so the folder is looked at again."""
        if writers:
            self.destination.each(lambda name: (self.destination / name).remove(), writers)
            answers().forget()

    def _signed(self, earlier: Claim, paths: Collection[str]) -> Claim:
        return earlier.joined(paths, [self.scratch.name])

    def _sign(self, file: BucketPath, paths: Collection[str]) -> Claim:
        """Adds this writer to the claim, and gives the claim as it was before."""
        if file.publish(self._signed(Claim(), paths).dumps(), None):
            return Claim()
        version = file.version()
        earlier = claims.read(file)
        if not file.publish(self._signed(earlier, paths).dumps(), version):
            raise self.superseded()
        return earlier

    def _with_other_formats(self, earlier: Claim, own: Location) -> Claim:
        """Their claims have other names. They are read after ours is signed, so two cannot both miss each other."""
        for name in claims.in_force(self.destination.names()):
            if name != own.name:
                other = claims.read(self.destination / name)
                earlier = earlier.joined([name, *other.files], other.writers)
        return earlier

    def _copy(self, path: str) -> bool:
        return BucketPath(self.sources[path].url).copy_to(self.destination / path)


def claim_for_removal(folder: Location) -> None:
    """So that half of it is never taken for the whole, and is known for ours after a kill."""
    (folder / CLAIM).write(Claim(frozenset(folder.files()) - {CLAIM}).dumps())


def remove_claimed(folder: Location, markers: Collection[str]) -> None:
    """Within the same `unchanging` as the claim, so that it takes the files that were claimed."""
    files = [folder / path for path in folder.files() if path != CLAIM]
    first = [file for file in files if file.name in markers]
    together(folder, lambda: remove_all(folder, first), lambda: discard_uploads(folder))
    remove_all(folder, [file for file in files if file.name not in markers])
    remove_all(folder, [folder / CLAIM])
