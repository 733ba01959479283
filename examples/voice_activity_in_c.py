"""Builds a C program around silero-vad's LSTM, and finds the speech in a recording with it.

    python examples/voice_activity_in_c.py [recording.wav] [--folder build]

The folder then has all that the program needs, with no Python: `vad.h` and `vad.o` from
`net.export`, and `layers.bin`, the weights of the convolutions in `voice_activity.c`.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import voice_activity

_CONVOLUTIONS = "encoder.0", "encoder.1", "encoder.2", "encoder.3", "output"


def build(folder: Path) -> Path:
    detector = voice_activity.Detector()
    detector.lstm.export(folder, "vad")
    names = [f"{layer}.{kind}" for layer in _CONVOLUTIONS for kind in ("weight", "bias")]
    arrays = [detector.arrays[name].ravel() for name in ("stft.forward_basis_buffer", *names)]
    np.concatenate(arrays).tofile(folder / "layers.bin")
    source, program = Path(__file__).with_name("voice_activity.c"), folder / "voice_activity"
    flags = "-std=c99", "-O2", "-Wall", "-Werror", "-I", folder
    subprocess.run(["cc", *flags, source, folder / "vad.o", "-lm", "-o", program], check=True)
    return program


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recording", nargs="?", help="a 16-bit WAV file at 16 kHz")
    parser.add_argument("--folder", type=Path, default="build", help="for the program")
    arguments = parser.parse_args()
    program = build(folder := arguments.folder.resolve())
    if not (recording := arguments.recording):
        (recording := folder / "sample.wav").write_bytes(voice_activity.sample_file())
    return subprocess.run([program, folder / "layers.bin", recording]).returncode


if __name__ == "__main__":
    sys.exit(main())
