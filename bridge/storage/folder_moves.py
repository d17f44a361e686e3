"""Moves of local folders that count all at once, even where a folder cannot be swapped, or renamed at all.

The caller holds the locks. What is removed goes by way of `scratch`, the caller's staging folder.
"""

from __future__ import annotations

import os
from contextlib import suppress

from bridge.storage import claims, commits, permissions, staging, system
from bridge.storage.claims import CLAIM, Claim
from bridge.storage.commits import ARRIVING
from bridge.storage.local import LocalPath, attempting
from bridge.storage.locks import locked


def replace(new: LocalPath, place: LocalPath, scratch: LocalPath, must_stay: bool) -> None:
    """Makes `new` what opens at `place`. With `must_stay`, a folder that is there keeps its identity."""
    if not place.is_dir():
        move(new, place, scratch)
    elif not commits.contents(place):
        _move_files(new, place, scratch)
    elif must_stay or not _swapped(new, place):
        move(new, place / ARRIVING, scratch)
        settle(place, scratch)
    if not must_stay:
        place.suffixed(commits.PREVIOUS).remove()


def move(folder: LocalPath, to: LocalPath, scratch: LocalPath) -> None:
    """To where there is nothing."""
    if not _renamed(folder, to):
        _move_files(folder, to, scratch)
    to.parent.sync()


def _renamed(folder: LocalPath, to: LocalPath) -> bool:
    with attempting("move into place", to):
        return system.rename_folder(folder.url, to.url)


def _swapped(new: LocalPath, place: LocalPath) -> bool:
    permissions.copy([place], [new])
    with attempting("replace", place):
        if not system.exchange(new.url, place.url):
            return False
    place.parent.sync()
    return True


def _move_files(folder: LocalPath, to: LocalPath, scratch: LocalPath) -> None:
    """One by one, under a claim. Removing the claim commits."""
    to.make_dir()
    _claim(to, Claim(frozenset(folder.files())), scratch)
    _move_entries(folder, to)
    take_away(to / CLAIM, scratch)
    to.sync()


def _move_entries(folder: LocalPath, to: LocalPath) -> None:
    """Files come last, because they are what makes other readers take a folder for a checkpoint."""
    for name in sorted(folder.names(), key=lambda name: (folder / name).is_file()):
        if (folder / name).is_file():
            (folder / name).rename(to / name)
        elif not _renamed(folder / name, to / name):
            (to / name).make_dir()
            permissions.copy([folder / name], [to / name])
            _move_entries(folder / name, to / name)
    to.sync()


def _claim(folder: LocalPath, claim: Claim, scratch: LocalPath) -> None:
    draft = scratch / os.urandom(12).hex()
    draft.write(claim.dumps())
    draft.rename(folder / CLAIM)
    folder.sync()


def settle(place: LocalPath, scratch: LocalPath) -> None:
    """Undoes a move that had not committed, and makes an arriving checkpoint the folder's own. Safe to repeat."""
    _remove_claimed(place, scratch)
    whole = place / ARRIVING
    if commits.standing_for(place) == whole:
        for name in sorted(commits.contents(place), key=lambda name: (place / name).is_dir()):
            if name != ARRIVING:
                take_away(place / name, scratch)
        for name in sorted(whole.names(), key=lambda name: (whole / name).is_file()):
            (whole / name).link(place / name)
        place.sync()
        _withdraw(whole, scratch)
    if whole.is_dir():
        _remove_claimed(whole, scratch)
        whole.remove()


def retire(folder: LocalPath) -> None:
    """Makes a folder no checkpoint. It leaves an abandoned staging folder, and the rest to `clear`."""
    scratch = staging.scratch_beside(folder)
    scratch.make_dir()
    _withdraw(folder, scratch)


def _withdraw(folder: LocalPath, scratch: LocalPath) -> None:
    if not _renamed(folder, scratch / os.urandom(12).hex()):
        _claim(folder, Claim(frozenset(folder.files())), scratch)


def clear(folder: LocalPath, scratch: LocalPath) -> None:
    """Removes what a move or a `retire` that did not finish has left."""
    with locked(folder):
        _remove_claimed(folder, scratch)
    if not folder.names() and not os.path.islink(folder.url):
        with suppress(OSError):
            os.rmdir(folder.url)


def _remove_claimed(folder: LocalPath, scratch: LocalPath) -> None:
    if not (folder / CLAIM).is_file():
        return
    claimed = claims.read(folder / CLAIM).files
    for path in sorted(claimed.intersection(folder.files()), key=lambda path: path.count("/")):
        take_away(folder / path, scratch)
    for name in commits.contents(folder):
        if (folder / name).is_dir() and not (folder / name).files():
            take_away(folder / name, scratch)
    take_away(folder / CLAIM, scratch)


def take_away(entry: LocalPath, scratch: LocalPath) -> None:
    """Removes a file or a folder, unless `scratch` has gone."""
    spent = scratch / os.urandom(12).hex()
    if not entry.is_dir():
        entry.rename(spent)
    elif not _renamed(entry, spent):
        entry.remove()
