"""Transactions in a bucket, which has no locks and no renames. Any request may be delayed for any time."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from bridge.core import log
from bridge.core.errors import BridgeError, DeniedError, DestinationError, StorageError
from bridge.storage import bucket_upload, claims, commits, staging
from bridge.storage.bucket import BucketPath
from bridge.storage.bucket_client import ObjectInfo
from bridge.storage.claims import CLAIM, Claim
from bridge.storage.location import Location
from bridge.storage.remembered_answers import answers
from bridge.storage.task_files import Isolation, TaskFile
from bridge.storage.transaction import Content, FileTransaction, FolderTransaction
from bridge.storage.versions import ANY, Version

_UNGUARDED = "unguarded-"  # marks an object whose writer cannot abort the uploads of rivals


def _scratch_beside(destination: Location) -> BucketPath:
    return BucketPath(staging.scratch_beside(destination).url)


def _put(file: Location, content: Content, expected: Version | None, mark: str = "") -> bool:
    file = BucketPath(file.url)
    return file.complete(content, expected) if isinstance(content, str) else file.publish(content, expected, mark)


def _remove_all(folder: Location, objects: Collection[Location]) -> None:
    folder.each(lambda file: BucketPath(file.url).remove_version(ANY), objects)


def _together(place: Location, *requests: Callable[[], Any]) -> list[Any]:
    return place.each(lambda request: request(), requests)


def _uploads_in(folder: Location, prefix: str = "") -> list[tuple[str, str]]:
    """The unfinished ones, each as a path and a receipt. No listing shows them, but they are billed."""
    return BucketPath(folder.url).unfinished_uploads(prefix) or []


def _parts_for(file: Location) -> list[Location]:
    """Those in the staging folders of its writers, where a service keeps the parts of an upload as objects."""
    with suppress(DeniedError):
        paths = file.parent.files(file.name + staging.UNFINISHED)
        return [file.parent / path for path in paths if commits.is_staged(path)]
    return []


def _info_unless_denied(file: Location) -> ObjectInfo | None:
    with suppress(DeniedError):  # a bucket's policy may open one object alone
        return BucketPath(file.url).info()
    return None


def _abort_uploads_to(file: Location) -> None:
    """None that has begun can be completed afterwards."""
    uploads, parts = _together(file, lambda: _uploads_in(file.parent, file.name), lambda: _parts_for(file))
    try:
        file.each(BucketPath(file.url).discard, [receipt for name, receipt in uploads if name == file.name])
        _remove_all(file, parts)
    except DeniedError as error:
        raise DestinationError(
            f"another writer has begun to upload {file}, which would hide this checkpoint, and the bucket's policy "
            "does not let us abort that. Use another path, or have the unfinished upload removed"
        ) from error


def _discard_all(folder: Location, uploads: Collection[tuple[str, str]]) -> None:
    with suppress(BridgeError):
        folder.each(lambda upload: BucketPath(f"{folder}/{upload[0]}").discard(upload[1]), uploads)


def _clear_up(folder: Location, objects: Collection[Location], uploads: Collection[tuple[str, str]]) -> None:
    """After a commit, which stands even where the bucket's policy lets nothing be deleted."""
    try:
        _together(folder, lambda: _remove_all(folder, objects), lambda: _discard_all(folder, uploads))
    except StorageError as error:
        log.debug(f"leaving files that are no longer needed: {error}")


def discard_uploads(folder: Location, prefix: str = "") -> None:
    _discard_all(folder, _uploads_in(folder, prefix))


