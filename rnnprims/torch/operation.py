"""Forward and backward on tensors, through an engine's entry. Autograd is not known here."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, from_numpy

from rnnprims.conf.desc import interface_of, programs_of
from rnnprims.conf.ports import (
    GROUPS,
    SEED,
    STAMP,
    UNWANTED,
    Convention,
    Form,
    Size,
    data_ports,
    sequence_forms,
)
from rnnprims.engine import Entry
from rnnprims.network.model import Model
from rnnprims.primitive.descriptor import PrimitiveDesc
from rnnprims.primitive.engines import new_entry
from rnnprims.runtime.backend import Array
from rnnprims.torch import blueprint
from rnnprims.torch.context import ARITHMETIC
from rnnprims.torch.storage import check_dense_storages


class Settings(NamedTuple):
    network: str  # the key of a module's blueprint
    batch_first: bool
    dropout: float
    stateful: bool  # whether a state is given


# A call's lengths, batch sizes, resets and mask, and dropout's seed.
Rows = tuple[Tensor | None, ...]

# What backward needs of a forward call, besides its inputs: the workspace, and the receipt, which
# is on the host. Both are tensors, because checkpointing replaces them with those of another call.
N_SAVED = 2

_RECEIPT = np.zeros(GROUPS + 1, np.int64)
_RECEIPT[STAMP] = 1  # no workspace serves two calls here, so it need not tell them apart
_CELL_FORMS = Form((Size.N,), (Size.N,), (Size.N,)), Form((), (), ())


class Operation:
    """One network in one precision on one device. Unless it is frozen, it holds no weights, so
    modules share it. Each engine has a subclass, which describes PyTorch to its host.

    Its `inputs` are one list: x, the parameters unless it is frozen, the initial states if it is
    `stateful`, and the side inputs. Its `outputs` are y, unless it is a cell, the side outputs and
    the final states.
    """

    engine = "cpu"

    def __init__(
        self, settings: Settings, dtype: torch.dtype, device: torch.device,
        autocast: torch.dtype | None = None, frozen: Model | None = None,
    ) -> None:  # fmt: skip
        """Products may be in the type of `autocast`, or else in that of x."""
        self._factors = autocast or dtype
        self.settings = network, batch_first, dropout, stateful = settings
        self.blueprint = plan = blueprint.find(network)
        self.dtype, self.device = ARITHMETIC[dtype], device
        self.desc = desc = dataclasses.replace(
            plan.desc,
            batch_first=batch_first,
            dropout=dropout,
            dtype=str(self.dtype).removeprefix("torch."),
            fpmath="bf16" if torch.bfloat16 in (autocast, dtype) else plan.desc.fpmath,
        )
        self.data_dtype = self._data_dtype()
        self._frozen, self._packed = frozen, None
        self._receipt = _RECEIPT
        self._y = UNWANTED if plan.one_step else None
        self._side_sizes = interface_of(desc).output_sizes[1:]
        self._is_bare = len(desc.state_sizes) == 1  # an entry takes and gives one state bare
        ports = data_ports(desc, sequence_forms(desc)[0])
        states, names = [p.name for p in ports if p.role == "state"], [] if frozen else plan.names
        self._names = ["input", *names, *states * stateful, *programs_of(desc)[0].side_inputs]
        first_side = 1 + len(names) + len(states) * stateful
        self._parameters, self._states = slice(1, 1 + len(names)), slice(1 + len(names), first_side)
        self._sides = slice(first_side, None)
        self.convention = Convention(
            _CELL_FORMS if plan.one_step else sequence_forms(desc),
            "" if frozen else plan.order,
            converts=True,
            names=(("x", ("input",)), ("parameters", (*names,))),
        )
        self._entries: dict[tuple[str, bool], Entry] = {}

    def _data_dtype(self) -> torch.dtype:
        """That in which the kernels take x and the states, and give the outputs."""
        return self.dtype

    def _framework(self, zeroes_buffers: bool) -> object:
        """PyTorch, as the engine's host wants it described."""
        raise NotImplementedError

    def _gradient_room(self, x: Tensor, batch_sizes: Any) -> tuple[Array, Any]:
        """For the last use of a workspace: a buffer for the packed weights, and arrays in it for
        the parameters' gradients. By default the entry allocates both."""
        return None, None

    def _seeded(self, receipt: np.ndarray, seed: Tensor) -> tuple[Any, ...]:
        """Hands dropout's seed over. Gives the entry's arguments after the receipt."""
        receipt[SEED] = int(seed)
        return ()

    def _bind(self, kind: str, option: bool) -> Entry:
        """Forward, the `option` is to be repeatable. Backward, it is to use up the workspace."""
        is_backward = kind == "backward"
        framework = self._framework(option and not is_backward)
        if self._frozen:
            self._packed = self._frozen.packed
            entry = self._frozen.passes.entry(self.convention, framework)
        else:
            convention = self.convention._replace(overwrites=option and is_backward)
            entry = new_entry(
                PrimitiveDesc(self.desc, kind, self.engine).conf, convention, framework
            )
        return self._entries.setdefault((kind, option), entry)

    def forward(
        self, inputs: Sequence[Tensor], rows: Rows, save: bool, repeatable: bool = False
    ) -> list[Tensor]:
        """The outputs and then, if it is to `save`, the tensors that backward needs. If those are
        `repeatable`, equal calls save equal bytes, which costs a pass over them."""
        self.check_storages(inputs)
        (lengths, sizes, resets, mask, seed), inputs, receipt = rows, tuple(inputs), None
        key = "forward_inference", False
        others: tuple[Any, ...] = ()
        if save or seed is not None:
            key, receipt = ("forward_training", repeatable), self._receipt.copy()
            if seed is not None:
                others = self._seeded(receipt, seed)
        if not (lengths is sizes is resets is mask is None):
            lengths, sizes, resets, mask = _on_host(rows)
        state: Any = inputs[self._states] or None
        results = (self._entries.get(key) or self._bind(*key))(
            inputs[0], self._packed, self._y, state[0] if state and self._is_bare else state, None,
            lengths, inputs[self._sides] or None, sizes, resets, mask,
            inputs[self._parameters] or None, None, None, receipt, *others,
        )  # fmt: skip
        outputs = [results[0], results[1]] if self._is_bare else [results[0], *results[1]]
        if self._side_sizes:
            outputs[:1] = results[0]
        if save:
            workspace = from_numpy(results[2]) if type(results[2]) is np.ndarray else results[2]
            outputs += workspace, from_numpy(receipt)
        return outputs[1:] if self._y else outputs

    def backward(
        self, inputs: Sequence[Tensor], rows: Rows, saved: Sequence[Tensor],
        incoming: Sequence[Tensor | None], wanted: Sequence[bool], last_use: bool = False,
    ) -> list[Tensor | None]:  # fmt: skip
        """The gradient of each input that is `wanted`, from that of each output; None is zero.

        The weights are read again rather than kept packed, which would double their memory. On its
        `last_use`, the saved workspace may be overwritten.
        """
        self.check_storages(inputs)
        (lengths, sizes, resets, mask, _), inputs, key = rows, tuple(inputs), ("backward", last_use)
        if not (lengths is sizes is resets is mask is None):
            lengths, sizes, resets, mask = _on_host(rows)
        # That of a sum comes as a broadcast number.
        slopes: list[Any] = [None if slope is None else slope.contiguous() for slope in incoming]
        dy, *finals = [None, *slopes] if self._y else slopes
        if count := len(self._side_sizes):
            dy = dy, *(_all_or_none(finals[:count], self._side_sizes) or [None] * count)
        dstate_out = _all_or_none(finals[count:], self.desc.state_sizes)
        # The kernels give all gradients of a role, or none.
        roles = slice(1), self._states, self._sides, self._parameters
        dx, dstate, dsides, dparameters = (None if any(wanted[r]) else UNWANTED for r in roles)
        room = None
        if last_use and dparameters is None:
            room, dparameters = self._gradient_room(inputs[0], sizes)
        dx, dstate, dsides, dparameters = (self._entries.get(key) or self._bind(*key))(
            inputs[0], room, None, None, None, lengths, None, sizes, resets, mask,
            inputs[self._parameters], None, saved[0].contiguous(), saved[1], dy,
            dstate_out[0] if dstate_out and self._is_bare else dstate_out, None,
            dx, dstate, dsides, dparameters,
        )  # fmt: skip
        gradients: list[Any] = [dx, *[None] * (len(inputs) - 1)]
        if dparameters is not None:
            gradients[self._parameters] = (
                dparameters if room is None else map(from_numpy, dparameters)
            )
        if dstate is not None:
            gradients[self._states] = (dstate,) if self._is_bare else dstate
        if dsides is not None:
            gradients[self._sides] = map(Tensor.view_as, dsides, inputs[self._sides])
        if all(wanted):
            return gradients
        return [g if wants else None for g, wants in zip(gradients, wanted, strict=True)]

    def check_storages(self, inputs: Sequence[Tensor]) -> None:
        """The kernels, and PyTorch's operators, trust a dense tensor to have its memory."""
        check_dense_storages(self._names, inputs)


def _all_or_none(slopes: Sequence[Tensor | None], widths: Sequence[int]) -> Any:
    """The gradients of one role, with zeros for those that are missing; or None if all are."""
    for like in slopes:
        if like is not None:
            pairs = zip(slopes, widths, strict=True)
            return tuple(
                [like.new_zeros(*like.shape[:-1], n) if s is None else s for s, n in pairs]
            )
    return None


def copied_to_host(rows: Rows) -> Rows:
    """The caller may go on to change its own. The seed is ours."""
    return *[None if given is None else given.to("cpu", copy=True) for given in rows[:-1]], rows[-1]


def _on_host(rows: Rows) -> list[Any]:
    """All but the seed, as an entry takes them."""
    numbers = [None if given is None else np.array(given.tolist()) for given in rows[:2]]
    return numbers + [None if given is None else given.cpu().numpy() for given in rows[2:-1]]
