"""A module for any cell, with the options that torch.nn lacks."""

from __future__ import annotations

import copy
from dataclasses import fields
from typing import Any, NoReturn

import torch
from numpy.typing import ArrayLike
from torch import Tensor, fx, nn
from torch.nn.utils.rnn import PackedSequence
from torch.types import Device

from rnnprims.cells import Cell, is_built_in
from rnnprims.conf.checks import split_state
from rnnprims.conf.desc import RnnDesc, cell_digest, check_cell_digest, programs_of
from rnnprims.conf.ports import by_name, side_arguments
from rnnprims.runtime import arrays
from rnnprims.torch import blueprint, context, dispatch, gate_order
from rnnprims.torch.base import KernelModule
from rnnprims.torch.chain import TorchChain
from rnnprims.torch.context import ARITHMETIC
from rnnprims.torch.operation import Settings
from rnnprims.torch.storage import check_storage
from rnnprims.weights.plain import initial_bound

_MADE = "_plans", "_chains"  # anew for each copy


class Recurrent(KernelModule):
    """Layers of any cell, built in or user-defined, as a PyTorch module.

    The parameters of layer k end in `_l{k}`, and in `_l{k}_reverse` for the second direction. For
    G gates, in the cell's order, they are `weight_ih` (G * H, input width); `weight_hh`
    (G * H, state width); `bias` (G, H), with a further row for each bias that the cell keeps apart;
    the cell's vectors, such as `peephole` (count, H); and `weight_hr` (P, H) for a projection.
    `weight_hh` has only the gates that have recurrent weights, and is as wide as one head. A dense
    layer has its own name, and the shape of `nn.Linear`'s weight; `name_bias` is (1, width).

    Args:
        cell: the equations of one step, such as `cells.LayerNormLstm()`.
        input_size: C, the width of the input.
        hidden_size: H, the number of units.
        direction: "l2r", "r2l", or both, joined by "bi_concat" or "bi_sum".
        merge: where the two directions are joined: after "each_layer", or the "last_layer" only.
        skip_input: the first layer has no `weight_ih`, and adds x to each gate, so C must be H.
        batch_first: the input and y are (N, T, width) in place of (T, N, width).
        dropout: the chance of zeroing a value between two layers, in training mode.
        dtype: of the parameters. The arithmetic of 16-bit ones is in float32.
        fpmath: "strict", or "tf32" or "bf16" to allow narrower products.
    """

    def __init__(
        self,
        cell: Cell,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        direction: str = "l2r",
        merge: str = "each_layer",
        bias: bool = True,
        skip_input: bool = False,
        batch_first: bool = False,
        dropout: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        fpmath: str = "strict",
    ) -> None:
        super().__init__()
        self._desc = desc = RnnDesc(
            copy.copy(cell),  # a pickle holds it, and the caller may change theirs
            input_size, hidden_size, num_layers, direction=direction, merge=merge, bias=bias,
            skip_input=skip_input, batch_first=batch_first, dropout=dropout, fpmath=fpmath,
        )  # fmt: skip
        if dtype is not None and dtype not in ARITHMETIC:
            raise TypeError(f"dtype: expected one of {list(ARITHMETIC)}, found {dtype!r}")
        self.batch_first, self.dropout = desc.batch_first, desc.dropout
        self._register()
        plan = self._plans[0]
        self._names = tuple(plan.names)
        for name, shape in zip(plan.names, plan.shapes, strict=True):
            empty = torch.empty(shape, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(empty))
        self._mark_gate_order()
        self.reset_parameters()

    def __getstate__(self) -> dict[str, Any]:
        """With the descriptor's arguments, and a digest of the equations that the module runs."""
        state = {name: value for name, value in super().__getstate__().items() if name not in _MADE}
        arguments = {f.name: getattr(self._desc, f.name) for f in fields(RnnDesc) if f.init}
        digest = None if is_built_in(self._desc.cell) else cell_digest(self._plans[0].desc)
        return state | {"_desc": (arguments, digest)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        desc, digest = state["_desc"], None
        if isinstance(desc, tuple):  # released pickles have the descriptor itself
            arguments, digest = desc
            desc = RnnDesc(**arguments)
        super().__setstate__(state | {"_desc": desc})
        plans = [blueprint.registered(state.get(key, "")) for key in ("_network", "_evaluated")]
        if all(plans):  # a copy within the process keeps the equations, whatever the cell says now
            self._adopt(tuple(filter(None, plans)))
        else:
            check_cell_digest(desc, digest)
            self._register()
        self._mark_gate_order()

    def _mark_gate_order(self) -> None:
        is_marked = gate_order.MARK in self._buffers
        if not is_marked and gate_order.needs_mark(tuple(self._desc.cell.gates), self._names):
            self.register_buffer(
                gate_order.MARK, next(self.parameters(), torch.ones(1)).new_zeros(())
            )

    def _register(self) -> None:
        """The blueprints, and their keys, for training mode and for evaluation."""
        keys, plans = zip(*(blueprint.register(self._desc, t) for t in (True, False)), strict=True)
        self._network, self._evaluated = keys
        self._adopt(plans)

    def _adopt(self, plans: tuple[blueprint.Blueprint, ...]) -> None:
        self._plans = plans
        self._chains = [TorchChain(plan) for plan in plans if programs_of(plan.desc)[0].phases]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        gate_order.check_is_cells(tuple(self._desc.cell.gates), self._names, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *others)

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(
            "obj: TorchScript cannot compile a Recurrent; use torch.jit.trace or torch.export"
        )

    @property
    def output_size(self) -> int:
        """The width of y."""
        return self._plans[0].desc.output_size

    def reset_parameters(self) -> None:
        """Uniform within 1 / sqrt(H), as in torch.nn, but for vectors with an `init`, and dense
        layers, which start as `nn.Linear` does."""
        fixed = dict(programs_of(self._desc)[0].initial_values)
        for name, parameter in self.named_parameters():
            if (weight := name.rpartition("_l")[0]) in fixed:
                nn.init.constant_(parameter, fixed[weight])
            else:
                bound = initial_bound(self._desc, weight)
                nn.init.uniform_(parameter, -bound, bound)

    def forward(
        self,
        input: Tensor | PackedSequence,
        state: Tensor | tuple[Tensor, ...] | None = None,
        lengths: Tensor | ArrayLike | None = None,
        attention: Tensor | None = None,
        # Not keyword-only: the TorchScript-based ONNX exporter passes every default by position.
        resets: Tensor | None = None,
        mask: Tensor | None = None,
        **side_inputs: Tensor,
    ) -> tuple[Tensor | PackedSequence, Tensor | tuple[Tensor, ...]]:
        """Runs T steps of N rows, and returns y and the final state.

        Args:
            input: (T, N, C), or (N, T, C) if `batch_first`, or (T, C), or a `PackedSequence`.
            state: h, or a tuple such as (h, c), each (layers * directions, N, width); or None
                for zeros.
            lengths: (N,), the steps of each row, from 0 to T. y is 0 beyond them.
            attention: (T, N), for a cell that takes it.
            resets: (T, N) booleans. A true one starts a new sequence at that step, from zeros.
            mask: (T, N) booleans. A false step is skipped: the state carries on, and y is 0.
            side_inputs: (T, N) or (T, N, width), each other `step.side_input`, by its name.

        Returns:
            y in the form of the input, with `output_size` in place of C; and the state, shaped as
            `state`. With side outputs y is a tuple, and those are (T, N, width).
        """
        return self._run_kernels(input, state, lengths, attention, resets, mask, side_inputs)

    def _run_kernels(
        self,
        input: Any,
        state: Any,
        lengths: Any,
        attention: Any,
        resets: Any,
        mask: Any,
        side_inputs: Any = None,  # a dict, since torch.fx cannot unpack its stand-in for one
    ) -> tuple[Any, Any]:
        x = input.data if isinstance(input, PackedSequence) else input
        if isinstance(x, fx.Proxy):
            return self._fx_node(
                x.tracer, input, state, lengths, attention, resets, mask, side_inputs
            )
        if not (lengths is None or isinstance(lengths, Tensor)):
            lengths = _as_tensor(lengths)
        elif lengths is not None and lengths.dim() > 1:
            raise ValueError(f"lengths: expected one for each row, found {tuple(lengths.shape)}")
        named = (
            []
            if state is None
            else split_state("state", state, len(self._plans[0].desc.cell.states))
        )
        sides = side_arguments(self._plans[0].desc, side_inputs or {}, attention=attention) or ()
        for name, side in by_name(self._plans[0].desc, sides).items():
            if not isinstance(side, Tensor):
                error = ValueError if side is None else TypeError
                raise error(
                    f"{name}: expected a tensor with the axes (T, N), found {arrays.describe(side)}"
                )
        dropout = self.dropout if self.training and self._desc.num_layers > 1 else 0.0
        states, parameters = [tensor for _, tensor in named], self._current_weights(self._names)
        inputs, packed = [x, *parameters, *states], None if x is input else input
        route = context.route([*inputs, *sides])
        if lengths is not None or resets is not None or mask is not None:
            for name, rows in ("lengths", lengths), ("resets", resets), ("mask", mask):
                if route == context.EAGER and type(rows) is Tensor:
                    check_storage(name, rows)
        narrow = context.autocast_dtype(x) if isinstance(x, Tensor) else None
        network = self._network if self.training else self._evaluated
        frozen = self._freezer_for(route) if parameters else None
        if self._chains and dropout:
            raise ValueError(f"dropout: expected 0.0 for {self._desc.cell!r}, found {dropout}")
        if self._chains and not frozen:
            outputs = self._chains[0 if self.training else 1].run(
                route, self.batch_first, x, parameters, states, packed, narrow,
                (lengths, resets, mask), sides,
            )  # fmt: skip
        else:
            outputs = dispatch.run(
                route, Settings(network, self.batch_first, dropout, state is not None), inputs,
                1 + len(parameters), frozen, packed, narrow, lengths, resets, mask, sides,
                cell_trains=network != self._evaluated,
            )  # fmt: skip
        if (dtype := narrow or x.dtype) is not outputs[0].dtype:
            outputs = [output.to(dtype) for output in outputs]
        return dispatch.module_result(packed, outputs, self._plans[0].n_side_outputs)

    def extra_repr(self) -> str:
        """The cell, the sizes and the direction, as `print(module)` shows them."""
        desc = self._desc
        return (
            f"{desc.cell!r}, {desc.input_size}, {desc.hidden_size}, "
            f"num_layers={desc.num_layers}, direction={desc.direction!r}"
        )


def _as_tensor(lengths: Any) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.tensor(lengths, device="cpu")
    return torch.from_numpy(arrays.integers("lengths", lengths, 0, 2**31 - 1))
