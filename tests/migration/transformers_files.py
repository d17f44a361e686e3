"""Rules that were traced from a model of transformers, on the files that its `save_pretrained` writes."""

import tempfile
from pathlib import Path

import bridge
from tests.frameworks import jax
from tests.migration.crossing import assert_close, randomise, randomised

# Each by the file that is opened.
SAVES = {
    "tf_model.h5": {},
    "model.safetensors": {"safe_serialization": True},
    "tf_model.h5.index.json": {"max_shard_size": "8KB"},
}


def assert_files_fit(model, params, rules, in_tf, in_jax, with_shards):
    """Forwards, and as templates. `in_tf()` and `in_jax(params)` give the two models' outputs."""
    from transformers import modeling_tf_utils

    with tempfile.TemporaryDirectory() as temporary:
        for name, options in SAVES.items():
            is_sharded = name.endswith(".json")
            if is_sharded and not with_shards:
                continue
            saved, out = Path(temporary, name, "saved"), Path(temporary, name, "out")
            randomise(model.variables)
            model.save_pretrained(saved, **options)
            assert_close(in_jax(bridge.jax.load(saved / name, like=params, rules=rules)), in_tf())

            other = jax.device_get(randomised(params))
            bridge.convert(other, out if is_sharded else out / name, like=saved / name, rules=rules.inverse())
            if is_sharded:
                modeling_tf_utils.load_tf_sharded_weights(model, sorted(map(str, out.glob("*.h5"))), strict=True)
            else:
                assert not any(modeling_tf_utils.load_tf_weights(model, str(out / name)))
            assert_close(in_jax(other), in_tf())
