"""The LSTM of Resemblyzer's speaker encoder (Resemble AI, Apache 2.0), and speech for it."""

import io

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

import rnnprims as rp
from tests.support import examples, silero


def lstm(layers):
    return rp.from_torch(torch_lstm(layers))


def torch_lstm(layers):
    """The first so many of its three."""
    data = examples.load("wheels").read("Resemblyzer", "0.1.4", "resemblyzer/pretrained.pt")
    state = torch.load(io.BytesIO(data), "cpu", weights_only=True)["model_state"]
    module = torch.nn.LSTM(40, 256, layers)
    module.load_state_dict({name: state[f"lstm.{name}"] for name in module.state_dict()})
    return module


def mel_powers():
    """The example recording at -30 dB, as 18 pieces of 1.6 seconds: (160, 18, 40)."""
    audio = silero.sample_frames()[:, silero.voice_activity.CONTEXT :].ravel()
    frames = sliding_window_view(audio * 10**-1.5 / audio.std(), 400)[::160][: 18 * 160]
    powers = abs(np.fft.rfft(frames * np.hanning(401)[:-1])) ** 2
    # Slaney's scale is linear up to 1 kHz. Each filter is a triangle with an area of 1.
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), 42)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    filters = [
        np.interp(np.arange(201) * 40, corners, [0, 2 / np.ptp(corners), 0])
        for corners in sliding_window_view(edges, 3)
    ]
    return (powers @ np.transpose(filters)).reshape(18, 160, 40).swapaxes(0, 1)
