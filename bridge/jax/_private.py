"""Every use of JAX's private API. tests/transfer/test_hosts.py fails when one of them moves."""

from __future__ import annotations

import jax
from jax._src import distributed

from bridge.transfer.messaging import Runtime


def runtime() -> Runtime | None:
    """The key-value store of `jax.distributed`, if there are several processes."""
    client = distributed.global_state.client
    if client is None or jax.process_count() == 1:
        return None
    store = (client.key_value_set, client.blocking_key_value_get, client.key_value_delete)
    return Runtime(jax.process_index(), jax.process_count(), *store)
