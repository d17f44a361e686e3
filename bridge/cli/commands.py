"""One function for each command. Each returns the exit status."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import bridge
from bridge.cli import display
from bridge.core.errors import MissingExtraError, plain, some
from bridge.storage.paths import locate
from bridge.transfer.public_checkpoint import record_of

if TYPE_CHECKING:
    from bridge.transfer.run_conversion import RunConversion


def _choice(arguments: Namespace) -> dict[str, Any]:
    return {"step": arguments.step, "item": arguments.item, "names": arguments.names}


def _reading(arguments: Namespace) -> dict[str, Any]:
    if arguments.reverse and not arguments.rules:
        raise bridge.BridgeError("--reverse runs a rules file backwards; name one with --rules")
    rules = bridge.Rules.load(arguments.rules) if arguments.rules else None
    if rules is not None and arguments.accept:
        rules = rules.accept()
    return _choice(arguments) | {
        "rules": rules.inverse() if rules is not None and arguments.reverse else rules,
        "include": arguments.include,
        "exclude": arguments.exclude,
        "optimizer": not arguments.no_optimizer,
        "unreplicate": arguments.unreplicate,
    }


@contextmanager
def _cluster(address: str | None) -> Iterator[Any]:
    if address is None:
        yield None
        return
    try:
        import distributed
    except ImportError as error:
        raise MissingExtraError("--scheduler", "dask") from error
    try:
        client = distributed.Client(address, timeout="10s")
    except (OSError, ValueError) as error:
        raise bridge.BridgeError(f"cannot reach a Dask scheduler at {address}: {error}") from error
    with client:
        yield client.get_executor(pure=False)


def convert(arguments: Namespace) -> int:
    if arguments.all_steps:
        with _cluster(arguments.scheduler) as executor:
            return _convert_steps(_run_conversion(arguments, executor))
    names = ("to", "like", "max_shard_size", "overwrite", "memory", "partial", "cast", "resize", "dry_run")
    options = {name: getattr(arguments, name) for name in names} | _reading(arguments)
    with _cluster(arguments.scheduler) as executor, display.progress_bar() as progress:
        report = bridge.convert(arguments.src, arguments.dst, executor=executor, progress=progress, **options)
    if arguments.dry_run:
        display.print_mapping(report.mapping)
    display.print_text(report)
    return 0


def _run_conversion(arguments: Namespace, executor: Any) -> RunConversion:
    from bridge.rules.target_fit import Fit
    from bridge.transfer.options import ReadOptions
    from bridge.transfer.run_conversion import RunConversion

    if arguments.step is not None:
        raise bridge.BridgeError("--all-steps converts every step, and --step one. Leave out either")
    reading = _reading(arguments)
    if arguments.dry_run and reading["rules"] is not None:
        reading["rules"] = reading["rules"].accept()
    names = ("to", "like", "max_shard_size", "overwrite", "memory", "dry_run")
    return RunConversion(
        locate(arguments.src),
        locate(arguments.dst),
        ReadOptions.of(reading),
        fit=Fit(arguments.partial, arguments.cast, arguments.resize),
        executor=executor,
        **{name: getattr(arguments, name) for name in names},
    )


def _convert_steps(run: RunConversion) -> int:
    """A step that cannot be read does not hold up the later ones."""
    numbers = run.steps()
    done = set() if run.overwrite else set(bridge.steps(run.destination.url)).intersection(numbers)
    unreadable = []
    for position, step in enumerate(numbers, 1):
        label = f"[{position}/{len(numbers)}] step {step}"
        try:
            if step in done:
                if step == max(done):
                    run.resume_after(step)
                display.print_text(f"{label} is done already")
                continue
            with display.progress_bar() as progress:
                report = run.convert(step, progress)
            display.print_text(f"{label}: {report}")
        except (bridge.DamagedError, bridge.FormatError) as error:
            display.print_text(f"{label} failed: {error}")
            unreadable.append(step)
    if unreadable:
        raise bridge.BridgeError(f"these steps could not be read, and all others are done: {some(unreadable, 40)}")
    return 0


def steps(arguments: Namespace) -> int:
    numbers = bridge.steps(arguments.run_folder)
    folder = locate(arguments.run_folder)
    if not numbers and not folder.is_dir():
        raise bridge.FormatError(f"{folder} is not the folder of a run. Check the path")
    for number in numbers:
        display.print_text(number)
    return 0


def ls(arguments: Namespace) -> int:
    checkpoint = record_of(bridge.open(arguments.path, **_reading(arguments)))
    if arguments.json:
        display.print_json(checkpoint)
    else:
        display.print_tree(checkpoint, arguments.aliases)
    return 0


def diff(arguments: Namespace) -> int:
    reading = _reading(arguments)
    second = arguments.b
    if arguments.step is not None and _is_a_run(arguments.b):
        second = bridge.open(arguments.b, step=arguments.step, names=arguments.names)
        if not _is_a_run(arguments.a):
            reading["step"] = None
    result = bridge.diff(arguments.a, second, atol=arguments.atol, rtol=arguments.rtol, **reading)
    display.print_text(result)
    return 0 if result.equal else 1


def _is_a_run(path: str) -> bool:
    try:
        return locate(path).is_dir() and bool(bridge.steps(path))
    except bridge.FormatError:  # it holds the steps of several models
        return True


def verify(arguments: Namespace) -> int:
    report = bridge.verify(arguments.path, **_reading(arguments))
    display.print_text(report)
    return 0 if report.ok else 1


def draft_rules(arguments: Namespace) -> int:
    output = locate(arguments.output) if arguments.output and not arguments.dry_run else None
    if output is not None and output.is_file() and not arguments.overwrite:
        raise bridge.DestinationError(f"{output} exists, and may hold your decisions. Pass --overwrite to replace it")
    source = bridge.open(arguments.src, **_choice(arguments))
    pairs = dict(pair.partition("=")[::2] for pair in arguments.pair or ())
    options = {name: getattr(arguments, name) for name in ("rules", "include", "exclude", "ema", "names")}
    rules = bridge.suggest(source, arguments.like, pairs=pairs, optimizer=not arguments.no_optimizer, **options)
    paired, layers = rules.paired or (0, 0)
    summary = f"paired {paired} of {layers} layers" + "".join(f"\nassumed: {plain(line)}" for line in rules.assumed)
    if arguments.accept:
        rules = rules.accept()
    elif rules.assumed:
        summary += "\nif all of that holds, pass --accept here or where the rules are used"
    if arguments.dry_run:
        display.print_draft(source, rules)
        display.print_text(summary)
    elif output is None:
        display.write(rules.to_toml(), end="")
        print(plain(summary, keep_lines=True), file=sys.stderr)
    else:
        rules.save(output.url)
        display.print_text(f"wrote the rules to {output}" + "".join(f"\nnote: {plain(note)}" for note in rules.notes))
        display.print_text(summary)
    for entry in rules.undecided:
        print(plain(f"undecided: {entry}"), file=sys.stderr)
    return 1 if rules.undecided or not paired else 0
