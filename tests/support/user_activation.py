"""A released pickle names this module."""

from rnnprims.cells import Activation


class Doubled(Activation):
    def __call__(self, step, x):
        return 2 * super().__call__(step, x)
