"""`check.training`: the part of a check that takes training steps."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bridge.migration.check.check_result import Check, Coverage, Layers
from bridge.migration.trace.traces import Traced
from bridge.migration.training import step_comparison
from bridge.rules.language import Rules

NO_TRAINING = "not tried: training, and any preprocessing outside the traced calls"
_NOT_COVERED = "not tried: any other step, callbacks, and any preprocessing outside the traced calls"
_NOT_DRAWN = "not tried: random draws, which are held. Only dropout's rates and the sizes of its masks are compared"


def added_to(forward: Check, source: Traced, target: Traced, rules: Rules | None) -> Check:
    """It needs `train=` on both sides, and rules to give them one state."""
    if source.step is None or target.step is None or rules is None:
        return forward
    if not forward.ok:
        return replace(forward, training=_not_compared("the outputs differ"))
    if rules.undecided:
        training = _not_compared(f"{rules.undecided[0].source} is undecided")
        return replace(forward, ok=False, text=f"{forward}\n{training}", training=training)
    found = step_comparison.compared(source, target, rules)
    text = "\n".join([found.text, *found.notes])
    tried = step_comparison.COVERED
    if found.reached:
        tried += f", and some later ones, up to update {found.reached:,}"
    first = Layers(*found.first) if found.first else None
    training = Check(found.ok, found.error, first, text, covered=Coverage([tried, _NOT_COVERED, _NOT_DRAWN]))
    lines = [line for line in forward.covered if line != NO_TRAINING]
    return replace(
        forward,
        ok=found.ok,
        text=f"{forward}\n{training}",
        covered=Coverage([tried, *lines, _NOT_COVERED, _NOT_DRAWN]),
        training=training,
        notes=found.notes,
        trains_alike=dict(found.spans),
    )


def _not_compared(why: str) -> Check:
    return Check(False, np.inf, None, f"training was not compared, since {why}")
