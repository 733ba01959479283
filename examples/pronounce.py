"""Pronounces English words with the trained GRU encoder and decoder of g2p-en.

    python examples/pronounce.py recurrent primitive

The model is by Kyubyong Park and Jongseok Kim, under the Apache License 2.0.
"""

import argparse
import io
import string

import numpy as np
import wheels
from numba import njit

import rnnprims as rp

LETTERS = ["<pad>", "<unk>", "</s>", *string.ascii_lowercase]
_VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"
_UNSTRESSED = "B CH D DH F G HH JH K L M N NG P R S SH T TH UW V W Y Z ZH"
_SOUNDS = [vowel + stress for vowel in _VOWELS.split() for stress in "012"] + _UNSTRESSED.split()
PHONEMES = ["<pad>", "<unk>", "<s>", "</s>", *sorted(_SOUNDS)]  # ARPAbet, with digits for stress
START, END = PHONEMES.index("<s>"), PHONEMES.index("</s>")
MAX_PHONEMES = 32


@njit
def decode(
    decoder: rp.Stream, embedding: np.ndarray, head: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    """One word's phoneme codes, greedily. No step of this loop goes through Python."""
    codes, code = np.empty(MAX_PHONEMES, np.int64), START
    y = np.empty(head.shape[1], np.float32)
    for position in range(MAX_PHONEMES):
        decoder.step(embedding[code], y)
        code = (head @ y + bias).argmax()
        if code == END:
            return codes[:position]
        codes[position] = code
    return codes


class Pronouncer:
    def __init__(self) -> None:
        checkpoint = wheels.read("g2p-en", "2.1.0", "g2p_en/checkpoint20.npz")
        self.arrays = dict(np.load(io.BytesIO(checkpoint)))
        self.encoder, self.decoder = self._gru("enc"), self._gru("dec")

    def _gru(self, prefix: str) -> rp.GRU:
        """The checkpoint holds each GRU as PyTorch's four parameters."""
        parts = [self.arrays[f"{prefix}_{name}"] for name in ("w_ih", "w_hh", "b_ih", "b_hh")]
        sizes = parts[0].shape[1], parts[1].shape[1]
        flat = np.concatenate([part.ravel() for part in parts])
        return rp.GRU(
            *sizes, weights=rp.from_flat(rp.RnnDesc(rp.cells.Gru(), *sizes), flat, "torch")
        )

    def embed(self, words: list[str]) -> tuple[np.ndarray, list[int]]:
        """The words as one padded (T, N, C) batch, and their lengths."""
        spellings = [[*word.lower(), "</s>"] for word in words]
        lengths = [len(spelling) for spelling in spellings]
        codes = np.zeros((max(lengths), len(words)), int)
        for row, spelling in enumerate(spellings):
            known = [letter if letter in LETTERS else "<unk>" for letter in spelling]
            codes[: len(known), row] = [LETTERS.index(letter) for letter in known]
        return self.arrays["enc_emb"][codes], lengths

    def __call__(self, words: list[str]) -> list[list[str]]:
        """The phonemes of each word. All are encoded as one batch, and then decoded in turn."""
        x, lengths = self.embed(words)
        _, state = self.encoder(x, lengths=lengths, return_sequence=False)
        tables = [self.arrays[name] for name in ("dec_emb", "fc_w", "fc_b")]
        stream, results = self.decoder.stream(), []
        for row in range(len(words)):
            stream.state = state[:, row : row + 1]
            results.append([PHONEMES[code] for code in decode(stream, *tables)])
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", default=["recurrent", "network", "activationist"])
    words = parser.parse_args().words
    for word, phonemes in zip(words, Pronouncer()(words), strict=True):
        print(f"{word:20} {' '.join(phonemes)}")


if __name__ == "__main__":
    main()
