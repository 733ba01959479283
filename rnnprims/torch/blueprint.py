"""What a module computes, and how its parameters stand for plain weights.

An operator of PyTorch takes only tensors, numbers and strings, so a blueprint travels as a key.
Keys are the same in every process, because compiled graphs that hold them are cached on disk.
"""

import dataclasses
import functools
import hashlib
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from torch import nn

from rnnprims.cells import Cell, Lstm, Rnn
from rnnprims.cells.base import Traced
from rnnprims.conf.desc import RnnDesc, programs_of
from rnnprims.network.layers import Network
from rnnprims.runtime.backend import Array
from rnnprims.weights import conventions, flat
from rnnprims.weights.plain import Holder, PlainWeights, Span

Concatenate = Callable[[Any], Array]  # NumPy's or PyTorch's

_MATRIX_NAMES = {ours: theirs for theirs, ours in conventions.MATRICES.items()}
_MATRIX_NAMES["projection"] = "weight_hr"
_OPTIONS = (
    "cell", "input_size", "hidden_size", "num_layers", "direction", "merge", "bias", "skip_input",
    "fpmath",
)  # fmt: skip


def attribute_name(parameter: flat.Parameter, one_step: bool) -> str:
    """What torch.nn's module calls the parameter. Its cells, of `one_step`, add no suffix."""
    suffix = f"_l{parameter.layer}" + "_reverse" * parameter.direction
    return parameter.name if one_step else parameter.name + suffix


class Slot(NamedTuple):
    """One plain weight, and the parameter that holds it."""

    name: str
    shape: tuple[int, ...]
    position: int  # among the parameters; that of the first, if there are two biases
    is_matrix: bool


class Blueprint:
    """A descriptor and its list of parameters.

    A plain matrix (width, G, H) is kept as (G * H, width). The methods take NumPy arrays and
    tensors alike, and copy nothing but biases.

    Args:
        two_biases: the bias is torch.nn's pair of `bias_ih` and `bias_hh`.
        one_step: the module is one of torch.nn's cells. Its x has no axis of time, its states
            have none of layers, and it returns no y.
    """

    def __init__(self, desc: RnnDesc, two_biases: bool, one_step: bool = False) -> None:
        self.desc, self.one_step = desc, one_step
        self.operations: dict[object, Any] = {}  # kept here, so that they go when it does
        self.names: list[str] = []
        self.shapes: list[tuple[int, ...]] = []
        self._two_biases = two_biases and desc.bias
        self._bias_size = len(desc.cell.gates) * desc.hidden_size
        # The two biases are added, except for the last gates, where the plain bias has both.
        self._summed_gates = 2 * len(desc.cell.gates) - programs_of(desc)[0].n_bias
        self._cells = [
            [self._add(layer, direction, *weight) for weight in desc.weight_shapes(layer).items()]
            for layer in range(desc.num_layers)
            for direction in range(desc.num_directions)
        ]
        if len(set(self.names)) < len(self.names):
            raise ValueError(f"cell: expected weights with distinct names, found {self.names}")

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _add(self, layer: int, direction: int, name: str, shape: tuple[int, ...]) -> Slot:
        slot = Slot(name, shape, len(self.names), name in _MATRIX_NAMES)
        parameters = {name: shape}
        if slot.is_matrix:
            parameters = {_MATRIX_NAMES[name]: (math.prod(shape[1:]), shape[0])}
        elif name == "bias" and self._two_biases:
            parameters = dict.fromkeys(("bias_ih", "bias_hh"), (self._bias_size,))
        for entry in parameters.items():
            parameter = flat.Parameter(layer, direction, *entry)
            self.names.append(attribute_name(parameter, self.one_step))
            self.shapes.append(entry[1])
        return slot

    def check_shapes(self, parameters: Sequence[Array]) -> None:
        if len(parameters) != len(self.names):
            raise ValueError(f"weights: expected {self.names}, found {len(parameters)} tensors")
        for name, shape, parameter in zip(self.names, self.shapes, parameters, strict=True):
            if parameter.shape != shape:
                raise ValueError(f"{name}: expected shape {shape}, found {tuple(parameter.shape)}")

    def plain_weights(self, parameters: Sequence[Array], concatenate: Concatenate) -> PlainWeights:
        self.check_shapes(parameters)
        cells = []
        for slots in self._cells:
            cell: dict[str, Any] = {}
            for name, shape, position, is_matrix in slots:
                array = parameters[position]
                if self._two_biases and not is_matrix:
                    pair = array, parameters[position + 1]
                    cell[name] = self._joined_bias(pair, concatenate)
                else:
                    cell[name] = (array.T if is_matrix else array).reshape(shape)
            cells.append(cell)
        return cells

    def _joined_bias(self, pair: Sequence[Array], concatenate: Concatenate) -> Array:
        first, second = (bias.reshape(-1, self.desc.hidden_size) for bias in pair)
        bias, summed = first + second, self._summed_gates
        if summed == len(bias):
            return bias
        return concatenate((bias[:summed], first[summed:], second[summed:]))

    def holders(self, first: int) -> tuple[Holder, ...]:
        """Which of a call's tensors hold each plain weight, if the parameters start at position
        `first`. The same goes for their gradients."""
        size, summed = self._bias_size, self._summed_gates * self.desc.hidden_size

        def holder(slot: Slot) -> Holder:
            position = first + slot.position
            if slot.is_matrix or not self._two_biases:
                return position
            apart = Span(position + 1, summed, size, size - summed)
            return Span(position, 0, 0, size), Span(position + 1, 0, 0, summed), apart

        return tuple(holder(slot) for slots in self._cells for slot in slots)

    def network(self, parameters: Sequence[np.ndarray], **options: Any) -> Network:
        """With a copy of these parameters, and in their dtype."""
        return Network(
            **{option: getattr(self.desc, option) for option in _OPTIONS} | options,
            dtype=parameters[0].dtype,
            weights=self.plain_weights(parameters, np.concatenate),
        )


