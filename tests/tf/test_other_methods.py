"""Statistics that only a plain method has, such as an agent's `act`."""

from functools import partial
from io import BytesIO
from types import SimpleNamespace

import keras
import numpy as np
import pandas as pd
import pytest
import sentencepiece
import tf_keras
import tokenizers

import bridge
from tests.frameworks import tf
from tests.tf.test_own_code import OUTSIDE, SPEC, X


def network(library=keras):
    return library.Sequential([library.Input((3,)), library.layers.Dense(2, name="score")])


def agent(prepare):
    class Agent(tf.Module):
        def act(self, x):
            return prepare(x) * self.w

    (model := Agent()).w = tf.Variable(tf.random.normal((3,)))
    return model


def beside_a_call(library, prepare):
    class Policy(library.Model):
        def call(self, x):
            return self.net(x)

        def act(self, x):
            return self(prepare(x))

    (model := Policy()).net = network(library)
    model(X)
    return model


def around_a_model(prepare):
    class Agent(tf.Module):
        @tf.Module.with_name_scope
        def act(self, x):
            return self.net(self._seen(x))

        def _seen(self, x):
            return prepare(x)

    (model := Agent()).net = network(tf_keras)
    return model


def as_an_attribute(prepare):
    model = tf.Module()
    model.w = tf.Variable(tf.random.normal((3,)))

    def act(x):
        return prepare(x) * model.w

    model.act = act
    return model


def as_a_class_method(prepare):
    class Agent(tf.Module):
        @classmethod
        def act(cls, x):
            return prepare(x)

    (model := Agent()).w = tf.Variable(1.0)
    return model


def in_an_inner_layer(prepare):
    class Units(tf_keras.layers.Layer):
        def call(self, x):
            return x

        def act(self, x):
            return prepare(x)

    return tf_keras.Sequential([tf_keras.Input((3,)), Units(name="units"), tf_keras.layers.Dense(2, name="score")])


HOLDERS = {
    "agent": agent,
    "beside a call": partial(beside_a_call, keras),
    "beside a tf-keras call": partial(beside_a_call, tf_keras),
    "around a model": around_a_model,
    "attribute": as_an_attribute,
    "class method": as_a_class_method,
    "inner layer": in_an_inner_layer,
}
PREPARED = {"source": lambda x: x - 2.5, "another": lambda x: x - 3.5, "none": lambda x: tf.identity(x)}


def act_of(model):
    return model.act if hasattr(model, "act") else model.get_layer("units").act


def exported(model, path, function):
    tf.saved_model.save(model, str(path), tf.function(function, [SPEC], autograph=False))
    return path


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(("ours", "theirs"), [("source", "another"), ("source", "none"), ("none", "source")])
def test_a_statistic_in_a_method_must_be_the_checkpoints(holder, ours, theirs, tmp_path):
    make = HOLDERS[holder]
    bridge.tf.save(saved := tmp_path / "saved", source := make(PREPARED[ours]))
    export = exported(source, tmp_path / "export", act_of(source))
    for path in (saved, export):
        bridge.tf.restore(path, same := make(PREPARED[ours]))
        np.testing.assert_array_equal(act_of(same)(X), act_of(source)(X))
        with pytest.raises(bridge.MismatchError, match=OUTSIDE) as refusal:
            bridge.tf.restore(path, unlike := make(PREPARED[theirs]))
        bridge.tf.restore(path, unlike, exclude=str(refusal.value).split("exclude='")[1].split("'")[0])
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.convert(saved, tmp_path / "new", like=exported(unlike, tmp_path / "template", act_of(unlike)))


@pytest.mark.parametrize(("ours", "theirs"), [("source", "another"), ("source", "none"), ("none", "source")])
def test_under_any_name_if_there_is_no_call(ours, theirs, tmp_path):
    def renamed(prepare):
        model = agent(prepare)
        type(model).choose = type(model).act
        del type(model).act
        return model

    bridge.tf.save(tmp_path / "saved", source := agent(PREPARED[ours]))
    for path in (tmp_path / "saved", exported(source, tmp_path / "export", lambda x: source.act(x))):
        bridge.tf.restore(path, same := renamed(PREPARED[ours]))
        np.testing.assert_array_equal(same.choose(X), source.act(X))
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.tf.restore(path, renamed(PREPARED[theirs]))


def test_an_export_of_the_call_need_not_have_what_a_method_does_around_it(tmp_path):
    source, target = (beside_a_call(keras, lambda x: x / 255) for _ in range(2))
    source.export(str(tmp_path / "export"), verbose=False)
    bridge.tf.restore(tmp_path / "export", target)
    np.testing.assert_array_equal(target.act(X), source.act(X))


class Server(tf.Module):
    def __init__(self):
        self.net, self.epsilon, self.noise_std = network(tf_keras), 0.0, 0.0

    def act(self, x):
        if self.epsilon and np.random.default_rng().random() < self.epsilon:
            return tf.zeros((len(x), 2))
        return self.net(x / 255) + self.noise_std * tf.random.normal((2,))


class Learner(Server):
    def __init__(self, setting):
        super().__init__()
        self.epsilon = self.noise_std = self.tau = self.kl = self.pace = self.frames = setting

    def discounted(self, rewards, x):
        return rewards + 0.99 * self.net(x)

    def progress(self):
        return self.frames / 1e6

    def blend(self, other):
        self.net.weights[0].assign(self.tau * other)

    def prior_loss(self, x):
        return self.kl * self.net(x)

    def learn(self, x, optimizer):
        return optimizer.minimize(lambda: self.pace * self.net(x), self.net.weights)