class BucketFiles(FileTransaction):
    """Completes the uploads of the data files, and then replaces the version of the file that it saw at first.

    So a writer that began before a commit can never follow it, and what it had written by then is safe to remove.
    The names of data files must never be used again, since a removal may land late.

    Two forms of a checkpoint commit by different objects, and no condition spans both. So the writer of the preferred
    form begins an upload, looks at the other form, and completes the upload. The other commits, aborts such uploads,
    and looks for the preferred form. In any order, one of them is stopped. Where the policy hides uploads from the
    other, it marks its commit, and the first takes back its own if it then finds that mark.
    """

    def task_file(self, target: Location, scratch: Location, is_scattered: bool) -> TaskFile:
        is_preferred_form = self.other is not None and not self.other.is_preferred
        return TaskFile(target, scratch, Isolation.OWN_UPLOAD, is_revocable=is_preferred_form)

    def _versions(self) -> list[Version | None]:
        files = [self.destination] if self.other is None else [self.destination, self.other.file]
        return self.destination.each(self._version_of, files)

    def _version_of(self, file: Location) -> Version | None:
        found = BucketPath(file.url).info() if file == self.destination else _info_unless_denied(file)
        return found.version if found else None

    @contextmanager
    def begun(self) -> Iterator[None]:
        self.seen = self._versions()
        self.may_have_committed = False
        self.scratch = _scratch_beside(self.destination)
        with self._blaming_a_rival(lambda: not self.may_have_committed and self._versions() != self.seen):
            with self.destination.unchanging():
                self.check()
            yield

    def commit(self, content: Content, data: Mapping[Location, Content], reserved: Collection[Location] = ()) -> None:
        folder = self.destination.parent
        contents = {self.destination: content, **data}
        own_uploads = [(file.name, receipt) for file, receipt in contents.items() if isinstance(receipt, str)]
        try:
            versions, old_data, old_parts, uploads, _ = self._look_around([file.name for file in contents])
        except BaseException:
            _discard_all(folder, own_uploads)
            raise
        is_ours = versions == self.seen and set(reserved) <= set(old_data)
        self.sees_uploads = uploads is not None
        mark = "" if self.sees_uploads else _UNGUARDED
        placed: list[Location] = []
        if is_ours:
            was_put = folder.each(lambda file: _put(file, data[file], None), data)
            placed = [file for file, is_there in zip(data, was_put, strict=True) if is_there]
        self.may_have_committed = is_ours and len(placed) == len(data)
        if not (self.may_have_committed and _put(self.destination, content, self.seen[0], mark)):
            _discard_all(folder, own_uploads)
            _remove_all(folder, placed)
            _remove_all(folder, reserved)
            raise self.superseded()
        if self.seen[0] is None:
            self._give_way_to_the_other_form(content)
            self._give_way_to_a_namesake([*placed, *reserved])
        spent = list(old_parts)
        if self._removed_other_form():
            spent += [file for file in old_data if file not in data and file not in reserved]
        log.debug(f"committed {self.destination}")
        _clear_up(folder, spent, [upload for upload in uploads or () if self._is_of_a_rival(upload[0], data)])

    def _is_of_a_rival(self, name: str, data: Collection[Location]) -> bool:
        """Whether an upload of that name, if it began before this commit, is for this destination and is not needed."""
        return name == self.destination.name or (self.is_data_file(name) and self.destination.parent / name not in data)

    def _look_around(self, names: list[str]) -> list[Any]:
        folder = self.destination.parent
        uploads = partial(BucketPath(folder.url).unfinished_uploads, os.path.commonprefix(names))  # noqa: RUF071
        parts = partial(_parts_for, self.destination)
        return _together(folder, self._versions, self.data_files, parts, uploads, self.check_name)

    def _give_way_to_the_other_form(self, content: Content) -> None:
        """Its writer may have reported success, if it had no way to stop this one."""
        if self.other is None or self.other.is_preferred or not isinstance(content, str):
            return
        rival = _info_unless_denied(self.other.file)
        if rival is None or rival.version == self.seen[1] or not (rival.write_id or "").startswith(_UNGUARDED):
            return
        file = BucketPath(self.destination.url)
        own = file.info()
        if own is not None and own.write_id == bucket_upload.write_id_of(content):
            try:
                file.remove_version(own.version)
            except DeniedError as error:
                raise DestinationError(
                    f"another writer finished {self.other.file} first, and {file} now hides that checkpoint. The "
                    f"bucket's policy does not let us take it back: delete {file}"
                ) from error
        raise self.superseded()

    def _give_way_to_a_namesake(self, data: Collection[Location]) -> None:
        """Each writer looks for other formats once it can be seen itself, so two cannot both miss each other."""
        try:
            self.check_name()
        except DestinationError:
            BucketPath(self.destination.url).remove_version(ANY)
            _remove_all(self.destination.parent, data)
            raise

    def _removed_other_form(self) -> bool:
        """False if a writer of the other form has got there meanwhile. Its data files are then in use."""
        if self.other is None:
            return True
        other = BucketPath(self.other.file.url)
        if self.other.is_preferred and self.sees_uploads:
            _abort_uploads_to(other)
        if self.seen[1] is not None:
            other.remove_version(self.seen[1])
        elif not self.other.is_preferred:
            return False  # there was none, so the data files are not of what this write replaced
        if self._version_of(other) is None:
            return True
        if self.other.is_preferred:
            raise self.superseded()
        return False


