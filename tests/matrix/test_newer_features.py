"""A feature that needs a newer dependency fails alone, and says what to upgrade."""

import ml_dtypes
import numpy as np
import pytest

import bridge
from bridge.core import dtypes, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.sources import InMemory
from bridge.core.tensor import TensorRecord
from tests.frameworks import jax, tf

BITS = np.uint8([0, 1, 1, 0])
NARROW = [name for name in dtypes.ITEMSIZE if name.startswith(("float8", "float4")) or name.endswith(("int4", "int2"))]


@pytest.fixture
def stored(dtype, tmp_path):
    """Made of bare bits, since this NumPy may not have the dtype."""
    sources = {"narrow": InMemory(BITS, dtype), "plain": InMemory(BITS)}
    tensors = [TensorRecord(name, source, (name,), name) for name, source in sources.items()]
    record = CheckpointRecord("pytree", "memory", tensors, tree.arrange(tensors, "memory"))
    bridge.convert(bridge.Checkpoint(record), tmp_path / "c")
    return tmp_path / "c"


def assert_loads_or_asks(load, dtype, framework, framework_has_it):
    assert np.asarray(load(include="plain")["plain"]).tobytes() == BITS.tobytes()
    lacking = [
        name for name, has in (("ml_dtypes", hasattr(ml_dtypes, dtype)), (framework, framework_has_it)) if not has
    ]
    if lacking:
        with pytest.raises(bridge.BridgeError, match=f"(?s){dtype}.*Upgrade ({'|'.join(lacking)})"):
            load()
    else:
        loaded = np.asarray(load()["narrow"])
        assert (loaded.dtype.name, loaded.tobytes()) == (dtype, BITS.tobytes())


@pytest.mark.parametrize("dtype", NARROW)
def test_any_dtype_is_listed_converted_and_verified(dtype, stored, tmp_path, capsys):
    from bridge.cli.main import main

    assert main(["ls", str(stored)]) == 0 and dtype in capsys.readouterr().out
    bridge.convert(stored, tmp_path / "again")
    assert bridge.verify(tmp_path / "again").ok and bridge.diff(stored, tmp_path / "again").equal


@pytest.mark.parametrize("dtype", NARROW)
def test_a_dtype_in_jax(dtype, stored):
    assert_loads_or_asks(lambda **only: bridge.jax.load(stored, **only), dtype, "jax", hasattr(jax.numpy, dtype))


@pytest.mark.parametrize("dtype", ["float8_e5m2", "float8_e4m3fn", "int4", "uint4", "int2", "uint2", "float4_e2m1fn"])
def test_a_dtype_in_tf(dtype, stored):
    has_it = hasattr(tf.dtypes.experimental, dtype)
    assert_loads_or_asks(lambda **only: bridge.tf.load(stored, **only), dtype, "tensorflow", has_it)


@pytest.mark.parametrize("dtype", ["uint8", "uint4"])
def test_a_rare_codec_needs_what_tensorstore_has(dtype, tmp_path):
    import tensorstore

    metadata = {"shape": [4], "chunks": [4], "dtype": "|u1", "compressor": {"id": "blosc"}}
    spec = {"driver": "zarr", "kvstore": f"file://{tmp_path}/c/w", "metadata": metadata}
    tensorstore.open(spec, create=True).result().write(BITS).result()
    if dtype != "uint8":
        (tmp_path / "c/w/.zarray").write_text((tmp_path / "c/w/.zarray").read_text().replace("|u1", dtype))
    source = bridge.open(tmp_path / "c")
    if hasattr(tensorstore, dtype):
        bridge.convert(source, tmp_path / "out")
        assert bridge.open(tmp_path / "out")["w"].read().tobytes() == BITS.tobytes()
    else:
        with pytest.raises(bridge.BridgeError, match=f"{dtype}.*Upgrade tensorstore"):
            bridge.convert(source, tmp_path / "out")
