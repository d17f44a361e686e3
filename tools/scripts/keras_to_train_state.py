"""Turns the latest step of a Keras run into a Flax TrainState, optimizer included, and saves that."""

import argparse
import runpy

import jax

import bridge

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("keras_run")
parser.add_argument("model_file", help="a Python file of yours that defines create_state()")
parser.add_argument("destination")
parser.add_argument("--rules", help="use these instead of drafting them")
parser.add_argument("--accept", action="store_true", help="take the rules in spite of their assumptions")
arguments = parser.parse_args()

like = jax.eval_shape(runpy.run_path(arguments.model_file)["create_state"])
rules = bridge.Rules.load(arguments.rules) if arguments.rules else bridge.suggest(arguments.keras_run, like=like)
print(rules)
if arguments.accept:
    rules = rules.accept()
print(bridge.jax.save(arguments.destination, bridge.jax.load(arguments.keras_run, like=like, rules=rules)))
