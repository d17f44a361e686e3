import keras
import numpy as np
import optax

from tests.frameworks import orbax_restore, tf_write
from tests.migration.test_training import Net, X, keras_net, new_state, train_tf
from tests.tools.test_scripts import script  # noqa: F401

MODELS = """
import keras, optax
from tests.migration.test_training import X as x, keras_net, new_state

tf_call, optimizer = keras_net(keras), keras.optimizers.Adam()
optimizer.build(tf_call.trainable_variables)
tf_root, jax_tree = {"model": tf_call, "optimizer": optimizer}, new_state(optax.adam(1))
jax_call = lambda state, x: state.apply_fn({"params": state.params}, x)
"""


def test_a_run_crosses_by_tracing(script, tmp_path):  # noqa: F811
    keras.backend.clear_session()
    model, optimizer = keras_net(keras), keras.optimizers.Adam()
    train_tf(model, optimizer, 3)
    run = tf_write(tmp_path / "run", model=model, optimizer=optimizer)
    (tmp_path / "models.py").write_text(MODELS)
    keras.backend.clear_session()  # as a new process would, so that the model gets the same name
    assert "outputs agree" in script("migrate_by_tracing.py", run, tmp_path / "models.py", tmp_path / "state")
    state = orbax_restore(tmp_path / "state", new_state(optax.adam(1)))
    assert state.step == 3
    np.testing.assert_allclose(Net().apply({"params": state.params}, X), model(X), atol=1e-5)
