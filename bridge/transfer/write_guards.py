"""What any write must not do: harm its source, or store what could not be read back."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from bridge.core import limits
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import DestinationError, MismatchError
from bridge.core.regions import Shape
from bridge.formats.protocol import WrittenFormat
from bridge.formats.writer_protocol import Order
from bridge.storage.location import Location
from bridge.storage.paths import locate


def spare_the_source(footprint: Sequence[str], order: Order, format: WrittenFormat) -> None:
    destination = order.destination
    sources = [locate(url) for url in dict.fromkeys(footprint)]
    if order.overwrite:
        sources += _possible_links(sources)
    for source in sources:
        if source.contains(destination) or format.replaces(destination, source):
            raise DestinationError(
                f"{destination} is, holds or is inside the source {source}, and a source is never modified. "
                "Choose another destination"
            )


def _possible_links(sources: Sequence[Location]) -> list[Location]:
    """The files in a source's own folder. Any may be a link into the destination, which overwriting would harm."""
    files: list[Location] = []
    for folder in sources:
        if folder.remote or not folder.is_dir():
            continue
        holds_another = any(other.url.startswith(f"{folder}/") and other.is_dir() for other in sources)
        if not holds_another:
            files += [folder / name for name in folder.files()]
    return files


def require_readable(checkpoint: CheckpointRecord) -> None:
    advice = f"it has over {limits.RANK} axes or 2**56 elements; reshape it with a rule"
    if problems := [(tensor.name, advice) for tensor in checkpoint.tensors if _is_over_the_limits(tensor.shape)]:
        raise MismatchError(f"{checkpoint.path} could not be read back, so it is not written", problems)


def _is_over_the_limits(shape: Shape) -> bool:
    """As a reader counts, to whom an empty axis is as long as 1."""
    return len(shape) > limits.RANK or prod(filter(None, shape)) > limits.ELEMENTS
