"""Recurrent network primitives in oneDNN's style, compiled by Numba."""

from rnnprims import cells
from rnnprims.desc import RnnDesc

__version__ = "0.1.0"

__all__ = ["RnnDesc", "cells"]
