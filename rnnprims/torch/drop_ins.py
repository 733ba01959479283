"""Subclasses of torch.nn's six recurrent modules that differ in nothing but how they compute.

They add no attribute, so a module of torch.nn becomes one of them by a change of class.
"""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor, fx, nn
from torch.backends import cudnn
from torch.nn.utils.rnn import PackedSequence
from torch.types import Device

from rnnprims.conf.checks import split_state
from rnnprims.torch import blueprint, context, dispatch, emitter, gate_order, onnx_rnn, scripting
from rnnprims.torch.base import KernelModule
from rnnprims.torch.operation import Settings

_CELL_WEIGHTS = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
_SEQUENCES = tuple, list


def own_step_of(kind: type) -> str | None:
    """A method that torch.nn's `forward` calls and ours does not, if a subclass has its own."""
    for name in "permute_hidden", "check_forward_args", "check_input", "check_hidden_size":
        if getattr(getattr(kind, name), "__module__", None) != nn.RNNBase.__module__:
            return name
    return None


class DropIn(KernelModule):
    """A subclass says what it computes, and has torch.nn's `forward` as `_torch_forward`."""

    _state_count = 1

    def _kernel_settings(self, stateful: bool) -> tuple[Settings, Sequence[str]]:
        """The operation's settings, and the names of the weights in the order of its inputs."""
        raise NotImplementedError

    def _torch_result(self, packed: PackedSequence | None, outputs: Sequence[Tensor]) -> Any:
        raise NotImplementedError

    def _torch_forward(self, input: Any, hx: Any) -> Any:
        raise NotImplementedError

    def _autocast_dtypes(
        self, narrow: torch.dtype, mixed: torch.dtype, packed: bool
    ) -> Sequence[torch.dtype]:
        """The types of torch.nn's outputs under autocast. One that comes from a product alone is
        `narrow`, and one that also takes in the old state is `mixed`."""
        raise NotImplementedError

    def _needs_loop(self, x: Any) -> bool:
        """Whether an export needs the emitter's loop over time in place of torch.nn's operator."""
        return False

    def _run_kernels(self, input: Any, hx: Any, resets: Any = None, mask: Any = None) -> Any:
        packed = input if isinstance(input, PackedSequence) else None
        x, states = input if packed is None else input.data, () if hx is None else (hx,)
        if self._state_count == 2 and isinstance(hx, _SEQUENCES) and len(hx) == 2:
            states = hx  # type: ignore[assignment]
        settings, names = self._kernel_settings(hx is not None)
        parameters = self._current_weights(names)
        inputs = [x, *parameters, *states]
        route = context.route(inputs)
        frozen = self._freezer if route == context.EAGER else self._freezer_for(route)
        has_flags = resets is not None or mask is not None  # which torch.nn's operators lack
        if route == context.STANDARD:
            for tensor in (x, *states):
                if isinstance(tensor, fx.Proxy):
                    return self._fx_leaf(tensor.tracer, input, hx, *(resets, mask) * has_flags)
            if not (has_flags or self._needs_loop(input)):
                return self._torch_forward(input, hx)
        narrow = context.autocast_dtype(x) if context.is_any_autocast_enabled() else None
        if narrow is not None and x.is_cuda and isinstance(self, nn.RNNBase) and cudnn.enabled:
            narrow = torch.float16  # to which autocast takes cuDNN's RNNs, whatever its own type
        try:
            if 0 < len(states) < self._state_count:
                split_state("hx", hx, 2)
            first_state = 1 + len(parameters)
            outputs = dispatch.run(
                route, settings, inputs, first_state, frozen, packed, narrow, None, resets, mask
            )
        except (TypeError, ValueError) as error:
            if str(error).startswith(("resets", "mask")):
                raise
            # torch.nn words the error, since callers may catch it. But its fused kernels trust the
            # shapes of the parameters.
            blueprint.find(settings.network).check_shapes(parameters)
            self._torch_forward(input, hx)
            raise
        if narrow is not None:
            mixed = narrow if x.is_cuda else torch.promote_types(narrow, (x, *states)[-1].dtype)
            dtypes = self._autocast_dtypes(narrow, mixed, packed is not None)
            outputs = [y.to(dtype) for y, dtype in zip(outputs, dtypes, strict=False)]
        elif outputs[0].dtype is not x.dtype:
            outputs = [output.to(x.dtype) for output in outputs]
        return self._torch_result(packed, outputs)

    def _fx_leaf(self, tracer: Any, input: Any, hx: Any, *rows: Any) -> fx.Proxy:
        """torch.fx has traced into the module, where torch.nn's would have been a leaf."""
        traced_more = (
            self is tracer.root
            or type(self).forward.__module__ != __name__
            or self._forward_pre_hooks
            or self._forward_hooks
        )
        if traced_more:  # a call of the whole module would do that work twice
            return self._fx_node(tracer, input, hx, *rows)
        arguments = (input,) if hx is None and not rows else (input, hx, *rows)
        return tracer.create_proxy("call_module", tracer.path_of_module(self), arguments, {})


