"""The commit of a file in a bucket, which has no locks and no renames. Any request may be delayed for any time."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from bridge.core import log
from bridge.core.errors import DeniedError, DestinationError
from bridge.storage import bucket_upload, commits, staging
from bridge.storage.bucket import BucketPath
from bridge.storage.bucket_litter import clear_up, discard_all, remove_all, uploads_in
from bridge.storage.location import Location
from bridge.storage.overlap import together
from bridge.storage.remembered_answers import answers
from bridge.storage.task_files import Isolation, TaskFile
from bridge.storage.transaction import Content, FileTransaction
from bridge.storage.versions import ANY, Version

_UNGUARDED = "unguarded-"  # marks an object whose writer cannot abort the uploads of rivals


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
        try:
            return BucketPath(file.url).version()
        except DeniedError:
            if file == self.destination:
                raise
            return None  # a bucket's policy may open one object alone

    @contextmanager
    def begun(self) -> Iterator[None]:
        known = answers()
        with known.remembered():
            self.seen = self._versions()
        self.may_have_committed = False
        self.scratch = BucketPath(staging.scratch_beside(self.destination).url)
        with self._blaming_a_rival(self._has_lost):
            with known.remembered():
                self.check()
            yield

    def _has_lost(self) -> bool:
        with self.destination.unchanging():
            return not self.may_have_committed and self._versions() != self.seen

    def commit(self, content: Content, data: Mapping[Location, Content], reserved: Collection[Location] = ()) -> None:
        folder = self.destination.parent
        contents = {self.destination: content, **data}
        own_uploads = [(file.name, receipt) for file, receipt in contents.items() if isinstance(receipt, str)]
        try:
            versions, old_data, old_parts, uploads, _ = self._look_around([file.name for file in contents])
        except BaseException:
            discard_all(folder, own_uploads)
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
            discard_all(folder, own_uploads)
            remove_all(folder, placed)
            remove_all(folder, reserved)
            raise self.superseded()
        if self.seen[0] is None:
            self._give_way_to_the_other_form(content)
            self._give_way_to_a_namesake([*placed, *reserved])
        spent = list(old_parts)
        if self._removed_other_form():
            spent += [file for file in old_data if file not in data and file not in reserved]
        log.debug(f"committed {self.destination}")
        clear_up(folder, spent, [upload for upload in uploads or () if self._is_of_a_rival(upload[0], data)])

    def _is_of_a_rival(self, name: str, data: Collection[Location]) -> bool:
        """Whether an upload of that name, if it began before this commit, is for this destination and is not needed."""
        return name == self.destination.name or (self.is_data_file(name) and self.destination.parent / name not in data)

    def _look_around(self, names: list[str]) -> list[Any]:
        folder = self.destination.parent
        uploads = partial(BucketPath(folder.url).unfinished_uploads, os.path.commonprefix(names))  # noqa: RUF071
        parts = partial(_parts_for, self.destination)
        return together(folder, self._versions, self.data_files, parts, uploads, self.check_name)

    def _give_way_to_the_other_form(self, content: Content) -> None:
        """Its writer may have reported success, if it had no way to stop this one."""
        if self.other is None or self.other.is_preferred or not isinstance(content, str):
            return
        rival = None
        with suppress(DeniedError):
            rival = BucketPath(self.other.file.url).info()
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
            remove_all(self.destination.parent, data)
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


def _put(file: Location, content: Content, expected: Version | None, mark: str = "") -> bool:
    file = BucketPath(file.url)
    return file.complete(content, expected) if isinstance(content, str) else file.publish(content, expected, mark)


def _parts_for(file: Location) -> list[Location]:
    """Those in the staging folders of its writers, where a service keeps the parts of an upload as objects."""
    with suppress(DeniedError):
        paths = file.parent.files(file.name + staging.UNFINISHED)
        return [file.parent / path for path in paths if commits.is_staged(path)]
    return []


def _abort_uploads_to(file: Location) -> None:
    """None that has begun can be completed afterwards."""
    uploads, parts = together(file, lambda: uploads_in(file.parent, file.name), lambda: _parts_for(file))
    try:
        file.each(BucketPath(file.url).discard, [receipt for name, receipt in uploads if name == file.name])
        remove_all(file, parts)
    except DeniedError as error:
        raise DestinationError(
            f"another writer has begun to upload {file}, which would hide this checkpoint, and the bucket's policy "
            "does not let us abort that. Use another path, or have the unfinished upload removed"
        ) from error
