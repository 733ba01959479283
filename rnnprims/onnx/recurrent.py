"""What the attributes and inputs of an RNN, LSTM or GRU node mean in our terms."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from rnnprims.cells import Activation, Gru, Lstm, Rnn
from rnnprims.cells.activations import ONNX_FORMULAS
from rnnprims.cells.standard import StandardCell
from rnnprims.conf.desc import RnnDesc
from rnnprims.onnx.graph import GraphValue, Node
from rnnprims.onnx.model import operator_name
from rnnprims.runtime import options
from rnnprims.weights import conventions
from rnnprims.weights.plain import PlainWeights

CELLS: dict[str, type[StandardCell]] = {"RNN": Rnn, "LSTM": Lstm, "GRU": Gru}
QUANTIZED_LSTM = "com.microsoft.DynamicQuantizeLSTM"
OPERATORS = (*CELLS, QUANTIZED_LSTM)
FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")
WEIGHTS = ("W", "R", "B", "P")
SCALES = ("W_scale", "W_zero_point", "R_scale", "R_zero_point")  # follow P in a quantized LSTM
_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_DIRECTIONS = {"forward": "l2r", "reverse": "r2l", "bidirectional": "bi_concat"}
_ATTRIBUTES = {
    "activation_alpha": AttributeProto.FLOATS,
    "activation_beta": AttributeProto.FLOATS,
    "activations": AttributeProto.STRINGS,
    "clip": AttributeProto.FLOAT,
    "direction": AttributeProto.STRING,
    "hidden_size": AttributeProto.INT,
    "layout": AttributeProto.INT,
}
_OTHER_DEFAULTS = ("affine", "scaled_tanh", "thresholded_relu")  # in ONNX Runtime
# By operator: its own attribute, and the cell's option that it sets.
_VARIANTS = {
    "LSTM": {"input_forget": "coupled"},
    "GRU": {"linear_before_reset": "linear_before_reset"},
}


class Operator:
    """The checked attributes of one recurrent node.

    Attributes:
        inputs: those that the node has, by their names in the specification.
        weights: those of them that are W, R, B, P or scales.
        states: the names of the initial states that the operator can take.
        quantized: whether W and R are in 8 bits, which `quantized.py` reads.

    With `as_onnx_runtime`, it means what it does there, or is refused, where ONNX Runtime departs
    from the specification.
    """

    def __init__(self, node: Node, as_onnx_runtime: bool = False) -> None:
        self._as_onnx_runtime = as_onnx_runtime
        kind = options.choice("operator", operator_name(node.proto), OPERATORS)
        self.quantized = kind == QUANTIZED_LSTM
        kind = "LSTM" if self.quantized else kind
        self._cell_type = CELLS[kind]
        self.states = tuple(f"initial_{name}" for name in self._cell_type.states)
        names = _INPUTS if kind == "LSTM" else _INPUTS[:6]
        self.inputs = _named_inputs(node, names, SCALES if self.quantized else ())
        self.weights = {n: value for n, value in self.inputs.items() if n in WEIGHTS + SCALES}
        if (count := len(node.proto.output)) > (most := 1 + len(self.states)):
            raise ValueError(f"expected at most {most} outputs, found {count}")

        variant = _VARIANTS.get(kind, {})
        given = attributes_of(node.proto, _ATTRIBUTES | dict.fromkeys(variant, AttributeProto.INT))
        if as_onnx_runtime and kind == "RNN" and given.get("clip") == 0:
            raise ValueError("clip: expected a positive number, found 0")
        direction = given.get("direction", "forward")
        self.direction = _DIRECTIONS[options.choice("direction", direction, _DIRECTIONS)]
        self.directions = 2 if direction == "bidirectional" else 1
        self.batch_first = bool(options.integer("layout", given.get("layout", 0), 0, 1))
        self._hidden_size = given.get("hidden_size")
        self._activations = self._read_activations(given)
        clip = given.get("clip")
        self._options: dict[str, Any] = {"clip": None if clip == math.inf else clip}
        self._options |= {option: bool(given.get(name)) for name, option in variant.items()}
        if "P" in self.inputs:
            self._options["peephole"] = True

    def _read_activations(self, given: Mapping[str, Any]) -> dict[str, list[Activation]]:
        """The cell's `activations` and `reverse_activations`.

        Each name takes the next alpha and beta only if it has such a parameter. A direction that
        runs out of names repeats its last; a second direction that has none copies the first.
        """
        roles = len(self._cell_type.default_activations)
        unused = {key: iter(given.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
        chosen = []
        for name in given.get("activations", ())[: roles * self.directions]:
            plain = Activation(name.decode())
            options.choice("activations", plain.name, ONNX_FORMULAS)
            values = {key: next(unused[key], None) for key in list(unused)[: len(plain.parameters)]}
            for key, value in values.items():
                if value is None and self._as_onnx_runtime and plain.name in _OTHER_DEFAULTS:
                    raise ValueError(f"activation_{key}: expected one for {plain.name}, found none")
            chosen.append(Activation(plain.name, *values.values()))
        sides = {"activations": chosen[:roles], "reverse_activations": chosen[roles:]}
        return {key: side + side[-1:] * (roles - len(side)) for key, side in sides.items() if side}

    def problem(self, tensors: dict[str, np.ndarray]) -> tuple[RnnDesc, PlainWeights]:
        """From those of W, R, B and P that the node has. It takes them out of `tensors`, so that
        only one is ever held twice."""
        dtype = "float64" if tensors["W"].dtype == np.float64 else "float32"
        activations: dict[str, Any] = {
            key: side if self._as_onnx_runtime else [_inclusive(each, dtype) for each in side]
            for key, side in self._activations.items()
        }
        cell = self._cell_type(**self._options, **activations)
        for name in ("W", "R"):
            if tensors[name].ndim != 3 or not tensors[name].size:
                raise ValueError(
                    f"{name}: expected 3 axes, none empty, found {tensors[name].shape}"
                )
        width, hidden = tensors["W"].shape[2], tensors["R"].shape[2]
        if self._hidden_size not in (None, hidden):
            raise ValueError(f"hidden_size: expected {hidden} as in R, found {self._hidden_size}")
        desc = RnnDesc(
            cell, width, hidden, direction=self.direction, bias="B" in self.inputs,
            batch_first=self.batch_first, dtype=dtype,
        )  # fmt: skip
        with np.errstate(all="ignore"):
            return desc, conventions.ONNX.plain_weights(desc, self._parameters(desc, tensors))

    def _parameters(self, desc: RnnDesc, tensors: dict[str, np.ndarray]) -> Iterator[np.ndarray]:
        hidden = desc.hidden_size
        rows = len(desc.cell.gates) * hidden
        shapes = (rows, desc.input_size), (rows, hidden), (2 * rows,), (3 * hidden,)
        given = {
            name: floats(name, tensors.pop(name), (self.directions, *shape))
            for name, shape in zip(WEIGHTS, shapes, strict=True)
            if name in self.inputs
        }
        for direction, name in itertools.product(range(self.directions), given):
            array = given[name][direction].astype(desc.dtype, copy=False)
            yield from np.split(array, 2 if name == "B" else 1)

    def swap_layout(self, state: np.ndarray) -> np.ndarray:
        """Converts either way between the node's states and our (directions, N, H)."""
        return state.swapaxes(0, 1) if self.batch_first else state

    def initial_state(self, tensors: Mapping[str, np.ndarray], batch: int, hidden: int) -> Any:
        """h or (h, c), with zeros for a part that is not in `tensors`; None if none is."""
        if not any(name in tensors for name in self.states):
            return None
        zeros = self.swap_layout(np.zeros((self.directions, batch, hidden)))
        parts = tuple(
            self.swap_layout(floats(name, tensors.get(name, zeros), zeros.shape).astype(np.float64))
            for name in self.states
        )
        return parts if len(parts) > 1 else parts[0]


