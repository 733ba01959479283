"""Cells written as a user would, with public names alone."""

from typing import Any

from rnnprims.cells import Cell, Step, relu, sigmoid, tanh


class UserLstm(Cell):
    gates = ("input", "forget", "candidate", "output")
    states = ("h", "c")

    def equations(self, step: Step) -> Any:
        h, c = step.states
        i, f, candidate, o = step.sums(h)
        c = sigmoid(f) * c + sigmoid(i) * tanh(candidate)
        return sigmoid(o) * tanh(c), c


class LiGru(Cell):
    """The light GRU, without its batch normalisation."""

    gates = ("update", "candidate")

    def equations(self, step: Step) -> Any:
        update, candidate = step.sums(step.h)
        update = sigmoid(update)
        return update * step.h + (1 - update) * relu(candidate)
