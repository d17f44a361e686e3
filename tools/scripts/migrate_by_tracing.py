"""Moves a TF run to JAX with no hand-written mapping: traces both models, checks the rules, and converts the files."""

import argparse
import runpy
import sys

import bridge

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tf_run")
parser.add_argument(
    "models_file", help="a Python file of yours that defines tf_root, tf_call, jax_tree, jax_call and x"
)
parser.add_argument("destination")
parser.add_argument("--save-rules", metavar="FILE", help="keep the rules, for `ckpt-bridge convert --rules`")
parser.add_argument("--accept", action="store_true", help="take the rules in spite of their assumptions")
arguments = parser.parse_args()

models = runpy.run_path(arguments.models_file)
old = bridge.tf.trace(models["tf_root"], models["x"], call=models["tf_call"])
new = bridge.jax.trace(models["jax_tree"], models["x"], call=models["jax_call"])
rules = bridge.suggest(old, like=new)
print(rules.check, *rules.notes, sep="\n")
if not rules.check:
    sys.exit("The two models are not shown to compute the same, so nothing was written")
if arguments.accept:
    rules = rules.accept()
if arguments.save_rules:
    rules.save(arguments.save_rules)
print(bridge.jax.save(arguments.destination, bridge.jax.load(arguments.tf_run, like=models["jax_tree"], rules=rules)))
