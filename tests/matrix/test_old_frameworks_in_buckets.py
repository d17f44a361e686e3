"""Both services' clients work in one process with any TensorFlow and JAX that we support."""

import numpy as np
import pytest

import bridge
from tests.network import isolated
from tests.storage.servers import Server, require_server
from tests.support import assert_same, random_bits


def scenario(folder, kind):
    import tensorflow as tf

    server = Server(kind)
    values = random_bits((1500, 1000))
    bridge.tf.save(f"{server.url}/run", tf.train.Checkpoint(w=tf.Variable(values)), step=1)
    assert_same(np.asarray(bridge.jax.load(f"{server.url}/run")["w"]), values)


@pytest.mark.parametrize("kind", ["minio", "gs"])
def test_from_tf_to_jax_through_a_bucket(kind, tmp_path):
    require_server(kind)
    isolated(scenario, tmp_path, kind)
