"""The shapes that are measured, and the least work that each needs."""

import math
from dataclasses import dataclass, replace

import numpy as np

GATES = {"lstm": 4, "gru": 3, "rnn": 1, "ligru": 2}


@dataclass(frozen=True)
class Shape:
    """A network and the size of its input. The GRU is linear-before-reset; the RNN uses tanh."""

    name: str
    cell: str
    layers: int
    steps: int
    batch: int
    input_size: int
    hidden_size: int
    bidirectional: bool = False
    ragged: bool = False

    def __str__(self) -> str:
        stack = f"{self.layers}x" * (self.layers > 1) + "bi" * self.bidirectional
        sizes = f"T={self.steps} N={self.batch} C={self.input_size} H={self.hidden_size}"
        return f"{stack}{self.cell.upper()} {sizes}" + " ragged" * self.ragged

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def n_states(self) -> int:
        return 2 if self.cell == "lstm" else 1

    @property
    def has_initial_state(self) -> bool:
        """A single step continues a sequence. Longer input starts from zeros."""
        return self.steps == 1

    @property
    def lengths(self) -> np.ndarray:
        """The real steps of each row, longest first. Ragged rows spread from T to T/4."""
        shortest = max(1, self.steps / 4) if self.ragged else self.steps
        return np.linspace(self.steps, shortest, self.batch).round().astype(np.int64)

    @property
    def input_sizes(self) -> list[int]:
        """The width of each layer's input."""
        return [self.input_size] + [self.directions * self.hidden_size] * (self.layers - 1)

    @property
    def weight_bytes(self) -> int:
        """Of the float32 matrices."""
        return 4 * self._weights_read(1, 1)

    @property
    def flops(self) -> int:
        """Of the matrix products. Padding and products with a zero state need none."""
        rows = int(self.lengths.sum())
        return 2 * self._weights_read(rows, rows - self.batch * (not self.has_initial_state))

    @property
    def bytes_read(self) -> int:
        """Of weights: the input's once, and the recurrent ones at each step that has a state."""
        return 4 * self._weights_read(1, self.steps - (not self.has_initial_state))

    @property
    def working_set(self) -> int:
        """The bytes that are read again and again: one recurrent matrix, or all of one step's."""
        if self.steps == 1:
            return self.weight_bytes
        return 4 * GATES[self.cell] * self.hidden_size**2

    def _weights_read(self, input_passes: int, recurrent_passes: int) -> int:
        columns = self.directions * GATES[self.cell] * self.hidden_size
        recurrent_rows = self.layers * self.hidden_size
        return columns * (input_passes * sum(self.input_sizes) + recurrent_passes * recurrent_rows)


# From deployed models, DeepBench and benchdnn. The numbers are layers, T, N, C and H.
SUITE = {
    shape.name: shape
    for shape in (
        Shape("vad_step", "lstm", 1, 1, 1, 128, 128),
        Shape("vad_clip", "lstm", 1, 937, 1, 128, 128),
        Shape("sensor", "lstm", 1, 100, 1, 64, 64),
        Shape("deepbench_device", "lstm", 1, 150, 1, 256, 256),
        Shape("gnmt_encoder", "lstm", 1, 30, 1, 1024, 1024),
        Shape("forecast", "lstm", 2, 100, 64, 8, 32),
        Shape("ocr", "lstm", 2, 80, 4, 288, 96, bidirectional=True),
        Shape("tagger", "lstm", 1, 50, 32, 100, 200, bidirectional=True, ragged=True),
        Shape("deepbench_batch", "lstm", 1, 25, 64, 512, 512),
        Shape("decoder_step", "gru", 1, 1, 1, 256, 256),
        Shape("denoiser", "gru", 2, 100, 1, 96, 96),
        Shape("text", "gru", 1, 50, 32, 256, 128, bidirectional=True, ragged=True),
        Shape("speech_batch", "gru", 1, 25, 32, 1024, 1024),
        Shape("deepbench_rnn", "rnn", 1, 672, 1, 32, 32),
    )
}

# These keep one call of a random shape to about a tenth of a second.
_MOST_WEIGHT_BYTES = 150_000_000
_MOST_FLOPS = 6e9
_MOST_BYTES_READ = 2e9


def random_shapes(count: int, seed: int) -> list[Shape]:
    """Shapes with H from 8 to 2048, N from 1 to 256 and 1 to 4 layers, in order of H."""
    rng = np.random.default_rng(seed)
    edges = np.geomspace(8, 2048, count + 1)
    return [
        _random_shape(rng, f"random_{i}", round(rng.uniform(edges[i], edges[i + 1])))
        for i in range(count)
    ]


def _random_shape(rng: np.random.Generator, name: str, hidden_size: int) -> Shape:
    def size(low: int, high: int) -> int:
        return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))

    single_step = rng.random() < 0.1
    while True:
        shape = Shape(
            name,
            cell=str(rng.choice(["lstm", "gru", "rnn"], p=[0.45, 0.4, 0.15])),
            layers=size(1, 4),
            steps=1 if single_step else size(4, 300),
            batch=size(1, 256),
            input_size=size(max(4, hidden_size // 8), 2 * hidden_size),
            hidden_size=hidden_size,
            bidirectional=rng.random() < 0.3,
        )
        ragged = shape.batch > 1 and not single_step and rng.random() < 0.35
        shape = replace(shape, ragged=ragged)
        if (
            shape.weight_bytes <= _MOST_WEIGHT_BYTES
            and shape.flops <= _MOST_FLOPS
            and shape.bytes_read <= _MOST_BYTES_READ
        ):
            return shape