class BucketFolder(FolderTransaction):
    """Copies staged objects to their names, the marker last. A folder that has its marker is never written again.

    The writer that is to do so is the last to have signed the claim. It first removes the staging folders of those
    before it, dead or only slow, so that none of their copies can succeed any more.
    """

    def __init__(self, destination: Location, check: Callable[[], None], is_task_file: Callable[[str], bool]) -> None:
        super().__init__(BucketPath(destination.url), check)
        self.is_task_file = is_task_file
        self.sources: dict[str, Location] = {}  # by the path that each is to have
        self.may_have_committed = False

    @contextmanager
    def begun(self) -> Iterator[None]:
        with self._blaming_a_rival(self._is_taken), self.destination.unchanging():
            self.check()
        self.scratch = _scratch_beside(self.destination / "next")
        try:
            with self._blaming_a_rival(self._is_taken):
                yield
        except BaseException as error:
            if not isinstance(error, StorageError):  # or each further request would fail too, and slowly
                with suppress(BridgeError):
                    self._withdraw()
            raise

    def _is_taken(self) -> bool:
        try:
            with self.destination.unchanging(anew=False):
                self.check()
                self.check_name()
        except DestinationError:
            return not self.may_have_committed
        return False

    def _withdraw(self) -> None:
        self.scratch.remove()
        if not self.may_have_committed:
            own = self.destination.files(f"{commits.DATA_FOLDER}/{self.token}")
            _remove_all(self.destination, [self.destination / path for path in own])

    def file(self, path: str) -> Location:
        self.sources[path] = self.destination / path if self.is_task_file(path) else self.scratch / "whole" / path
        return self.sources[path]

    def make_dir(self, path: str) -> None:
        """A bucket has no empty folders."""

    def add(self, path: str, receipt: str) -> None:
        self.sources[path] = self.destination / path if self.is_task_file(path) else self.scratch / receipt

    def commit(self, marker: str, is_of_format: Callable[[str], bool] = lambda path: False) -> None:
        folder = self.destination
        before, uploads = _together(folder, folder.files, lambda: _uploads_in(folder))
        is_all_there = {f"{folder}/{path}" for path in before} >= {source.url for source in self.sources.values()}
        if marker in before or CLAIM in before or not is_all_there:
            raise self.superseded()
        to_copy = [path for path, source in self.sources.items() if source != folder / path]
        claim_file = BucketPath((folder / f"{marker}{CLAIM}").url)
        earlier = self._sign(claim_file, before.get(claim_file.name), to_copy)
        with folder.unchanging():
            _together(folder, folder.names, claim_file.head)  # at one time, what the checks would ask in turn
            earlier = self._with_other_formats(earlier, claim_file)
            if earlier.writers:
                folder.each(lambda name: (folder / name).remove(), earlier.writers)
                answers().forget()
            has_lost = (folder / marker).is_file() or self._is_taken()
        if has_lost:
            claim_file.remove_version(ANY)
            raise self.superseded()
        if not all(folder.each(self._copy, [path for path in to_copy if path != marker])):
            raise self.superseded()
        self.may_have_committed = True
        if not self._copy(marker):
            raise self.superseded()
        log.debug(f"committed {folder}")
        spent = {claim_file.name, *earlier.files}
        for path in before:
            if commits.is_staged(path) or self.is_task_file(path) or is_of_format(path):
                spent.add(path)
        uploads = [(path, at) for path, at in uploads if commits.is_staged(path) or self.is_task_file(path)]
        _clear_up(folder, [folder / path for path in spent - self.sources.keys()], uploads)

    def _sign(self, file: BucketPath, version: Version | None, paths: Collection[str]) -> Claim:
        """Adds this writer to the claim, and gives the claim as it was before."""
        earlier = Claim() if version is None else claims.read(file)
        if not file.publish(earlier.joined(paths, [self.scratch.name]).dumps(), version):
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


def remove_folder(folder: Location, markers: Collection[str]) -> None:
    """Under a claim, so that half of it is never taken for the whole, and is known for ours after a kill."""
    listed, _ = _together(folder, folder.files, lambda: discard_uploads(folder))
    paths = set(listed) - {CLAIM}
    (folder / CLAIM).write(Claim(frozenset(paths)).dumps())
    _remove_all(folder, [folder / path for path in paths if path.rpartition("/")[2] in markers])
    _remove_all(folder, [folder / path for path in paths if path.rpartition("/")[2] not in markers])
    (folder / CLAIM).remove()
