"""Wrote activation.pickle.gz, with the package of commit 6823164. Do not run it again."""

import gzip
import pickle
from pathlib import Path

import numpy as np

import rnnprims as rp
from tests.support.user_activation import Doubled

if __name__ == "__main__":
    net = rp.RNN(5, 6, activations=Doubled("tanh"), seed=0)
    x = np.random.default_rng(0).standard_normal((4, 3, 5), np.float32)
    file = Path(__file__).parent / "activation.pickle.gz"
    file.write_bytes(gzip.compress(pickle.dumps((net, x, net(x)))))
