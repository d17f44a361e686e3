"""Small models for inference, with as many kinds of content as their formats have."""

import numpy as np
from jax.experimental import jax2tf
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

from tests.frameworks import tf

v1 = tf.compat.v1
FUSED_NAME = ";".join(f"model/block_{number}/norm/FusedBatchNormV3" for number in range(50))


def table(kind, **fields):
    made = kind()
    vars(made).update(fields)
    return made


def write_tflite(path):
    """With the schema's own classes, since no converter here writes all of these."""
    buffers = [schema.BufferT()]

    def tensor(name, shape, kind, data, **fields):
        buffers.append(table(schema.BufferT, data=np.frombuffer(data, np.uint8)))
        return table(schema.TensorT, name=name, shape=shape, type=kind, buffer=len(buffers) - 1, **fields)

    listed = {"arraySegments": [0, 1, 1], "arrayIndices": [2]}
    listed = {name: table(schema.Int32VectorT, values=values) for name, values in listed.items()}
    columns = table(schema.DimensionMetadataT, format=1, arraySegmentsType=1, arrayIndicesType=1, **listed)
    levels = [table(schema.DimensionMetadataT, denseSize=2), columns]
    sparsity = table(schema.SparsityParametersT, traversalOrder=[0, 1], dimMetadata=levels)
    halves = table(schema.QuantizationParametersT, scale=[0.5], zeroPoint=[1])
    tensors = [
        tensor("codes", [1, 3], 17, b"\xf7\x08", quantization=halves),
        tensor("quarters", [5], 19, b"\xe4\x01"),
        tensor("words", [2], schema.TensorType.STRING, np.int32([2, 16, 17, 19]).tobytes() + b"abc"),
        tensor("sparse", [2, 3], schema.TensorType.FLOAT32, np.float32(7).tobytes(), sparsity=sparsity),
        tensor(FUSED_NAME, [1], schema.TensorType.FLOAT32, bytes(4)),
    ]
    model = table(schema.ModelT, buffers=buffers, subgraphs=[table(schema.SubGraphT, tensors=tensors)])
    path.parent.mkdir(exist_ok=True)
    flatbuffer_utils.write_model(model, str(path))
    return path


def write_saved_model(path):
    """TF1's kind is the smaller. It has a table, an asset, a constant and a compiled call."""
    (words := path.with_suffix(".txt")).write_text("a\nb\n")
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.string, (2,))
        ids = tf.lookup.StaticVocabularyTable(tf.lookup.TextFileInitializer(str(words), tf.string, -2, tf.int64, -1), 1)
        rows = tf.gather(v1.get_variable("rows", initializer=[1.0, 2, 3]), ids.lookup(x)) + np.float32([1, 2])
        y = jax2tf.convert(lambda rows: rows * np.float32([3, 4]), with_gradient=False)(rows)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(path), {"x": x}, {"y": y}, v1.tables_initializer())
    return path
