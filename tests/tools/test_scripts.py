import runpy
import sys

import keras
import numpy as np
import optax
import pytest

import bridge
from tests.frameworks import orbax_restore, orbax_save, tf
from tests.migration.test_training import Net, X, keras_net, new_state, train_jax, train_tf
from tests.support import ROOT, assert_same, run_python


@pytest.fixture
def script(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "tools/scripts" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_saved_model_to_pytree(script, corpus, tmp_path):
    script("saved_model_to_pytree.py", corpus / "sm2-basic-pitch", tmp_path / "out")
    tree = orbax_restore(tmp_path / "out")
    assert "optimizer" not in tree
    assert_same(tree["conv2d_5"]["kernel"], bridge.open(corpus / "sm2-basic-pitch")["conv2d_5/kernel"].read())


def test_a_keras_run_to_a_train_state(script, tmp_path):
    model, optimizer = keras_net(keras), keras.optimizers.Adam()
    manager = tf.train.CheckpointManager(
        tf.train.Checkpoint(model=model, optimizer=optimizer), str(tmp_path / "run"), 5
    )
    for _ in range(2):
        train_tf(model, optimizer, 3), manager.save()
    (tmp_path / "model.py").write_text(
        "import optax\nfrom tests.migration.test_training import new_state\n"
        "create_state = lambda: new_state(optax.adam(1))"
    )
    script("keras_to_train_state.py", tmp_path / "run", tmp_path / "model.py", tmp_path / "state")
    state = orbax_restore(tmp_path / "state", new_state(optax.adam(1)))
    assert state.step == 6
    np.testing.assert_allclose(Net().apply({"params": state.params}, X), model(X), atol=1e-5)


def test_orbax_to_serving(script, tmp_path):
    state, _ = train_jax(new_state(optax.adam(0.1)), 3)
    keras_net(keras).export(str(tmp_path / "v1"))
    script("orbax_to_serving.py", orbax_save(tmp_path / "run", state), tmp_path / "v1", tmp_path / "v2")
    served = tf.saved_model.load(str(tmp_path / "v2"))
    np.testing.assert_allclose(served.serve(X), Net().apply({"params": state.params}, X), atol=1e-5)


def test_the_demo():
    output = run_python(ROOT / "tools/scripts/demo.py")
    assert "On random weights, outputs agree" in output and "On the trained weights, outputs agree" in output
    assert "3 training steps agree" in output


def test_distilgpt2():
    from huggingface_hub import hf_hub_download

    try:
        weights = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except Exception as error:
        pytest.skip(f"distilgpt2 could not be downloaded: {error}")
    output = run_python(ROOT / "tools/scripts/migrate_gpt2.py", weights)
    assert "(6, 768, 3072), in shards of (6, 768, 1536)" in output
    assert "the next token is 2253" in output  # " America"
