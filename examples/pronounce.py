"""Pronounces English words with the trained GRU encoder and decoder of g2p-en.

    python examples/pronounce.py recurrent primitive

The model is by Kyubyong Park and Jongseok Kim, under the Apache License 2.0.
"""

import argparse
import io
import string

import numpy as np
import wheels

import rnnprims as rp

LETTERS = ["<pad>", "<unk>", "</s>", *string.ascii_lowercase]
_VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"
_UNSTRESSED = "B CH D DH F G HH JH K L M N NG P R S SH T TH UW V W Y Z ZH"
_SOUNDS = [vowel + stress for vowel in _VOWELS.split() for stress in "012"] + _UNSTRESSED.split()
PHONEMES = ["<pad>", "<unk>", "<s>", "</s>", *sorted(_SOUNDS)]  # ARPAbet, with digits for stress
START, END = PHONEMES.index("<s>"), PHONEMES.index("</s>")
MAX_PHONEMES = 32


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
        """The phonemes of each word, by greedy decoding."""
        x, lengths = self.embed(words)
        _, state = self.encoder(x, lengths=lengths, return_sequence=False)
        results: list[list[str]] = [[] for _ in words]
        codes, active = np.full(len(words), START), np.ones(len(words), int)
        for _ in range(MAX_PHONEMES):
            # A finished word has a length of 0, and costs no arithmetic.
            y, state = self.decoder(self.arrays["dec_emb"][codes][None], state, active)
            codes = (y[0] @ self.arrays["fc_w"].T + self.arrays["fc_b"]).argmax(axis=1)
            active[codes == END] = 0
            if not active.any():
                break
            for row in np.flatnonzero(active):
                results[row].append(PHONEMES[codes[row]])
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", default=["recurrent", "network", "activationist"])
    words = parser.parse_args().words
    for word, phonemes in zip(words, Pronouncer()(words), strict=True):
        print(f"{word:20} {' '.join(phonemes)}")


if __name__ == "__main__":
    main()
