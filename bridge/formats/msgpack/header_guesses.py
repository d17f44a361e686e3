"""Guesses at where the next headers lie in a file that has no index, so that a bucket is asked for many at once."""

from __future__ import annotations

from bridge.storage.location import READ_AHEAD_BYTES, Location

_LARGE_BYTES = 256 << 10  # the header after a smaller array comes with the pages that are read anyway
_SLACK_BYTES = 8 << 10  # for names of other lengths
_MOST_GUESSES = 32
_LONGEST_PERIOD = 128


class HeaderGuesses:
    """Layers repeat, so the sizes that came after these ones before are likely to come again.

    Only speed depends on that. It guesses as many arrays ahead as have just repeated, so wrong guesses stay few.
    """

    def __init__(self, file: Location) -> None:
        self._file = file
        self._sizes: list[int] = []
        self._ends: list[int] = []
        self._fetched: list[int] = []

    def after_array(self, size: int, end: int) -> None:
        if size < _LARGE_BYTES or not self._file.remote:
            return
        self._sizes.append(size)
        self._ends.append(end)
        if not any(abs(end - place) < _SLACK_BYTES for place in self._fetched):
            self._fetched = self._likely_ends()
            self._file.prefetch(
                range(end - _SLACK_BYTES, end + _SLACK_BYTES + READ_AHEAD_BYTES) for end in self._fetched
            )

    def _likely_ends(self) -> list[int]:
        """The latest, and those that may follow it."""
        period = max(range(1, min(len(self._sizes), _LONGEST_PERIOD)), key=self._repeats, default=0)
        if not period:
            return self._ends[-1:]
        ends = self._ends[-period - 1 :]
        stride = ends[-1] - ends[0]
        for _ in range(self._repeats(period)):
            ends.append(ends[-period] + stride)
        return ends[period:]

    def _repeats(self, period: int) -> int:
        """How many of the latest sizes are those of so many arrays before."""
        count = 0
        most = min(len(self._sizes) - period, _MOST_GUESSES)
        while count < most and self._sizes[-1 - count] == self._sizes[-1 - count - period]:
            count += 1
        return count
