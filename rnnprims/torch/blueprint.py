"""What a module computes, and how its parameters stand for plain weights.

An operator of PyTorch takes only tensors, numbers and strings, so a blueprint travels as a key.
Keys are the same in every process, because compiled graphs that hold them are cached on disk.
"""

import ast
import dataclasses
import functools
import hashlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from rnnprims.cells import Cell, Lstm, Rnn
from rnnprims.cells.base import Traced
from rnnprims.conf.desc import RnnDesc, interface_of, programs_of, wiring_of
from rnnprims.conf.layout import plain_shapes
from rnnprims.conf.parameters import PAIRED, ROW_MAJOR, Concatenate, Parameters
from rnnprims.network.model import Model, stored_model
from rnnprims.runtime import options
from rnnprims.runtime.backend import Array
from rnnprims.torch.context import has_storage, is_copy_on_write, is_plain
from rnnprims.torch.storage import check_storage
from rnnprims.weights import conventions
from rnnprims.weights.plain import PlainWeights, snapshot


class Blueprint:
    """A descriptor and its list of parameters.

    Args:
        order: of the parameters: see `conf.parameters`.
        one_step: the module is one of torch.nn's cells. Its x has no axis of time, its states
            have none of layers, and it returns no y.
    """

    def __init__(self, desc: RnnDesc, order: str, one_step: bool = False) -> None:
        self.desc, self.order, self.one_step = desc, order, one_step
        self._parameters = Parameters(plain_shapes(desc), programs_of(desc)[0], order)
        self.arrays, count = self._parameters.arrays, desc.num_directions
        self.shapes = [shape for _, _, shape in self.arrays]
        self.names = [  # as torch.nn's modules call them
            name if one_step else f"{name}_l{cell // count}" + "_reverse" * (cell % count)
            for cell, name, _ in self.arrays
        ]
        self.interface = interface_of(desc, programs_of(desc, training=True)[0])
        self.n_side_outputs = len(self.interface.output_sizes) - 1
        self.operations: dict[object, Any] = {}  # kept here, so that they go when it does
        if len(set(self.names)) < len(self.names):
            raise ValueError(f"cell: expected weights with distinct names, found {self.names}")

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def check_shapes(self, parameters: Sequence[Array], owner: str = "") -> None:
        if len(parameters) != len(self.names):
            raise ValueError(f"weights: expected {self.names}, found {len(parameters)} tensors")
        for name, shape, parameter in zip(self.names, self.shapes, parameters, strict=True):
            if (found := tuple(parameter.shape)) != shape:
                raise ValueError(f"{owner}{name}: expected shape {shape}, found {found}")

    def check_values(self, parameters: Sequence[Any], owner: str = "") -> None:
        """That each can be copied as real numbers. Errors put `owner` before its name."""
        for name, tensor in zip((owner + name for name in self.names), parameters, strict=False):
            options.instance(name, tensor, Tensor, "a tensor")
            if not tensor.is_floating_point():
                raise TypeError(f"{name}: expected real numbers, found {tensor.dtype}")
            if tensor.is_meta:
                raise ValueError(f"{name}: expected values, found a tensor on the meta device")
            check_storage(name, tensor)
        self.check_shapes(parameters, owner)

    def plain_weights(self, parameters: Sequence[Array], concatenate: Concatenate) -> PlainWeights:
        self.check_shapes(parameters)
        return self._parameters.plain_weights(parameters, concatenate)

    def model(self, parameters: Sequence[Tensor], **changes: Any) -> Model:
        """On the CPU, with a copy of these parameters, and with `changes` to the descriptor."""
        desc = dataclasses.replace(self.desc, dtype=dtype_of(parameters), **changes)
        weights = self.plain_weights([*arrays_of(parameters)], np.concatenate)
        return stored_model(desc, snapshot(weights, desc))


def dtype_of(parameters: Sequence[Tensor]) -> str:
    return "float64" if parameters and parameters[0].dtype is torch.float64 else "float32"


def arrays_of(parameters: Sequence[Tensor]) -> Iterator[np.ndarray]:
    """Views, where they can be. After `Tensor.numpy` a storage could never be resized, so FSDP
    could not free it. A sealed one is copied, since a view would count as a write: see `watch`."""
    dtype = getattr(torch, dtype_of(parameters))
    for tensor in map(Tensor.detach, parameters):
        is_dense = is_plain(tensor) and has_storage(tensor)  # DLPack would not notice a wrapper
        if is_dense and not (tensor.is_neg() or is_copy_on_write(tensor)):
            yield np.from_dlpack(tensor.to("cpu", dtype))
        else:
            yield tensor.to("cpu", dtype, copy=True).numpy()


# A blueprint of a `Recurrent` lives as long as a module or an autograd graph holds it.
_registered: weakref.WeakValueDictionary[str, Blueprint] = weakref.WeakValueDictionary()
_kept: set[Blueprint] = set()
registered = _registered.get


def register(desc: RnnDesc, training: bool) -> tuple[str, Blueprint]:
    """The key and the blueprint of a network of any cell, as `desc` traced it. Two share a key only
    if they compute alike. Unless it is for `training`, even its gradients are those of inference.
    """
    programs = {
        (bool(direction), mode): program
        for mode in (False, True)
        for direction, program in enumerate(programs_of(desc, mode and training))
    }
    equations = [(p.listing, p.scalars, *wiring_of(p)) for p in programs.values()]
    sizes = desc.num_layers, desc.weight_shapes(0), desc.input_size
    identity = repr((equations, sizes, desc.direction, desc.merge, desc.fpmath))
    key = f"{type(desc.cell).__name__}#{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    if known := registered(key):
        return key, known
    cell = Traced(desc.cell, programs)
    shared = dataclasses.replace(desc, cell=cell, batch_first=False, dropout=0.0)  # as calls differ
    return key, _registered.setdefault(key, Blueprint(shared, ROW_MAJOR))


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
    """The same for one of torch.nn's cells, whose `mode` is "LSTM", "GRU" or "RNN"."""
    if mode == "RNN":
        if (nonlinearity := module.nonlinearity) not in ("tanh", "relu"):
            raise RuntimeError(f"Unknown nonlinearity: {nonlinearity}")  # as torch.nn words it
        mode = "RNN_TANH" if nonlinearity == "tanh" else "RNN_RELU"
    return f"{mode}_CELL {module.input_size} {module.hidden_size} 1 0 {1 if bias else 0} 1"


def find(key: str) -> Blueprint:
    if plan := _standard(key) or registered(key):
        return plan
    raise ValueError(f"network: expected a Recurrent that this process holds, found {key}")


@functools.lru_cache(256)
def _standard(key: str) -> Blueprint | None:
    """None unless the key is that of one of torch.nn's modules."""
    name, *numbers = key.split()
    if (mode := name.removesuffix("_CELL")) not in ("LSTM", "GRU", "RNN_TANH", "RNN_RELU"):
        return None
    input_size, hidden_size, layers, proj_size, bias, directions = map(ast.literal_eval, numbers)
    cell: Cell = Lstm(proj_size=proj_size) if mode == "LSTM" else conventions.TorchGru()
    if mode not in ("LSTM", "GRU"):
        cell = Rnn(activations=mode.removeprefix("RNN_"))
    direction = "bi_concat" if directions == 2 else "l2r"
    desc = RnnDesc(cell, input_size, hidden_size, layers, direction=direction, bias=bool(bias))
    return Blueprint(desc, PAIRED, one_step=mode != name)
