"""`bridge.convert`."""

from __future__ import annotations

from concurrent.futures import Executor
from dataclasses import replace
from typing import Unpack

from bridge.core.report import Report
from bridge.reads.scheduler import Progress
from bridge.rules.target_fit import Fit
from bridge.storage.paths import PathLike, locate
from bridge.transfer import opener
from bridge.transfer.opener import Openable
from bridge.transfer.options import ReadKeywords, ReadOptions
from bridge.transfer.output import Output
from bridge.transfer.task_runner import DEFAULT_MEMORY, Runner


def convert(
    src: Openable,
    dst: PathLike,
    *,
    to: str | None = None,
    like: Openable | None = None,
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
    memory: int | str = DEFAULT_MEMORY,
    executor: Executor | None = None,
    partial: bool = False,
    cast: bool = False,
    resize: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
    **options: Unpack[ReadKeywords],
) -> Report:
    """Writes a checkpoint in another format, atomically and with no framework.

    Args:
        src: Anything that `bridge.open` takes, such as a path or a nest of NumPy arrays.
        dst: Where to write.
        to: "orbax" (a folder), "tf" or the name-based "tf1" (a prefix), or "safetensors", "npz" or "flax" (a file).
            By default the suffix of `dst` decides (.safetensors, .npz or .msgpack), and otherwise it is "orbax".
        like: A template checkpoint, SavedModel or Keras file, whose format, keys and graph the output takes.
        max_shard_size: Writes safetensors in shards of at most this size, like "2GiB", with an index. A larger
            tensor gets a shard of its own.
        overwrite: Replaces a checkpoint at `dst`.
        memory: The budget for tensor data, in bytes or as text like "2GiB".
        executor: Runs the tasks, in place of this process's threads.
        partial: Keeps the template's values where nothing matches.
        cast: Converts to the template's dtypes.
        resize: Crops or pads with zeros to the template's shapes.
        dry_run: Checks everything, and writes nothing.
        progress: Is called, from any thread, with the bytes done and the bytes in all.
        **options: The reading options of `bridge.open`, for `src`.

    Returns:
        A report of what was written.

    Example:
        >>> bridge.convert({"dense": {"kernel": np.ones((4, 2), np.float32)}}, "tf/ckpt", to="tf").nbytes
        32
    """
    reading, destination = ReadOptions.of(options), locate(dst)
    if dry_run and reading.rules is not None:
        reading = replace(reading, rules=reading.rules.accept())
    source, fit = opener.opened(src, reading), Fit(partial, cast, resize)
    runner = Runner(memory, destination.remote or source.is_remote, executor, progress)
    output = Output.of(source, to, like, fit, reading, destination, max_shard_size)
    writer = output.writer(runner.order(destination, overwrite))
    if dry_run:
        writer.check()
        return output.report("would write", destination)
    runner.write(writer)
    return output.report("wrote", destination)
