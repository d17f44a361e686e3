"""Puts the weights of a JAX checkpoint into a copy of a SavedModel. Needs neither TF nor JAX."""

import argparse

import bridge

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint")
parser.add_argument("saved_model", help="an earlier export of the same model")
parser.add_argument("destination")
parser.add_argument("--rules", help="use these instead of drafting them")
parser.add_argument("--accept", action="store_true", help="take the rules in spite of their assumptions")
arguments = parser.parse_args()

if arguments.rules:
    rules = bridge.Rules.load(arguments.rules)
else:
    rules = bridge.suggest(arguments.checkpoint, like=arguments.saved_model)
if arguments.accept:
    rules = rules.accept()
print(bridge.convert(arguments.checkpoint, arguments.destination, like=arguments.saved_model, rules=rules))
