"""What int8 and 16-bit weights cost trained models. `pytest -s` shows the figures."""

import re
from pydoc_data.topics import topics

import numpy as np
import pytest

from tests.support import examples, resemblyzer, silero

pronounce = examples.load("pronounce")

# name: (how to convert a network given a sample, the most error on input outside the sample)
FORMS = {
    "quantize()": (lambda net, sample: net.quantize(), 0.02),
    "quantize(sample)": (lambda net, sample: net.quantize(sample), 0.02),
    "quantize(sample, 0.005)": (lambda net, sample: net.quantize(sample, 0.005), 0.005),
    "int16": (lambda net, sample: net.quantize(dtype="int16"), 5e-4),
    "bfloat16": (lambda net, sample: net.astype("bfloat16"), 0.005),
    "float16": (lambda net, sample: net.astype("float16"), 0.001),
}


def converted(label, net, sample, held_out, bounds=None):
    """Each form of `net` by name, once its error against float64 is checked."""
    exact, forms = net.astype("float64")(**held_out)[0], {}
    for name, (convert, bound) in FORMS.items():
        forms[name] = narrow = convert(net, sample)
        error = np.linalg.norm(narrow(**held_out)[0] - exact) / np.linalg.norm(exact)
        desc = narrow.desc
        print(f"{label:12} {name:24} {desc.input_weights_dtype} {desc.weights_dtype} {error:.3%}")
        assert 0 < error < (bounds or {}).get(name, bound)
    return forms


def test_voice_activity():
    parts = silero.Parts()
    sample, held_out = ({"x": parts.features(half)} for half in np.split(silero.sample_frames(), 2))
    exact = parts.probabilities(parts.lstm(**held_out)[0]) > 0.5
    for name, narrow in converted("silero-vad", parts.lstm, sample, held_out).items():
        changed = ((parts.probabilities(narrow(**held_out)[0]) > 0.5) != exact).sum()
        print(f"{name:24} changes {changed} of {len(exact)} decisions")
        assert changed <= 0.01 * len(exact)


@pytest.mark.parametrize("layers", [3, 1])
def test_a_speaker_encoder_that_reads_raw_powers(layers):
    """With every matrix in int8 it is 30% off, and in int16 0.7%."""
    net, x = resemblyzer.lstm(layers), resemblyzer.mel_powers()
    bounds = {"quantize()": 0.08, "int16": 1e-3, "bfloat16": 0.01, "quantize(sample)": 0.025}
    converted(f"{layers} x 256", net, {"x": x[:, ::2]}, {"x": x[:, 1::2]}, bounds)


def test_pronunciation():
    pronouncer = pronounce.Pronouncer()
    words = sorted(set(re.findall(r"\b[a-z]{3,14}\b", " ".join(topics.values()))))
    sample, held_out = words[::20], words[1::4]

    def inputs(words):
        """Of the encoder, and of the decoder as it says these words in float32."""
        x, lengths = pronouncer.embed(words)
        spoken = [["<s>", *phonemes] for phonemes in pronouncer(words)]
        codes = np.zeros((max(map(len, spoken)), len(words)), int)
        for row, phonemes in enumerate(spoken):
            codes[: len(phonemes), row] = [pronounce.PHONEMES.index(name) for name in phonemes]
        return {"x": x, "lengths": lengths}, {
            "x": pronouncer.arrays["dec_emb"][codes],
            "state": pronouncer.encoder(x, lengths=lengths)[1],
            "lengths": [len(phonemes) for phonemes in spoken],
        }

    for_encoder, for_decoder = zip(inputs(sample), inputs(held_out), strict=True)
    encoders = converted("g2p encoder", pronouncer.encoder, *for_encoder)
    decoders = converted("g2p decoder", pronouncer.decoder, *for_decoder)
    exact = pronouncer(held_out)
    for name in FORMS:
        pronouncer.encoder, pronouncer.decoder = encoders[name], decoders[name]
        changed = sum(a != b for a, b in zip(pronouncer(held_out), exact, strict=True))
        print(f"{name:24} changes {changed} of {len(exact)} words")
        assert changed <= 0.03 * len(exact)
