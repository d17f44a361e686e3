"""What tests spell differently for older releases of JAX."""

import os
from functools import cache

import jax
import jax.experimental
import pytest
from jax.sharding import PartitionSpec as P

__all__ = ["P"]


def needs_jax(*release):
    return pytest.mark.skipif(jax.__version_info__ < release, reason=f"JAX {jax.__version__} has no such feature")


@cache
def use_cpu_devices(count):
    """Before JAX's first use. Child processes do not inherit the count."""
    if "jax_num_cpu_devices" in jax.config.values:
        jax.config.update("jax_num_cpu_devices", count)
        return
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"{flags} --xla_force_host_platform_device_count={count}"
    jax.devices()
    os.environ["XLA_FLAGS"] = flags


def enable_x64():
    return jax.enable_x64() if hasattr(jax, "enable_x64") else jax.experimental.enable_x64()


def set_mesh(mesh):
    """As a context."""
    if hasattr(jax, "set_mesh"):
        return jax.set_mesh(mesh)
    return jax.sharding.use_mesh(mesh) if hasattr(jax.sharding, "AxisType") else mesh