class _StackDropIn(DropIn, scripting.ScriptedStack, nn.RNNBase):
    """The base of LSTM, GRU and RNN. Each repeats `forward` and its overloads, since TorchScript
    looks for them only in the class's own body."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if own_step_of(cls):
            cls._run_kernels = _StackDropIn._run_own_step  # type: ignore[assignment]

    def _run_own_step(self, input: Any, hx: Any, resets: Any = None, mask: Any = None) -> Any:
        if resets is not None or mask is not None:
            raise TypeError(
                f"{'mask' if resets is None else 'resets'}: expected None, since "
                f"{type(self).__name__} has its own {own_step_of(type(self))}"
            )
        return self._torch_forward(input, hx)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        gate_order.check_is_torchs(self.mode, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *others)

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels take the weights from wherever they lie."""

    def _kernel_settings(self, stateful: bool) -> tuple[Settings, Sequence[str]]:
        dropout = float(self.dropout) if self.training and self.num_layers > 1 else 0.0
        settings = Settings(blueprint.key_of(self), self.batch_first, dropout, stateful)
        return settings, self._flat_weights_names

    def _current_weights(self, names: Sequence[str]) -> list[Any]:
        """torch.nn computes with this list, into which adapters put weights of their own."""
        self._update_flat_weights()
        return self._flat_weights

    def _weights_have_changed(self) -> bool:
        """torch.nn's answer, without its slow `getattr` where the weights are parameters."""
        own = self._parameters
        for name, known in zip(self._flat_weights_names, self._flat_weight_refs):  # noqa: B905
            if known is None or known() is not own.get(name, False):
                return super()._weights_have_changed()
        return False

    _torch_result = staticmethod(dispatch.module_result)

    def _torch_forward(self, input: Any, hx: Any) -> Any:
        if isinstance(self, nn.RNN) and onnx_rnn.is_wanted(self, input):
            self._update_flat_weights()
            return onnx_rnn.forward(self, input, hx)
        if isinstance(input, PackedSequence) and not torch.jit.is_tracing():
            # Its LSTM checks no packed call, and would read beyond a state that is too small.
            self._update_flat_weights()
            if hx is None:
                self.check_input(input.data, input.batch_sizes)
            else:
                self.check_forward_args(input.data, hx, input.batch_sizes)
        return super().forward(input, hx)

    def _needs_loop(self, x: Any) -> bool:
        """PyTorch's operator fixes T in an export, but for one to ONNX."""
        if not isinstance(x, Tensor) or x.dim() < 2 or not context.is_exporting():
            return False
        steps = x.shape[-2 if self.batch_first else 0]
        return emitter.has_dynamic_steps(steps) and not torch.onnx.is_in_onnx_export()

    def _autocast_dtypes(
        self, narrow: torch.dtype, mixed: torch.dtype, packed: bool
    ) -> Sequence[torch.dtype]:
        if self.proj_size:
            return narrow, narrow, mixed
        # All that oneDNN's fused LSTM gives is narrow.
        return [mixed if self.mode == "GRU" or (self.mode == "LSTM" and packed) else narrow] * 3


class LSTM(_StackDropIn, nn.LSTM):
    """`torch.nn.LSTM`, with the same arguments, parameters and results.

    For C = `input_size` and H = `hidden_size`, layer k has `weight_ih_l{k}` (4 * H, input width),
    `weight_hh_l{k}` (4 * H, P), and `bias_ih_l{k}` and `bias_hh_l{k}` (4 * H,). Its gates are
    input, forget, cell and output. The second direction's names end in `_reverse`.

    Args:
        dropout: the chance of zeroing a value between two layers, in training mode.
        proj_size: P, the width to which `weight_hr_l{k}` (P, H) projects h. With 0, P is H.
    """

    _state_count = 2

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional,
            proj_size, device=device, dtype=dtype,
        )  # fmt: skip

    @overload
    @scripting.overload
    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None,
        resets: Tensor | None = None, mask: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:  # fmt: skip
        pass

    @overload
    @scripting.overload
    def forward(
        self, input: PackedSequence, hx: tuple[Tensor, Tensor] | None = None,
        resets: Tensor | None = None, mask: Tensor | None = None,
    ) -> tuple[PackedSequence, tuple[Tensor, Tensor]]:  # fmt: skip
        pass

    def forward(
        self, input: Tensor | PackedSequence, hx: tuple[Tensor, Tensor] | None = None,
        resets: Tensor | None = None, mask: Tensor | None = None,
    ) -> tuple[Tensor | PackedSequence, tuple[Tensor, Tensor]]:  # fmt: skip
        """Runs T steps of N rows, and returns y and the final (h, c).

        Args:
            input: (T, N, C), or (N, T, C) if `batch_first`, or (T, C), or a `PackedSequence`.
            hx: the initial h, (layers * directions, N, P), and c, (layers * directions, N, H); or
                None for zeros. They have no N if the input has none.
            resets: (T, N) booleans. A true one starts a new sequence at that step, from zeros.
            mask: (T, N) booleans. A false step is skipped: the state carries on, and y is 0.

        Returns:
            y in the form of the input, with directions * P in place of C; and (h, c), shaped as
            `hx`.
        """
        if not torch.jit.is_scripting():
            return self._run_kernels(input, hx, resets, mask)
        self._script_without_flags(resets, mask)
        states = [] if hx is None else [hx[0], hx[1]]
        if isinstance(input, PackedSequence):
            rows, (h, c) = self._script_packed(input, states)
            return rows, (h, c)
        y, h, c = self._script_dense(input, states)
        return y, (h, c)


