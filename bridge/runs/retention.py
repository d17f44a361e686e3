"""Where a run's new step goes, and the pruning of our older ones."""

from __future__ import annotations

import re
from contextlib import suppress

from bridge.core.errors import BridgeError
from bridge.formats.protocol import SteppedFormat
from bridge.storage import staging
from bridge.storage.location import Location


def destination(run: Location, step: int, format: SteppedFormat) -> Location:
    return run / f"{format.step_prefix}{step}"


def record(run: Location, step: int, format: SteppedFormat, keep: int | None) -> None:
    """Called once the step has committed. Steps that others wrote are neither counted nor removed."""
    with staging.locked(run):
        pruned = []
        if keep is not None:
            older = [destination(run, number, format) for number in _numbers(run, format) if number < step]
            ours = [old for old in older if _is_ours(old, format)]
            pruned = ours[: max(0, len(ours) + 1 - keep)]
        format.announce(destination(run, step, format), pruned)
        for old in pruned:
            format.remove(old)
        if not run.remote:
            for folder in staging.abandoned(run / "any", any_step=True):
                folder.remove()


def _numbers(run: Location, format: SteppedFormat) -> list[int]:
    numbered = re.compile(rf"{re.escape(format.step_prefix)}(0|[1-9]\d*){re.escape(format.step_suffix)}")
    return sorted(int(found[1]) for name in run.names() if (found := numbered.fullmatch(name)))


def _is_ours(step: Location, format: SteppedFormat) -> bool:
    with suppress(BridgeError):
        return format.is_ours(step)
    return False
