"""`bridge.suggest`. It sits above the frameworks' modules because either side may be a live object."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

from bridge.core.checkpoint import Checkpoint
from bridge.formats.tensorflow import saved_model
from bridge.mapping.drafting import draft
from bridge.mapping.layers import Settings
from bridge.mapping.rules import Rules
from bridge.transfer import opening


def suggest(
    src: Any,
    like: Any,
    *,
    pairs: Mapping[str, str] | None = None,
    optimizer: bool = True,
    step: int | None = None,
    item: str | None = None,
    names: str = "auto",
) -> Rules:
    """Drafts the rules that take `src` to `like`. Each may be a path, a checkpoint, a pytree or a TF object.

    What is uncertain is listed in `undecided`, and makes the rules an error to use. `pairs` settles it: it maps a
    layer of the source to one of the candidates listed for it. Without `optimizer`, both sides' state is left be.
    """
    source, source_settings = _presented(src, names, step, item)
    target, target_settings = _presented(like, names, None, None)
    return draft(source, target, (source_settings, target_settings), pairs or {}, optimizer)


def _presented(model: Any, names: str, step: int | None, item: str | None) -> tuple[Checkpoint, Settings]:
    if isinstance(model, str | os.PathLike | Checkpoint):
        checkpoint = opening.open(model, step=step, item=item, names=names)
        return checkpoint, saved_model.keras_settings(checkpoint)
    if "tensorflow" in sys.modules:
        from bridge.tf._present import Presented, holds_trackables

        if holds_trackables(model):
            objects = Presented(model, True, names)
            return objects.checkpoint, objects.keras_settings()
    from bridge.jax._present import present

    pytree = present(model, values=False)
    return pytree.checkpoint, pytree.settings
