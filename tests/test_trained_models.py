"""The examples' trained models, on real input."""

import sys

import numpy as np
import onnxruntime
import pytest
from scipy.special import log_softmax

import rnnprims.onnx
from rnnprims import reference
from rnnprims.hosts.onnx_runtime import library
from tests.support import c_programs, examples, onnx_models, silero
from tests.support.gold import assert_close

pronounce = examples.load("pronounce")
voice_activity = examples.load("voice_activity")

# Standard American pronunciations.
DICTIONARY = {
    "cat": "K AE1 T",
    "network": "N EH1 T W ER2 K",
    "speech": "S P IY1 CH",
    "thing": "TH IH1 NG",
    "zoo": "Z UW1",
}


@pytest.fixture(scope="module")
def pronouncer():
    return pronounce.Pronouncer()


@pytest.fixture(scope="module")
def frames():
    return silero.sample_frames()


def test_words_are_pronounced_as_in_the_dictionary(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["pronounce.py", *DICTIONARY])
    pronounce.main()
    assert dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines()) == DICTIONARY


def test_a_beam_holds_distinct_pronunciations_with_their_true_probabilities(pronouncer, capsys):
    beam_search, arrays = examples.load("beam_search"), pronouncer.arrays
    spoken, scores = zip(*beam_search.pronunciations(pronouncer, "tomato", 5), strict=True)
    assert spoken[0] == pronouncer(["tomato"])[0] and len(set(map(tuple, spoken))) == 5
    assert list(scores) == sorted(scores, reverse=True)
    encoder, decoder = pronouncer.encoder, pronouncer.decoder
    _, state = reference.forward(encoder.desc, encoder.weights, pronouncer.embed(["tomato"])[0])
    for phonemes, score in zip(spoken, scores, strict=True):
        codes = [pronounce.PHONEMES.index(name) for name in ("<s>", *phonemes, "</s>")]
        x = arrays["dec_emb"][codes[:-1], None]
        y, _ = reference.forward(decoder.desc, decoder.weights, x, state)
        chances = log_softmax(y[:, 0] @ arrays["fc_w"].T + arrays["fc_b"], axis=1)
        assert score == pytest.approx(chances[range(len(y)), codes[1:]].sum(), abs=1e-4)
    beam_search.main(["--width", "2", "route"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(None, 2)[2] for line in lines] == ["R UW1 T", "R AW1 T"]


def test_both_grus_are_within_1e_5_of_float64(pronouncer):
    words = [*DICTIONARY, "a", "Floccinaucinihilipilification", "o'clock", "activationist"]
    encoder, decoder = pronouncer.encoder, pronouncer.decoder
    x, lengths = pronouncer.embed(words)
    y, state = encoder(x, lengths=lengths)
    exact_y, exact_state = reference.forward(encoder.desc, encoder.weights, x, None, lengths)
    assert_close((y, state), (exact_y, exact_state), 1e-5)

    spoken = [["<s>", *phonemes] for phonemes in pronouncer(words)]
    lengths = [len(phonemes) for phonemes in spoken]
    codes = np.zeros((max(lengths), len(words)), int)
    for row, phonemes in enumerate(spoken):
        codes[: len(phonemes), row] = [pronounce.PHONEMES.index(name) for name in phonemes]
    x = pronouncer.arrays["dec_emb"][codes]
    exact = reference.forward(decoder.desc, decoder.weights, x, exact_state, lengths)
    assert_close(decoder(x, state, lengths), exact, 1e-5)


def test_the_lstm_is_within_1e_5_of_float64(frames):
    parts = silero.Parts()
    lstm, x = parts.lstm, parts.features(frames)
    y, (h, c) = lstm(x)
    exact_y, (exact_h, exact_c) = reference.forward(lstm.desc, lstm.weights, x)
    assert_close((y, h), (exact_y, exact_h), 1e-5)
    np.testing.assert_allclose(c, exact_c, rtol=1e-5, atol=1e-5)


@onnx_models.needs_session
def test_speech_probabilities_match_onnx_runtime_on_the_whole_model(frames):
    ours, theirs = (
        kind(voice_activity.model_file(voice_activity.BY_FRAME), onnx_models.session_options())
        for kind in (rnnprims.onnx.InferenceSession, onnxruntime.InferenceSession)
    )
    assert [place.reason for place in ours.placements] == [None] * 4
    assert_close(*(voice_activity.speech_probabilities(s, frames) for s in (ours, theirs)), 1e-5)


def test_the_detector_matches_onnx_runtime_with_no_session(frames):
    session = onnxruntime.InferenceSession(voice_activity.model_file(voice_activity.BY_FRAME))
    expected = voice_activity.speech_probabilities(session, frames)
    assert_close(voice_activity.Detector()(frames), expected, 1e-5)


@pytest.mark.parametrize("refused", [pytest.param(False, marks=onnx_models.needs_session), True])
@pytest.mark.parametrize("options", [[], ["--dtype", "int8"], ["--dtype", "float16"]])
def test_the_printed_speech_is_where_the_recordings_labels_put_it(
    options, refused, monkeypatch, capsys
):
    monkeypatch.setattr(sys, "argv", ["voice_activity.py", *options])
    monkeypatch.setattr(library, "is_supported", lambda: not refused)
    voice_activity.main()
    output, errors = capsys.readouterr()
    assert errors.startswith("InferenceSession: expected Linux") == refused
    times = np.arange(0, 30, 0.01)
    found, labelled = np.zeros((2, len(times)), bool)
    for words in map(str.split, output.splitlines()[:-1]):
        found |= (float(words[2]) <= times) & (times < float(words[5]))
    for words in map(bytes.split, voice_activity.sample_file("sample.rttm").splitlines()):
        labelled |= (float(words[3]) <= times) & (times < float(words[3]) + float(words[4]))
    assert (found == labelled).mean() > 0.95


@c_programs.needs("cc")
def test_the_c_program_finds_the_same_speech_as_python(frames, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", ["voice_activity_in_c.py", "--folder", str(tmp_path)])
    assert examples.load("voice_activity_in_c").main() == 0
    found = [float(word) for word in capfd.readouterr().out.split() if "." in word]
    edges = np.diff(voice_activity.Detector()(frames) > 0.5, prepend=False, append=False)
    assert len(found) > 4
    assert found == [round(edge * 512 / 16_000, 2) for edge in np.flatnonzero(edges).tolist()]


@pytest.mark.parametrize("content", [b"", b"not a recording at all"])
def test_a_bad_recording_is_named(content, tmp_path, monkeypatch, capsys):
    (tmp_path / "bad.wav").write_bytes(content)
    monkeypatch.setattr(sys, "argv", ["voice_activity.py", str(tmp_path / "bad.wav")])
    with pytest.raises(SystemExit):
        voice_activity.main()
    assert "bad.wav: " in capsys.readouterr().err