class GRU(_StackDropIn, nn.GRU):
    """`torch.nn.GRU`, with the same arguments, parameters and results.

    For C = `input_size` and H = `hidden_size`, layer k has `weight_ih_l{k}` (3 * H, input width),
    `weight_hh_l{k}` (3 * H, H), and `bias_ih_l{k}` and `bias_hh_l{k}` (3 * H,). Its gates are
    reset, update and candidate. The second direction's names end in `_reverse`.

    Args:
        dropout: the chance of zeroing a value between two layers, in training mode.
        proj_size: must be 0, since only an LSTM has a projection.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional,
            device=device, dtype=dtype, **_refused_projection(proj_size),
        )  # fmt: skip

    @overload
    @scripting.overload
    def forward(
        self, input: Tensor, hx: Tensor | None = None,
        resets: Tensor | None = None, mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        pass

    @overload
    @scripting.overload
    def forward(
        self, input: PackedSequence, hx: Tensor | None = None,
        resets: Tensor | None = None, mask: Tensor | None = None,
    ) -> tuple[PackedSequence, Tensor]:  # fmt: skip
        pass

    def forward(
        self, input: Tensor | PackedSequence, hx: Tensor | None = None,
        resets: Tensor | None = None, mask: Tensor | None = None,
    ) -> tuple[Tensor | PackedSequence, Tensor]:  # fmt: skip
        """Runs T steps of N rows, and returns y and the final h.

        Args:
            input: (T, N, C), or (N, T, C) if `batch_first`, or (T, C), or a `PackedSequence`.
            hx: the initial h, (layers * directions, N, H), or None for zeros. It has no N if the
                input has none.
            resets: (T, N) booleans. A true one starts a new sequence at that step, from zeros.
            mask: (T, N) booleans. A false step is skipped: the state carries on, and y is 0.

        Returns:
            y in the form of the input, with directions * H in place of C; and h, shaped as `hx`.
        """
        if not torch.jit.is_scripting():
            return self._run_kernels(input, hx, resets, mask)
        self._script_without_flags(resets, mask)
        if isinstance(input, PackedSequence):
            rows, (h,) = self._script_packed(input, [] if hx is None else [hx])
            return rows, h
        y, h = self._script_dense(input, [] if hx is None else [hx])
        return y, h


class RNN(_StackDropIn, nn.RNN):
    """`torch.nn.RNN`, with the same arguments, parameters and results.

    For C = `input_size` and H = `hidden_size`, layer k has `weight_ih_l{k}` (H, input width),
    `weight_hh_l{k}` (H, H), and `bias_ih_l{k}` and `bias_hh_l{k}` (H,). The second direction's
    names end in `_reverse`.

    Args:
        nonlinearity: "tanh" or "relu".
        dropout: the chance of zeroing a value between two layers, in training mode.
        proj_size: must be 0, since only an LSTM has a projection.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            input_size, hidden_size, num_layers, nonlinearity, bias, batch_first, dropout,
            bidirectional, device=device, dtype=dtype, **_refused_projection(proj_size),
        )  # fmt: skip

    @overload
    @scripting.overload
    def forward(
        self, input: Tensor, hx: Tensor | None = None,
        resets: Tensor | None = None, mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        pass

    @overload
    @scripting.overload
    def forward(
        self, input: PackedSequence, hx: Tensor | None = None,
        resets: Tensor | None = None, mask: Tensor | None = None,
    ) -> tuple[PackedSequence, Tensor]:  # fmt: skip
        pass

    def forward(
        self, input: Tensor | PackedSequence, hx: Tensor | None = None,
        resets: Tensor | None = None, mask: Tensor | None = None,
    ) -> tuple[Tensor | PackedSequence, Tensor]:  # fmt: skip
        """Runs T steps of N rows, and returns y and the final h.

        Args:
            input: (T, N, C), or (N, T, C) if `batch_first`, or (T, C), or a `PackedSequence`.
            hx: the initial h, (layers * directions, N, H), or None for zeros. It has no N if the
                input has none.
            resets: (T, N) booleans. A true one starts a new sequence at that step, from zeros.
            mask: (T, N) booleans. A false step is skipped: the state carries on, and y is 0.

        Returns:
            y in the form of the input, with directions * H in place of C; and h, shaped as `hx`.
        """
        if not torch.jit.is_scripting():
            return self._run_kernels(input, hx, resets, mask)
        self._script_without_flags(resets, mask)
        if isinstance(input, PackedSequence):
            rows, (h,) = self._script_packed(input, [] if hx is None else [hx])
            return rows, h
        y, h = self._script_dense(input, [] if hx is None else [hx])
        return y, h


def _refused_projection(proj_size: int) -> dict[str, int]:
    """torch.nn's GRU and RNN take it by position, but raise at the keyword, even for 0."""
    return {"proj_size": proj_size} if proj_size else {}


class _CellDropIn(DropIn, nn.RNNCellBase):
    """The base of the cells. Of their `forward`, TorchScript compiles only the first branch."""

    _cell_mode: str

    def _kernel_settings(self, stateful: bool) -> tuple[Settings, Sequence[str]]:
        own = self._parameters  # torch.nn's cells go by their parameters, and not by `self.bias`
        bias = own.get("bias_ih", True) is not None or own.get("bias_hh", True) is not None
        network = blueprint.key_of_cell(self, self._cell_mode, bias)
        return Settings(network, False, 0.0, stateful), _CELL_WEIGHTS if bias else _CELL_WEIGHTS[:2]

    def _torch_result(self, packed: PackedSequence | None, outputs: Sequence[Tensor]) -> Any:
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _autocast_dtypes(
        self, narrow: torch.dtype, mixed: torch.dtype, packed: bool
    ) -> Sequence[torch.dtype]:
        return [narrow if isinstance(self, nn.RNNCell) else mixed] * 2


class LSTMCell(_CellDropIn, nn.LSTMCell):
    """`torch.nn.LSTMCell`, with the same arguments, parameters and results.

    For C = `input_size` and H = `hidden_size`, it has `weight_ih` (4 * H, C), `weight_hh`
    (4 * H, H), and `bias_ih` and `bias_hh` (4 * H,). Its gates are input, forget, cell and output.
    """

    _state_count = 2
    _cell_mode = "LSTM"
    _torch_forward = scripting.renamed(nn.LSTMCell.forward, "_torch_forward")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype)

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Runs one step of N rows, and returns the new (h, c), each (N, H).

        Args:
            input: (N, C), or (C,), in which case h and c have no N either.
            hx: h and c, each (N, H), or None for zeros.
        """
        if torch.jit.is_scripting():
            return self._torch_forward(input, hx)
        return self._run_kernels(input, hx)


class _OneStateCell(_CellDropIn):
    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """Runs one step of N rows, and returns the new h, (N, H).

        Args:
            input: (N, C), or (C,), in which case h has no N either.
            hx: h, (N, H), or None for zeros.
        """
        if torch.jit.is_scripting():
            return self._torch_forward(input, hx)
        return self._run_kernels(input, hx)


class GRUCell(_OneStateCell, nn.GRUCell):
    """`torch.nn.GRUCell`, with the same arguments, parameters and results.

    For C = `input_size` and H = `hidden_size`, it has `weight_ih` (3 * H, C), `weight_hh`
    (3 * H, H), and `bias_ih` and `bias_hh` (3 * H,). Its gates are reset, update and candidate.
    """

    _cell_mode = "GRU"
    _torch_forward = scripting.renamed(nn.GRUCell.forward, "_torch_forward")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype)


class RNNCell(_OneStateCell, nn.RNNCell):
    """`torch.nn.RNNCell`, with the same arguments, parameters and results.

    For C = `input_size` and H = `hidden_size`, it has `weight_ih` (H, C), `weight_hh` (H, H), and
    `bias_ih` and `bias_hh` (H,).

    Args:
        nonlinearity: "tanh" or "relu".
    """

    _cell_mode = "RNN"
    _torch_forward = scripting.renamed(nn.RNNCell.forward, "_torch_forward")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, nonlinearity, device, dtype)