# A blueprint of a `Recurrent` lives as long as a module or an autograd graph holds it.
_registered: weakref.WeakValueDictionary[str, Blueprint] = weakref.WeakValueDictionary()
_kept: set[Blueprint] = set()


def register(desc: RnnDesc, training: bool) -> tuple[str, Blueprint]:
    """The key and the blueprint of a network of any cell, as `desc` traced it. Two share a key only
    if they compute alike. Unless it is for `training`, even its gradients are those of inference.
    """
    programs = {
        (bool(direction), mode): program
        for mode in (False, True)
        for direction, program in enumerate(programs_of(desc, mode and training))
    }
    equations = [(program.listing, program.scalars) for program in programs.values()]
    sizes = desc.num_layers, desc.weight_shapes(0), desc.input_size
    identity = repr((equations, sizes, desc.direction, desc.merge, desc.fpmath))
    key = f"{type(desc.cell).__name__}#{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    cell = Traced(desc.cell, programs)
    shared = dataclasses.replace(desc, cell=cell, batch_first=False, dropout=0.0)  # as calls differ
    return key, _registered.setdefault(key, Blueprint(shared, two_biases=False))


def registered(key: str) -> Blueprint | None:
    return _registered.get(key)


def keep(key: str) -> None:
    """For a compiled graph, which has only the key, and whose backward may outlive the module."""
    if plan := registered(key):
        _kept.add(plan)


def key_of(module: nn.RNNBase) -> str:
    """The key of one of torch.nn's networks. It says all, so it needs no registration."""
    return (
        f"{module.mode} {module.input_size} {module.hidden_size} {module.num_layers} "
        f"{module.proj_size} {1 if module.bias else 0} {2 if module.bidirectional else 1}"
    )


def key_of_cell(module: nn.RNNCellBase, mode: str, bias: bool) -> str:
    """The same for one of torch.nn's cells, whose `mode` is that of the network."""
    return f"{mode}_CELL {module.input_size} {module.hidden_size} 1 0 {1 if bias else 0} 1"


def find(key: str) -> Blueprint:
    if "#" not in key:
        return _parse(key)
    if plan := _registered.get(key):
        return plan
    raise ValueError(f"network: expected a Recurrent that this process holds, found {key}")


@functools.lru_cache(256)
def _parse(key: str) -> Blueprint:
    name, *numbers = key.split()
    mode = name.removesuffix("_CELL")
    input_size, hidden_size, layers, proj_size, bias, directions = map(int, numbers)
    cell: Cell = Lstm(proj_size=proj_size) if mode == "LSTM" else conventions.TorchGru()
    if mode not in ("LSTM", "GRU"):
        cell = Rnn(activations=mode.removeprefix("RNN_"))
    direction = "bi_concat" if directions == 2 else "l2r"
    desc = RnnDesc(cell, input_size, hidden_size, layers, direction=direction, bias=bool(bias))
    return Blueprint(desc, two_biases=True, one_step=mode != name)
