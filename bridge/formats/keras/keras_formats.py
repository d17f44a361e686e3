"""Keras's files, as the table of formats sees them."""

from __future__ import annotations

from bridge.formats.protocol import Format

KERAS_FORMATS: list[Format] = []
