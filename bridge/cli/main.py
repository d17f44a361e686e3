"""The ckpt-bridge command: its arguments, exit codes and error messages."""

from __future__ import annotations

import argparse
import gc
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import bridge
from bridge.cli import commands
from bridge.core.checkpoint import Naming
from bridge.core.errors import plain
from bridge.formats import table
from bridge.storage.urls import without_secrets

_EPILOG = "Exit status: 0 on success, 1 when diff, verify or map finds something, 2 on an error."
_DEBUG = "log each stage of the work, and show an error's traceback"


class _DiscreetParser(argparse.ArgumentParser):
    """A parser that quotes no URL's password or signature."""

    def error(self, message: str) -> NoReturn:
        super().error(without_secrets(message))


def _parser() -> argparse.ArgumentParser:
    parser = _DiscreetParser(
        prog="ckpt-bridge", description="Move model state between TensorFlow and JAX, bit for bit.", epilog=_EPILOG
    )
    parser.add_argument("--version", action="version", version=f"ckpt-bridge {bridge.__version__}")
    parser.add_argument("--debug", action="store_true", help=_DEBUG)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, purpose: str, **paths: str) -> Any:
        sub = subparsers.add_parser(name, help=purpose, description=purpose, epilog=_EPILOG, allow_abbrev=False)
        sub.set_defaults(run=run)
        sub.add_argument("--debug", action="store_true", default=argparse.SUPPRESS, help=_DEBUG)
        for path, meaning in paths.items():
            sub.add_argument(path, metavar=path.upper(), help=meaning)
        if name == "steps":
            return sub.add_argument
        add = sub.add_argument_group("choosing what to read").add_argument
        add("--step", type=int, help="the step of each run (default: the latest finished one)")
        add("--item", help="which checkpoint, where a folder holds several")
        add("--names", choices=list(map(str, Naming)), default="auto", help="how tensors are named")
        add("--no-optimizer", action="store_true", help="leave out optimizer state")
        add("--include", action="append", metavar="PATTERN", help="only these names, like 'encoder/*'; repeatable")
        add("--exclude", action="append", metavar="PATTERN", help="leave out these names; repeatable")
        if name != "map":
            add("--unreplicate", action="store_true", help="drop pmap's leading axis, if the replicas agree")
            add("--rules", metavar="FILE", help="a TOML file of rules that rename and rearrange tensors")
            add("--reverse", action="store_true", help="run the rules backwards")
        add("--accept", action="store_true", help="take the rules in spite of their assumptions, or a failed check")
        return sub.add_argument

    anything = "a checkpoint of any format: a folder, file or prefix; local, s3:// or gs://"
    destination = ", ".join(f"a {format.stored_as} for {name}" for name, format in table.choices().items())
    add = command("convert", commands.convert, "write a checkpoint in another format", src=anything, dst=destination)
    add("--to", choices=list(table.choices()), help=f"the format to write (default: by suffix, or {table.DEFAULT})")
    add("--max-shard-size", metavar="SIZE", help="write safetensors in shards of at most this size, with an index")
    add("--like", metavar="TEMPLATE", help="take the format, keys and graph of this checkpoint or SavedModel")
    add("--partial", action="store_true", help="with --like: keep the template's values where nothing matches")
    add("--cast", action="store_true", help="with --like: convert to the template's dtypes")
    add("--resize", action="store_true", help="with --like: crop or zero-pad to the template's shapes")
    add("--overwrite", action="store_true", help="replace a checkpoint at DST")
    add("--all-steps", action="store_true", help="SRC and DST are runs: convert each step that DST lacks")
    add("--dry-run", action="store_true", help="check everything and show the mapping, but write nothing")
    add("--memory", default="256MiB", metavar="SIZE", help="the budget for tensor data (default: 256MiB)")
    add("--scheduler", metavar="ADDRESS", help="run on the Dask cluster at this address")
    add = command("ls", commands.ls, "list a checkpoint's tensors", path=anything)
    add("--aliases", action="store_true", help="also show each tensor's stored key and other names")
    add("--json", action="store_true", help="print JSON")
    add = command("steps", commands.steps, "list a run's finished steps, one a line")
    add("run_folder", metavar="RUN", help="a folder of steps; local, s3:// or gs://")
    add = command("diff", commands.diff, "compare two checkpoints", a=anything, b="what to compare it with")
    add("--atol", type=float, default=0, help="absolute tolerance (default: bit for bit)")
    add("--rtol", type=float, default=0, help="tolerance relative to B")
    command("verify", commands.verify, "read every byte, and report all damage", path=anything)
    add = command("map", commands.draft_rules, "draft the rules from one checkpoint to another", src=anything)
    add("--like", required=True, metavar="TARGET", help="a checkpoint of the target model; its values do not matter")
    add("--pair", action="append", metavar="LAYER=CANDIDATE", help="pair two layers, or patterns; repeatable")
    add("--rules", metavar="FILE", help="rules of your own, which are kept; the rest is drafted")
    add("--ema", action="store_true", help="take the source's moving averages of its weights for the weights")
    add("-o", "--output", metavar="FILE", help="where to write the rules (default: standard output)")
    add("--overwrite", action="store_true", help="replace FILE")
    add("--dry-run", action="store_true", help="show the mapping as a table, and write nothing")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings(), _showing_the_log() if arguments.debug else nullcontext():
            warnings.showwarning = lambda message, *_, **__: _complain(f"warning: {message}")
            status: int = arguments.run(arguments)
        return status
    except KeyboardInterrupt:
        _complain("interrupted")
        return 128 + signal.SIGINT
    except Exception as error:
        if arguments.debug:
            import traceback

            print(plain(traceback.format_exc(), keep_lines=True), end="", file=sys.stderr)
        _complain(_explained(error))
        return 2


@contextmanager
def _showing_the_log() -> Iterator[None]:
    import logging

    logger = logging.getLogger("bridge")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _explained(error: Exception) -> str:
    if isinstance(error, bridge.BridgeError):
        return f"error: {error}"
    cause = f"error: {type(error).__name__}: {error}"
    if isinstance(error, OSError | MemoryError):
        return cause
    return f"{cause}. This is a bug in checkpoint-bridge; please report it, with the traceback that --debug shows"


def _complain(message: str) -> None:
    print(f"ckpt-bridge: {plain(message, keep_lines=True)}", file=sys.stderr)


def run() -> NoReturn:
    """The process is ours here, so it may be tuned."""
    gc.set_threshold(1_000_000)  # metadata is many small objects and no garbage
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start threads for algebra that we never do
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a stopped job cleans up too
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status = main()
    gc.freeze()  # or the exit would search all that for garbage
    sys.exit(status)