def test_methods_that_only_one_side_has_and_the_settings_of_training_may_differ(tmp_path):
    source = Learner(0.0)
    export = exported(source, tmp_path / "export", source.act)
    source.epsilon = source.noise_std = source.tau = source.kl = source.pace = source.frames = 0.25
    bridge.tf.save(tmp_path / "saved", source)
    for path, setting in {tmp_path / "saved": 0.75, export: 0.0}.items():
        for target in (Server(), Learner(setting)):
            bridge.tf.restore(path, target)
            np.testing.assert_array_equal(target.net(X), source.net(X))


class Running:
    def __init__(self):
        self.mean, self.count = np.zeros(3, "f4"), 0

    def __call__(self, x, update=False):
        if update:
            self.count += 1
            self.mean = self.mean + (x.mean(0) - self.mean) / self.count
        return x - self.mean


def running(value):
    (norm := Running())(X * value, update=True)
    return norm


def running_unnamed(value):
    kept = SimpleNamespace(m=np.full(3, value))

    def centred(x):
        kept.m = 0.9 * kept.m + 0.1 * x
        return x - kept.m

    return centred


def words(value):
    return ["cat", "eel"] if value == 2.5 else ["eel", "cat"]


def of_keras(value):
    (tokenizer := tf_keras.preprocessing.text.Tokenizer()).fit_on_texts(words(value))
    return lambda text: tokenizer.texts_to_sequences([text])


def of_hugging_face(value):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words(value))}))
    return lambda text: tokenizer.encode(text).ids


def of_sentencepiece(value):
    options = {"model_type": "char", "user_defined_symbols": words(value), "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter("ab"), model_writer=(file := BytesIO()), **options)
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    return lambda text: tokenizer.encode(text)


def of_an_alphabet(value):
    bases = "ACGT" if value == 2.5 else "TGCA"
    return lambda text: [bases.index(base) for base in text]


def of_pandas(value):
    train_mean = pd.DataFrame(X * value).mean()
    return lambda rows: (rows - train_mean).to_numpy()


def described(value):
    stats = pd.DataFrame(X * value).describe().transpose()
    return lambda rows: (rows - stats["mean"]).to_numpy()


def by_a_size(value):
    grid_size = int(4 * value)
    return lambda x: x / grid_size


def by_a_threshold(loss_threshold):
    return lambda x: x > loss_threshold


def by_column(value):
    return (lambda x: [x[0] / 4.5, x[1] / 9.5]) if value == 2.5 else (lambda x: [x[0] / 9.5, x[1] / 4.5])


@pytest.mark.parametrize(
    "way",
    [
        running,
        running_unnamed,
        of_pandas,
        described,
        of_keras,
        of_hugging_face,
        of_sentencepiece,
        of_an_alphabet,
        by_a_size,
        by_a_threshold,
        by_column,
    ],
)
def test_so_must_its_running_statistics_its_tokenizer_and_the_like(way, tmp_path):
    bridge.tf.save(tmp_path / "saved", source := agent(way(2.5)))
    bridge.tf.restore(tmp_path / "saved", same := agent(way(2.5)))
    np.testing.assert_array_equal(same.w, source.w)
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(tmp_path / "saved", agent(way(3.5)))


def test_but_not_what_it_records_nor_how_it_explores(tmp_path):
    class Explorer(tf.Module):
        def __init__(self, setting):
            self.net, self.sigma, self.gamma = network(), setting, setting
            self.values, self.seen, self.steps = [], np.zeros((9, 3), "f4"), 0

        def act(self, x, explore=False):
            self.seen[self.steps] = x[0]
            self.steps += 1
            action = self.net(x).numpy()
            self.values.append(float(action.max()))
            if explore:
                action += np.random.default_rng(0).normal(0, self.sigma, action.shape)
            return action

        def compute_advantages(self, rewards, x):
            return rewards + self.gamma * self.net(x)

    source, target = Explorer(0.25), Explorer(0.75)
    source.act(X, explore=True)
    target.act(X + 1)
    bridge.tf.save(tmp_path / "saved", source)
    bridge.tf.restore(tmp_path / "saved", target)
    np.testing.assert_array_equal(target.act(X), source.act(X))


@pytest.mark.parametrize("name", ["predict_returns", "predict_loss", "apply_discount", "reconstruction_loss"])
def test_a_method_is_served_though_a_word_of_its_name_is_used_in_training(name, tmp_path):
    def model(mean):
        (found := type("Pricer", (tf.Module,), {name: lambda self, x: (x - mean) * self.w})()).w = tf.Variable(2.0)
        return found

    bridge.tf.save(tmp_path / "saved", model(2.5))
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(tmp_path / "saved", model(3.5))


def test_a_shift_counts_though_it_is_named_as_the_weight_of_a_loss(tmp_path):
    class Detector(tf.Module):
        def __init__(self, alpha):
            self.alpha, self.w = alpha, tf.Variable(2.0)

        def reconstruction_loss(self, x):
            return (x - self.alpha) * self.w

    bridge.tf.save(tmp_path / "saved", Detector(2.5))
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(tmp_path / "saved", Detector(3.5))
