"""Keras models, converted by tf2onnx."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf2onnx
from keras import layers

from tests.models.zoo import Tensors

keras.utils.set_random_seed(0)


def _convert(model: keras.Model, path: Path, batch: np.ndarray) -> list[Tensors]:
    for weight in model.weights:
        if len(weight.shape) == 1:  # Biases and BatchNorm start out as no-ops.
            weight.assign_add(np.random.uniform(0, 0.2, weight.shape))
    signature = [tf.TensorSpec((None, *batch.shape[1:]), batch.dtype, name="input")]
    function = tf.function(lambda x: {"output": model(x)})
    tf2onnx.convert.from_function(function, signature, output_path=str(path))
    return [{"input": batch[:1]}, {"input": batch}]


def cnn(path: Path) -> list[Tensors]:
    model = keras.Sequential(
        [
            keras.Input((64, 64, 3)),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(64, 3, strides=2, padding="same"),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.SeparableConv2D(96, 3, activation="swish"),
            layers.AveragePooling2D(2, padding="same"),
            layers.Flatten(),
            layers.Dense(64, activation="relu"),
            layers.Dense(10, activation="softmax"),
        ]
    )
    return _convert(model, path, np.random.normal(0, 3, (4, 64, 64, 3)).astype(np.float32))


def lstm(path: Path) -> list[Tensors]:
    model = keras.Sequential(
        [
            keras.Input((40,), dtype="int32"),
            layers.Embedding(1000, 64, embeddings_initializer="he_normal"),
            layers.Bidirectional(layers.LSTM(64, return_sequences=True)),
            layers.LSTM(32),
            layers.Dense(4),
        ]
    )
    return _convert(model, path, np.random.randint(1000, size=(3, 40), dtype=np.int32))
