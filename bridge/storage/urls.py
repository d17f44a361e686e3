"""URLs as they may be shown."""

from __future__ import annotations

import re

_URL = re.compile(r"""(?P<scheme>[a-zA-Z][\w+.-]+:/+)(?P<rest>[^\s"']+)""")


def shown(scheme: str, rest: str) -> str:
    """Without the user, password and query. A password may hold any character, so all before the last @ goes."""
    _, at, place = rest.rpartition("@")
    before_query = re.split(r"[?#]", rest)[0]
    if at and "@" not in before_query:  # the @ is in a query, or a ? is in the password
        return f"{scheme}***"
    path = re.split(r"[?#]", place)[0]
    return f"{scheme}{'***@' if at else ''}{path}{'' if path == place else '?***'}"


def without_secrets(text: str) -> str:
    """A library's message, with each URL in it as it may be shown."""
    return _URL.sub(lambda url: shown(url["scheme"], url["rest"]), text)
