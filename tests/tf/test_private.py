from bridge.tf import _private
from tests.frameworks import tf


def test_private_apis_still_answer():
    model, extra = tf.Module(), tf.Variable(1.0)
    root, children = _private.root_and_children(tf.train.Checkpoint(model, extra=extra))
    assert root is model and children["extra"] is extra
    assert isinstance(_private.tracked([extra]), _private.Trackable)
    assert not _private.is_sharded_variable(extra) and not _private.has_registered_saver(model)
    function = tf.function(tf.abs)
    assert _private.is_function(function) and [function.get_concrete_function(extra)] == _private.traces_of(function)
    _private.forget_traces(function)
    with _private.without_new_traces(function):
        assert _private.takes_defaults(function, function.get_concrete_function(extra.value()))
    assert not _private.traces_of(function)
    assert _private.required_arguments(_private.untraced_copy(function)) == ["x"]
    assert _private.saves_itself(iter(tf.data.Dataset.range(1))) and not _private.saves_itself(model)
