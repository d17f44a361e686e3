"""The `bridge` logger, on which a save or a load can be followed."""

from __future__ import annotations

import sys

from bridge.core.errors import plain


def debug(message: str) -> None:
    """Logs at DEBUG. Names from files stay text."""
    # Nobody can be listening before `logging` is imported, and a short command would notice the import.
    if logging := sys.modules.get("logging"):
        logging.getLogger("bridge").debug("%s", plain(message), stacklevel=2)
