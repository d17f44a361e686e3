"""Keras's Normalization layer computes with copies of its variables, which it refreshes only when it is told to."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


def among(objects: Iterable[Any]) -> list[Any]:
    return [obj for obj in objects if hasattr(type(obj), "finalize_state") and hasattr(obj, "adapt_mean")]


def refresh(layers: Iterable[Any]) -> None:
    for layer in layers:
        layer.finalize_state()


def forget_traces(objects: Iterable[Any]) -> None:
    """The functions that a model traced for `predict`, `evaluate` and `fit` hold the old copies."""
    for obj in objects:
        for name in ("predict_function", "test_function", "train_function"):
            if getattr(obj, "__dict__", {}).get(name) is not None:
                setattr(obj, name, None)
