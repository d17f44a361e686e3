"""A run's folder of steps, laid out as Orbax's and TF's managers do, and the pruning of our older ones."""

from __future__ import annotations

import re
from contextlib import suppress

from bridge.core.errors import BridgeError
from bridge.formats.orbax import files as orbax
from bridge.formats.search import SAVED_MODELS, STATE_FILE
from bridge.storage import staging
from bridge.storage.local import LocalPath
from bridge.storage.location import Location

_TF_NAME = "ckpt-"


def destination(run: Location, step: int, format: str) -> Location:
    if format == "safetensors":
        raise BridgeError("step= lays out Orbax steps, TF checkpoints or SavedModel versions, not safetensors")
    return run / f"{_TF_NAME if format == 'tf' else ''}{step}"


def record(run: Location, step: int, format: str, keep: int | None) -> None:
    """Called once the step has committed. Steps that others wrote are neither counted nor removed."""
    numbered = re.compile(rf"{_TF_NAME}(0|[1-9]\d*)\.index" if format == "tf" else r"(0|[1-9]\d*)")
    with staging.locked(run):
        steps = sorted(int(found[1]) for name in run.names() if (found := numbered.fullmatch(name)))
        older = [n for n in steps if keep and n < step and _is_ours(destination(run, n, format), format)]
        pruned = older[: max(0, len(older) + 1 - (keep or 0))]
        if format == "tf":
            from bridge.formats.tensorflow import state

            state.record(run / STATE_FILE, f"{_TF_NAME}{step}", [f"{_TF_NAME}{number}" for number in pruned])
        for number in pruned:
            _remove(destination(run, number, format), format)
        for folder in () if run.remote else staging.abandoned(run / "any", any_step=True):
            folder.remove()


def _is_ours(step: Location, format: str) -> bool:
    from bridge.formats.tensorflow import saved_model, writer

    with suppress(BridgeError):
        if format == "orbax":
            is_alone = set(step.names()) <= {orbax.DEFAULT_ITEM, orbax.STEP, orbax.MARKER}
            item = step / orbax.DEFAULT_ITEM
            return is_alone and (item / orbax.SIDECAR).is_file() and not orbax.strangers(item)
        if format == "tf":
            return writer.is_ours(step)
        return not saved_model.strangers(step) and writer.is_ours(step / "variables/variables")
    return False


def _remove(step: Location, format: str) -> None:
    """First whatever makes it a checkpoint, so that half of one is never taken for the whole."""
    if format == "tf":
        from bridge.formats.tensorflow import writer

        step.suffixed(".index").remove()
        writer.remove_data(step)
    elif step.remote:
        for marker in (orbax.MARKER, f"{orbax.DEFAULT_ITEM}/{orbax.MARKER}", *SAVED_MODELS):
            (step / marker).remove()
        step.remove()
    else:
        staging.discard(LocalPath(step.url))
