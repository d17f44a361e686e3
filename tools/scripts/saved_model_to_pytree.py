"""Saves a SavedModel's weights as a pytree that Orbax restores. Needs neither TF nor JAX."""

import argparse

import bridge

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("saved_model")
parser.add_argument("destination")
arguments = parser.parse_args()

weights = bridge.open(arguments.saved_model, optimizer=False)
print(bridge.convert(weights, arguments.destination))
for name, tensor in weights.items():
    print(f"  {name!r} {tensor.dtype}{list(tensor.shape)}")
