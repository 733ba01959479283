"""Lists the likeliest pronunciations of English words, by a beam search in compiled code.

    python examples/beam_search.py --width 4 either tomato

Each row of a stream is one hypothesis. After each step, `select` hands every row the state of the
hypothesis that it continues. The model is that of pronounce.py.
"""

import argparse

import numpy as np
from numba import njit
from pronounce import END, MAX_PHONEMES, PHONEMES, START, Pronouncer

import rnnprims as rp


@njit
def search(
    decoder: rp.Stream, width: int, embedding: np.ndarray, head: np.ndarray, bias: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each hypothesis's codes, from START on and padded with END, and its log probability. The
    best comes first. All `width` rows of the stream start in the same state."""
    codes = np.full((width, MAX_PHONEMES + 1), END)
    scores = np.full(width, -np.inf)
    codes[:, 0], scores[0] = START, 0  # one hypothesis so far, or the beam would fill with copies
    for position in range(MAX_PHONEMES):
        logits = decoder.step(embedding[codes[:, position]]) @ head.T + bias
        totals = np.full(logits.shape, -np.inf)
        for row in range(width):
            if codes[row, position] == END:
                totals[row, END] = scores[row]
            else:
                shifted = logits[row] - logits[row].max()
                totals[row] = scores[row] + shifted - np.log(np.exp(shifted).sum())
        best = np.argsort(-totals.ravel())[:width]
        rows = best // len(bias)
        decoder.select(rows)
        codes, scores = codes[rows], totals.ravel()[best]
        codes[:, position + 1] = best % len(bias)
        if (codes[:, position + 1] == END).all():
            break
    return codes, scores


def pronunciations(model: Pronouncer, word: str, width: int) -> list[tuple[list[str], float]]:
    """With their log probabilities."""
    _, state = model.encoder(model.embed([word])[0], return_sequence=False)
    stream = model.decoder.stream(width)
    stream.state = state.repeat(width, axis=1)
    tables = [model.arrays[name] for name in ("dec_emb", "fc_w", "fc_b")]
    return [
        ([PHONEMES[code] for code in codes[1:] if code != END], score)
        for codes, score in zip(*search(stream, width, *tables), strict=True)
    ]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", default=["either", "tomato", "route"])
    parser.add_argument("--width", type=int, default=4, help="the hypotheses that are kept")
    chosen = parser.parse_args(arguments)
    if not 1 <= chosen.width <= len(PHONEMES):
        parser.error(f"--width: expected 1 to {len(PHONEMES)}, found {chosen.width}")
    model = Pronouncer()
    for word in chosen.words:
        for phonemes, score in pronunciations(model, word, chosen.width):
            print(f"{word:20} {np.exp(score):6.1%}  {' '.join(phonemes)}")


if __name__ == "__main__":
    main()
