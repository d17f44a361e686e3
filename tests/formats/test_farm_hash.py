from bridge.formats.tensorflow.farm_hash import fingerprint64
from tests.frameworks import tf
from tests.support import random_bits


def test_every_length_hashes_as_in_tf():
    for size in (*range(200), 4096, 70_001):
        data = random_bits((size,), "uint8", seed=size).tobytes()
        assert fingerprint64(data).to_bytes(8, "little") == tf.fingerprint([data]).numpy().tobytes(), size
