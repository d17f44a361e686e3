"""What any write must not do: harm its source, or store what could not be read back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bridge.core import limits
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import DestinationError, MismatchError
from bridge.formats.protocol import StoredAs
from bridge.formats.tensorflow.tf_files import OF_A_PREFIX
from bridge.formats.writer_protocol import Order
from bridge.storage.location import Location
from bridge.storage.paths import locate


def spare_the_source(footprint: Sequence[str], order: Order, stored_as: StoredAs) -> None:
    destination = order.destination
    real = destination.resolved()
    prefix = destination.parent.resolved() / destination.name if stored_as is StoredAs.PREFIX else None
    for source in _with_targets_of_links(footprint, order.overwrite):
        is_replaced = stored_as is StoredAs.FOLDER and real.contains(source)
        is_of_prefix = prefix is not None and OF_A_PREFIX.sub("", source.resolved().url) == prefix.url
        if source.contains(real) or is_replaced or is_of_prefix:
            raise DestinationError(
                f"{destination} is, holds or is inside the source {source}, and a source is never modified. "
                "Choose another destination"
            )


def _with_targets_of_links(footprint: Sequence[str], overwrite: bool) -> Iterator[Location]:
    """Any file in a source's folder may be a link into the destination. Only overwriting could harm it."""
    sources = [locate(url) for url in dict.fromkeys(footprint)]
    yield from sources
    for folder in sources if overwrite else ():
        holds_another = any(other.url.startswith(f"{folder}/") and other.is_dir() for other in sources)
        if not folder.remote and folder.is_dir() and not holds_another:
            yield from (folder / name for name in folder.files())


def require_readable(checkpoint: CheckpointRecord) -> None:
    advice = f"it has over {limits.RANK} axes; reshape it with a rule"
    if problems := [(tensor.name, advice) for tensor in checkpoint.tensors if len(tensor.shape) > limits.RANK]:
        raise MismatchError(f"{checkpoint.path} could not be read back, so it is not written", problems)
