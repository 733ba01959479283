"""Finds the speech in a recording with silero-vad, a frame at a time as from a microphone.

    python examples/voice_activity.py [recording.wav] [--dtype int16]

The whole model runs in `rnnprims.onnx.InferenceSession`: its LSTM on rnnprims, and the rest on ONNX
Runtime. Only the import differs from a program for ONNX Runtime alone.
The model is by the Silero Team, and the default recording is the sample conversation of
pyannote.audio. Both packages are under the MIT licence.
"""

import argparse
import io
import wave
from typing import BinaryIO

import numpy as np
import wheels
from numpy.lib.stride_tricks import sliding_window_view

from rnnprims.onnx import InferenceSession

RATE = 16_000
FRAME, CONTEXT = 512, 64  # samples: each step sees a frame, after the end of the one before


def model_file(name: str = "silero_vad.onnx") -> bytes:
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


def speech_probabilities(session: InferenceSession, frames: np.ndarray) -> np.ndarray:
    state, rate, found = np.zeros((2, 1, 128), np.float32), np.array(RATE), []
    for frame in frames:
        probability, state = session.run(None, {"input": frame[None], "state": state, "sr": rate})
        found.append(probability.item())
    return np.array(found)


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
    session = InferenceSession(model_file(), dtype=arguments.dtype)
    speech = speech_probabilities(session, frames) > 0.5
    edges = np.flatnonzero(np.diff(speech, prepend=False, append=False)) * FRAME / RATE
    for start, end in edges.reshape(-1, 2):
        print(f"speech from {start:6.2f} s to {end:6.2f} s")
    print(f"{speech.mean():.0%} of {len(speech) * FRAME / RATE:.1f} s is speech")


if __name__ == "__main__":
    main()
