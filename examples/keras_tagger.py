"""Trains a bidirectional tagger in Keras, with `swap_layers` and without, on KERAS_BACKEND.

A token's tag says whether its two neighbours are equal. Sentences are padded with zeros.
"""

import argparse
import time
from collections.abc import Sequence

import keras
import numpy as np

from rnnprims.keras import swap_layers

STEPS, WORDS = 30, 3


def sentences(count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    lengths = rng.integers(STEPS // 2, STEPS + 1, (count, 1))
    tokens = rng.integers(1, WORDS + 1, (count, STEPS)) * (np.arange(STEPS) < lengths)
    padded = np.pad(tokens, ((0, 0), (1, 1)))
    return tokens, (padded[:, :-2] == padded[:, 2:]).astype("int32")


def tagger() -> keras.Model:
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((STEPS,), dtype="int32"),
            keras.layers.Embedding(WORDS + 1, 16, mask_zero=True),
            keras.layers.Bidirectional(keras.layers.LSTM(32, return_sequences=True)),
            keras.layers.Dense(32, "relu"),
            keras.layers.Dense(2, "softmax"),
        ]
    )


def main(arguments: Sequence[str] | None = None) -> list[list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--sentences", type=int, default=512)
    asked, curves = parser.parse_args(arguments), []
    for name, model in {"rnnprims": swap_layers(tagger()), "Keras": tagger()}.items():
        model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
        start = time.perf_counter()
        fit = model.fit(*sentences(asked.sentences), epochs=asked.epochs, shuffle=False, verbose=0)
        losses, seconds = fit.history["loss"], time.perf_counter() - start
        print(f"{name}: loss {losses[0]:.3f} to {losses[-1]:.3f} in {seconds:.1f} s, all included")
        curves.append(losses)
    return curves


if __name__ == "__main__":
    main()
