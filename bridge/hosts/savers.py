"""The choice of a saver: alone, together with the other hosts, or once among workers that mirror each other."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

from bridge.core.errors import BridgeError
from bridge.hosts.channel import Runtime
from bridge.hosts.collective_save import CollectiveSaver
from bridge.hosts.mirrored_save import MirroredSaver
from bridge.transfer.live_save import Saver
from bridge.transfer.options import flag
from bridge.transfer.save_request import SaveKeywords

_DEFAULT_TIMEOUT = 60


def saver_for(runtime: Runtime | None, keywords: SaveKeywords) -> Saver:
    collective: Any = keywords.get("collective")
    is_alone = collective is not None and not flag("collective", collective)
    if is_alone or runtime is None:
        return Saver()
    timeout: Any = keywords.get("timeout", _DEFAULT_TIMEOUT)
    if not isinstance(timeout, Real) or not 0 < float(timeout) < math.inf:
        raise BridgeError(f"timeout= is a positive number of seconds, not {timeout!r:.60}")
    if runtime.is_mirrored:
        return MirroredSaver(runtime, float(timeout))
    return CollectiveSaver(runtime, float(timeout))
