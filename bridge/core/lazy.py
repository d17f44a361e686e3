"""Dependencies are imported, and their versions checked, only by the features that use them."""

from __future__ import annotations

import re
from functools import cache
from typing import TYPE_CHECKING, Any

from bridge.core.errors import BridgeError

__all__ = ["np", "require", "too_old"]


@cache
def require(package: str, least: str, feature: str) -> None:
    """Our lower bounds are low, to install beside an old TensorFlow, so a feature that needs more must ask."""
    from importlib.metadata import version

    if _release(version(package)) < _release(least):
        raise too_old(package, feature, f"{package} {least} or later")


def too_old(package: str, feature: str, needed: str = "") -> BridgeError:
    from importlib.metadata import version

    return BridgeError(
        f"{feature} needs {needed or f'a newer {package}'}, and {version(package)} is installed. Upgrade {package}; if "
        "an old TensorFlow holds it back, run ckpt-bridge in an environment without one, since files need no framework"
    )


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


if TYPE_CHECKING:
    import numpy as np
else:

    class _LazyNumpy:
        """Importing NumPy would double the time that listing a checkpoint takes."""

        def __getattr__(self, name: str) -> Any:
            import numpy

            value = getattr(numpy, name)
            setattr(self, name, value)
            return value

    np = _LazyNumpy()
