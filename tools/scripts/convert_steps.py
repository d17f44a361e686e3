"""Converts every step of a local run into DESTINATION/STEP/default. Run again, it skips the steps already done."""

import argparse
import re
from pathlib import Path

import bridge

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path)
parser.add_argument("destination", type=Path)
parser.add_argument("--item")
parser.add_argument("--rules")
arguments = parser.parse_args()

entries = [path for path in arguments.run.iterdir() if path.suffix == ".index" or path.is_dir()]
numbers = (re.search(r"(\d+)(\.index)?$", path.name) for path in entries if "tmp" not in path.name)
for step in sorted({int(number[1]) for number in numbers if number}):
    destination = arguments.destination / str(step) / "default"
    if destination.exists():  # a destination appears whole or not at all
        print(f"step {step} is done already")
    else:
        print(bridge.convert(arguments.run, destination, step=step, item=arguments.item, rules=arguments.rules))
