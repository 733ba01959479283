"""Finds the speech in a recording with silero-vad, a frame at a time as from a microphone.

    python examples/voice_activity.py [recording.wav] [--dtype int16]

The whole model runs in `rnnprims.onnx.InferenceSession`: its LSTM on rnnprims, and the rest on ONNX
Runtime. Only the class differs from a program for ONNX Runtime alone. Where our operator cannot
load, as on macOS, `Detector` takes the LSTM out with `from_onnx` and does the rest in NumPy.
The model is by the Silero Team, and the default recording is the sample conversation of
pyannote.audio. Both packages are under the MIT licence.
"""

import argparse
import io
import sys
import warnings
import wave
from typing import BinaryIO

import numpy as np
import onnx
import wheels
from numpy.lib.stride_tricks import sliding_window_view

import rnnprims as rp
import rnnprims.onnx

RATE = 16_000
FRAME, CONTEXT = 512, 64  # samples: each step sees a frame, after the end of the one before
BY_FRAME, BY_RECORDING = "silero_vad.onnx", "silero_vad_16k_sequence.onnx"


def model_file(name: str = BY_RECORDING) -> bytes:
    return wheels.read("silero-vad", "6.2.3", f"silero_vad/data/{name}")


def sample_file(name: str = "sample.wav") -> bytes:
    return wheels.read("pyannote.audio", "3.3.2", f"pyannote/audio/sample/{name}")


def read_frames(file: str | BinaryIO) -> np.ndarray:
    """A WAV file as (T, CONTEXT + FRAME) samples from -1 to 1."""
    with wave.open(file) as recording:
        channels, width, rate, count, *_ = recording.getparams()
        if (width, rate) != (2, RATE) or not count:
            raise ValueError(
                f"expected 16-bit samples at {RATE} Hz, found {count} of {8 * width} bits at {rate}"
            )
        samples = np.frombuffer(recording.readframes(count), "<i2").reshape(-1, channels)
    audio = np.pad(samples.mean(axis=1, dtype=np.float32) / 32768, (CONTEXT, -len(samples) % FRAME))
    return sliding_window_view(audio, CONTEXT + FRAME)[::FRAME]


def speech_probabilities(
    session: "rnnprims.onnx.InferenceSession", frames: np.ndarray
) -> np.ndarray:
    state, rate, found = np.zeros((2, 1, 128), np.float32), np.array(RATE), []
    for frame in frames:
        probability, state = session.run(None, {"input": frame[None], "state": state, "sr": rate})
        found.append(probability.item())
    return np.array(found)


def convolve(x: np.ndarray, kernel: np.ndarray, stride: int) -> np.ndarray:
    """(T, places, channels in) by a kernel of (channels out, channels in, taps)."""
    windows = sliding_window_view(x, kernel.shape[2], axis=1)[:, ::stride]
    return np.tensordot(windows, kernel, axes=[(2, 3), (1, 2)])


class Detector:
    """The same model on a whole recording, with no ONNX Runtime."""

    def __init__(self, dtype: str | None = None) -> None:
        model = onnx.load_from_string(model_file())
        self.lstm = rp.from_onnx(model)
        if dtype:
            is_integer = dtype.startswith("int")
            self.lstm = self.lstm.quantize(dtype=dtype) if is_integer else self.lstm.astype(dtype)
        self.arrays = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}

    def features(self, frames: np.ndarray) -> np.ndarray:
        """The LSTM's (T, 1, 128) input: a short spectrogram of each frame, encoded."""
        padded = np.pad(frames, [(0, 0), (0, CONTEXT)], "reflect")[..., None]
        spectrum = convolve(padded, self.arrays["stft.forward_basis_buffer"], stride=128)
        x = np.hypot(*np.split(spectrum, 2, axis=2))
        for index, stride in enumerate((1, 2, 2, 1)):
            kernel, bias = (self.arrays[f"encoder.{index}.{name}"] for name in ("weight", "bias"))
            x = np.maximum(convolve(np.pad(x, [(0, 0), (1, 1), (0, 0)]), kernel, stride) + bias, 0)
        return x

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """The probability of speech in each frame."""
        y, _ = self.lstm(self.features(frames))
        logits = convolve(np.maximum(y, 0), self.arrays["output.weight"], stride=1)
        return 1 / (1 + np.exp(-(logits + self.arrays["output.bias"]).ravel()))


def detect(frames: np.ndarray, dtype: str | None) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # that `dtype` reaches no node, said below
        session = rnnprims.onnx.InferenceSession(model_file(BY_FRAME), dtype=dtype)
    if reason := session.placements[0].reason:
        print(f"InferenceSession: {reason}", file=sys.stderr)
        print("Running the LSTM through from_onnx instead.", file=sys.stderr)
        return Detector(dtype)(frames)
    return speech_probabilities(session, frames)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recording", nargs="?", help="a 16-bit WAV file at 16 kHz")
    parser.add_argument("--dtype", choices=["int8", "int16", "float16", "bfloat16"])
    arguments = parser.parse_args()
    path = arguments.recording
    try:
        frames = read_frames(path or io.BytesIO(sample_file()))
    except (EOFError, OSError, ValueError, wave.Error) as error:
        parser.error(f"{path}: {str(error) or 'the file ends too soon'}")
    speech = detect(frames, arguments.dtype) > 0.5
    edges = np.flatnonzero(np.diff(speech, prepend=False, append=False)) * FRAME / RATE
    for start, end in edges.reshape(-1, 2):
        print(f"speech from {start:6.2f} s to {end:6.2f} s")
    print(f"{speech.mean():.0%} of {len(speech) * FRAME / RATE:.1f} s is speech")


if __name__ == "__main__":
    main()