def floats(name: str, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if array.dtype.name not in FLOAT_TYPES:
        raise ValueError(f"{name}: expected {' or '.join(FLOAT_TYPES)}, found {array.dtype}")
    if array.shape != shape:
        raise ValueError(f"{name}: expected shape {shape}, found {array.shape}")
    return array


def _named_inputs(
    node: Node, standard: tuple[str, ...], scales: tuple[str, ...]
) -> dict[str, GraphValue]:
    names = standard + scales
    if len(node.inputs) > len(names):
        raise ValueError(f"expected at most {len(names)} inputs, found {len(node.inputs)}")
    inputs = {names[index]: value for index, value in enumerate(node.inputs) if value}
    for name in names[:3] + scales:
        if name not in inputs:
            raise ValueError(f"{name}: expected an input, found none")
    return inputs


def attributes_of(node: onnx.NodeProto, types: Mapping[str, Any]) -> dict[str, Any]:
    """It may have only those of `types`."""
    values = {}
    for attribute in node.attribute:
        expected = types[options.choice("attribute", attribute.name, types)]
        if attribute.type != expected:
            wanted, found = map(AttributeProto.AttributeType.Name, (expected, attribute.type))
            raise ValueError(f"{attribute.name}: expected type {wanted}, found {found}")
        value = onnx.helper.get_attribute_value(attribute)
        values[attribute.name] = value.decode() if isinstance(value, bytes) else value
    return values


def _inclusive(activation: Activation, dtype: str) -> Activation:
    """The recurrent operators' ThresholdedRelu passes x = alpha, and ours passes only what exceeds
    alpha. So ours gets the next number below."""
    if activation.name != "thresholded_relu" or not activation.alpha:
        return activation
    below = np.nextafter(activation.alpha, -np.inf, dtype=dtype)
    return Activation(activation.name, float(below))
