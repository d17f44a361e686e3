"""Dependencies are imported only by the features that use them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from bridge.core.errors import BridgeError

__all__ = ["np", "too_old"]


def too_old(package: str, feature: str) -> BridgeError:
    from importlib.metadata import version

    return BridgeError(
        f"{feature} needs a newer {package}, and {version(package)} is installed. Upgrade {package}; if "
        "an old TensorFlow holds it back, run ckpt-bridge in an environment without one, since files need no framework"
    )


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
