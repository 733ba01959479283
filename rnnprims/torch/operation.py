"""Forward and backward on tensors, through the primitives. Autograd is not known here."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnnprims.conf.call import Call, checked_lengths, describe_call
from rnnprims.conf.desc import programs_of
from rnnprims.conf.rnn import PAGE
from rnnprims.conf.signature import GROUPS, SEED, STAMP
from rnnprims.conf.timetable import with_timetable
from rnnprims.network.model import Model, Primitives
from rnnprims.primitive.forward import Forward
from rnnprims.runtime.backend import Array, Shape
from rnnprims.runtime.lazy import lazy
from rnnprims.torch import blueprint, flags
from rnnprims.torch.context import ARITHMETIC
from rnnprims.torch.storage import check_dense_storages, check_storage

# A module's blueprint by its key; `batch_first`; its dropout; and whether a state is given.
Settings = tuple[str, bool, float, bool]
Rows = tuple[Tensor | None, Tensor | None, Tensor | None]  # lengths, batch sizes and dropout's seed

# What backward needs of a forward call, besides its inputs: the workspace, and the receipt, which
# is on the host. Both are tensors, because checkpointing replaces them with those of another call.
N_SAVED = 2

_RECEIPT = np.zeros(GROUPS + 1, np.int64)
_RECEIPT[STAMP] = 1  # no workspace serves two calls here, so it need not tell them apart


class _KeptRows(Rows):
    """With what `Operation._describe` makes of them."""

    description: tuple[Call, np.ndarray | None]


class Operation:
    """One network in one precision on one device. Unless it is frozen, it holds no weights, so
    modules share it. Each engine has a subclass.

    Its `inputs` are one list: x, the parameters unless it is frozen, the initial states if it is
    `stateful`, and the attention if there is any. Its `outputs` are y, unless it is a cell, and the
    final states.
    """

    def __init__(
        self, settings: Settings, dtype: torch.dtype, device: torch.device,
        autocast: torch.dtype | None = None, frozen: Model | None = None,
    ) -> None:  # fmt: skip
        """Products may be in the type of `autocast`, or else in that of x."""
        self._factors = autocast or dtype
        self.settings = network, batch_first, dropout, stateful = settings
        self.blueprint = blueprint.find(network)
        self.dtype, self.device = ARITHMETIC[dtype], device
        self.desc = dataclasses.replace(
            self.blueprint.desc,
            batch_first=batch_first,
            dropout=dropout,
            dtype=str(self.dtype).removeprefix("torch."),
            fpmath="bf16" if torch.bfloat16 in (autocast, dtype) else self.blueprint.desc.fpmath,
        )
        self.data_dtype = self._data_dtype()
        self._frozen, self._one_step = frozen, self.blueprint.one_step
        self._real = np.dtype(self.desc.dtype)
        self._n_states = len(self.desc.state_sizes)
        self._takes_attention = programs_of(self.desc)[0].takes_attention
        parameters = [] if frozen else self.blueprint.names
        self._names = ["input", *parameters, *["state"] * self._n_states * stateful]
        self._first_state, self._attention = 1 + len(parameters), len(self._names)
        self._names += ["attention"] * self._takes_attention
        self._bindings: dict[object, Any] = {}

    def _data_dtype(self) -> torch.dtype:
        """That in which the kernels take x and the states, and give the outputs."""
        return self.dtype

    def forward(
        self, inputs: Sequence[Tensor], rows: Rows, save: bool, repeatable: bool = False
    ) -> list[Tensor]:
        """The outputs and then, if it is to `save`, the tensors that backward needs. If those are
        `repeatable`, equal calls save equal bytes, which costs a pass over them."""
        raise NotImplementedError

    def backward(
        self, inputs: Sequence[Tensor], rows: Rows, saved: Sequence[Tensor],
        incoming: Sequence[Tensor | None], wanted: Sequence[bool], last_use: bool = False,
    ) -> list[Tensor | None]:  # fmt: skip
        """The gradient of each input that is `wanted`, from that of each output; None is zero.

        The weights are read again rather than kept packed, which would double their memory. On its
        `last_use`, the saved workspace may be overwritten.
        """
        raise NotImplementedError

    def check_storages(self, inputs: Sequence[Tensor]) -> None:
        """To be called before each pass, which trusts a dense tensor to have its memory."""
        check_dense_storages(self._names, inputs)

    def kept_for_backward(self, x: Tensor, rows: Rows) -> Rows:
        """Rows with lengths or batch sizes, described once for both passes."""
        lengths = rows[0]
        if not (lengths is None or flags.are_joined(lengths)):  # the caller may change its own
            lengths = lengths.clone()
        rows = lengths, *rows[1:]
        kept = _KeptRows(rows)
        kept.description = self._describe(x, rows)
        return kept

    @lazy
    def _primitives(self) -> Primitives:
        return Primitives(self.desc, self.device.type, one_pass=True)

    def _describe(self, x: Tensor, rows: Rows) -> tuple[Call, np.ndarray | None]:
        """The call, and its lengths."""
        if isinstance(rows, _KeptRows):
            return rows.description
        if flags.are_joined(rows[0]):
            full = self._describe(x, (None, *rows[1:]))
            return with_timetable(self.desc, *full, *flags.split(rows[0]))
        given = (None if tensor is None else np.array(tensor.tolist()) for tensor in rows[:2])
        call, lengths = describe_call(
            self.desc, (1, *x.shape) if self._one_step else x.shape, *given
        )
        return call, checked_lengths(call, lengths)

    def _forward_primitive(self, call: Call, training: bool) -> tuple[Forward, Array]:
        """The primitive, and its packed weights if they are frozen."""
        if self._frozen:
            return self._frozen.inference(call)[::2]
        kind = "forward_training" if training else "forward_inference"
        return self._primitives.get(kind, call), None

    def _input_shapes(self, call: Call) -> list[Shape]:
        x, *states = (shape[self._one_step :] for shape in (call.x_shape, *call.state_shapes))
        parameters = [] if self._frozen else self.blueprint.shapes
        attention = [call.attention_shape] * self._takes_attention
        return [x, *parameters, *states * self.settings[3], *attention]

    def _output_shapes(self, call: Call) -> list[Shape]:
        if self._one_step:
            return [shape[1:] for shape in call.state_shapes]
        return [call.y_shape, *call.state_shapes]

    def _dense_inputs(self, call: Call, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Checks the inputs, and copies each one whose layout or type the kernels cannot read."""
        if len(inputs) > len(self._names):
            raise ValueError("attention: expected None, since this cell takes no attention")
        if len(inputs) < len(self._names):
            shape = call.attention_shape
            raise ValueError(f"attention: expected a tensor of shape {shape}, found None")
        return list(map(self._checked, self._names, inputs, self._input_shapes(call)))

    def _checked(
        self, name: str, tensor: Tensor, shape: Shape, dtype: torch.dtype | None = None
    ) -> Tensor:
        if tensor.device != self.device:
            raise ValueError(
                f"{name}: expected a tensor on {self.device}, found one on {tensor.device}"
            )
        if ARITHMETIC.get(tensor.dtype) is not self.dtype:
            raise TypeError(f"{name}: expected {self.dtype}, found {tensor.dtype}")
        if tensor.layout is not torch.strided:
            raise TypeError(f"{name}: expected a strided tensor, found {tensor.layout}")
        if (name, tensor.shape) == ("attention", (*shape, 1)):
            tensor = tensor[..., 0]
        if tensor.shape != shape:
            raise ValueError(f"{name}: expected shape {shape}, found {tuple(tensor.shape)}")
        check_storage(name, tensor)
        return self._dense(tensor, dtype)

    def _dense(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return tensor.to(dtype or self.dtype).contiguous().resolve_neg()


def new_receipt(seed: Tensor | None) -> np.ndarray:
    receipt = _RECEIPT.copy()
    if seed is not None:
        receipt[SEED] = int(seed)
    return receipt


def zeroed_workspace(size: int, x: Tensor) -> Tensor:
    """A workspace that starts on a page, since its layout depends on its address."""
    buffer = x.new_zeros(size + PAGE, dtype=torch.uint8)
    # Through DLPack the slice gets a storage of its own, in which its offset is 0.
    return torch.from_dlpack(buffer[-buffer.data_ptr() % PAGE :][:size])
