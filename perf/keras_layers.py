"""Keras's `train_on_batch` before and after `swap_layers`, on the backend of KERAS_BACKEND."""

import keras
import numpy as np

from perf.frameworks import OURS, race_on_all_cores
from perf.options import Options
from perf.report import Report
from perf.shapes import Shape
from perf.timing import Contender, check_agreement
from rnnprims.keras import restore_layers, swap_layers


def measure(options: Options) -> Report:
    title = f"Keras on {keras.backend.backend()}: train_on_batch"
    return race_on_all_cores(title, "Keras", options, _contenders)


def _contenders(shape: Shape, threads: int) -> dict[str, Contender]:
    rng, kind = np.random.default_rng(0), {"lstm": keras.layers.LSTM, "gru": keras.layers.GRU}
    x = rng.standard_normal((shape.batch, shape.steps, shape.input_size), np.float32)
    y = rng.standard_normal((shape.batch, 1), np.float32)

    def contender(is_swapped: bool) -> Contender:
        keras.utils.set_random_seed(0)
        layer = kind.get(shape.cell, keras.layers.SimpleRNN)(shape.hidden_size)
        model = keras.Sequential([keras.Input(x.shape[1:]), layer, keras.layers.Dense(1)])
        (swap_layers if is_swapped else restore_layers)(model).compile("sgd", "mse")
        return Contender(lambda: model.train_on_batch(x, y), lambda _: model.get_weights())

    field = {OURS: contender(True), "Keras": contender(False)}
    check_agreement(shape.name, *(each.outputs() for each in field.values()), 2e-4)
    return field
