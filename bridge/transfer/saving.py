"""What `bridge.jax.save` and `bridge.tf.save` do once live objects have been presented as a checkpoint."""

from __future__ import annotations

from bridge.core.report import Report
from bridge.transfer.converting import Output
from bridge.transfer.running import make_job


def save(output: Output, overwrite: bool, memory: int | str) -> Report:
    output.write(make_job(memory, output.destination.remote, overwrite))
    return output.report("wrote")
