"""The operation on the CUDA engine. All that follows from a call's shape is worked out once, so a
call only checks its tensors, allocates, and hands their addresses to the engine."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnnprims.conf.call import Call
from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.rnn import RnnConf
from rnnprims.network.model import Model, Primitives
from rnnprims.primitive.engines import engine_class
from rnnprims.runtime.backend import Shape
from rnnprims.runtime.lazy import lazy, remember
from rnnprims.torch.operation import Operation, Rows

# The seed goes through the workspace, which starts at its tensor. So a receipt only says, by its
# length, whether forward was allowed TF32. The setting may be another by the time of backward.
_RECEIPTS = [torch.zeros(length, dtype=torch.int64, device="cpu") for length in (1, 2)]
_HALVES = {torch.float16: "float16", torch.bfloat16: "bfloat16"}

_Form = tuple[Shape, torch.dtype]


class _RoundingPrimitives(Primitives):
    """With what PyTorch can ask for and a descriptor cannot: see `cuda.conf.for_one_pass`."""

    def __init__(self, desc: RnnDesc, products: str, plain_dtype: str, data_dtype: str) -> None:
        super().__init__(desc, "cuda", one_pass=True)
        self._dtypes = products, plain_dtype, data_dtype

    def _for_one_pass(self, conf: RnnConf) -> RnnConf:
        engine: Any = engine_class("cuda")
        return engine.for_one_pass(conf, *self._dtypes)


class _BoundCall(NamedTuple):
    """What all calls of one size and kind have in common."""

    call: Call
    backend: Any
    run: Callable[..., None]  # of the `DirectCall`
    direct: Any
    inputs: list[_Form]
    outputs: list[Shape]
    room: int  # in elements
    workspace: int  # in bytes


class CudaOperation(Operation):
    def _data_dtype(self) -> torch.dtype:
        """The factors' type, if it has 16 bits. But "bi_sum" keeps float32: it adds with atomics,
        which sm_80 lacks in bfloat16."""
        is_narrow = self._factors in _HALVES and self.desc.direction != "bi_sum"
        return self._factors if is_narrow else self.dtype

    def forward(
        self, inputs: Sequence[Tensor], rows: Rows, save: bool, repeatable: bool = False
    ) -> list[Tensor]:
        seed, tf32 = rows[2], self._allows_tf32()
        kind = "forward_training" if save or seed is not None else "forward_inference"
        (_, backend, run, _, _, shapes, size, kept), lengths, inputs, addresses = self._prepare(
            kind, inputs, rows, tf32
        )
        x, address = inputs[0], backend.address
        outputs, room = list(starmap(x.new_empty, shapes)), x.new_empty(size)
        results, workspace = list(map(address, outputs)), None
        if kept:
            workspace = (x.new_zeros if repeatable else x.new_empty)(kept, dtype=torch.uint8)
        if seed is not None:  # on the device, where each replay of a graph draws it anew
            seed = seed.to(self.device, torch.int64)
        run(
            backend.stream, lengths, address(room), addresses, 0 if self._one_step else results[0],
            results[-self._n_states :], kept and address(workspace),
            0 if seed is None else address(seed),
        )  # fmt: skip
        if save and workspace is not None:
            outputs += workspace, _RECEIPTS[tf32].clone() if repeatable else _RECEIPTS[tf32]
        return outputs

    def backward(
        self, inputs: Sequence[Tensor], rows: Rows, saved: Sequence[Tensor],
        incoming: Sequence[Tensor | None], wanted: Sequence[bool], last_use: bool = False,
    ) -> list[Tensor | None]:  # fmt: skip
        tf32 = saved[1].numel() == 2
        binding, lengths, dense, addresses = self._prepare("backward", inputs, rows, tf32)
        x, backend, workspace = dense[0], binding.backend, saved[0].contiguous()
        if workspace.nbytes < binding.workspace or workspace.device != self.device:
            raise ValueError("saved: expected the workspace of the forward call, found another")
        slopes = list(map(self._dense_gradient, incoming, binding.outputs))
        if self._one_step:  # a cell's y is its h
            slopes.insert(1, None)
        if slopes[0] is None:
            slopes[0] = x.new_zeros(binding.call.y_shape)
        # The kernels give the gradients of all parameters or none, and so for the states.
        first, last = self._first_state, self._attention
        gradients: list[Any] = [torch.empty_like(x) if wanted[0] else None]
        for group in slice(1, first), slice(first, last):
            tensors = dense[group]
            gradients += (
                map(torch.empty_like, tensors) if any(wanted[group]) else [None] * len(tensors)
            )
        if self._takes_attention:
            gradients.append(x.new_empty(inputs[-1].shape, dtype=self.dtype))
        address, room = backend.address, x.new_empty(binding.room)
        binding.run(
            backend.stream, lengths, address(room), addresses, address(workspace),
            [0 if g is None else address(g) for g in slopes],
            [0 if g is None else address(g) for g in gradients],
        )  # fmt: skip
        if all(wanted):
            return gradients
        return [g if wants else None for g, wants in zip(gradients, wanted, strict=True)]

    def _prepare(
        self, kind: str, inputs: Sequence[Tensor], rows: Rows, tf32: bool
    ) -> tuple[_BoundCall, np.ndarray | None, Sequence[Tensor], list[int]]:
        """The binding, the lengths, the inputs as kernels can read them, and their addresses."""
        x, lengths, weights = inputs[0], None, self.dtype
        if self._first_state > 1 and inputs[1].dtype is not weights:
            weights = self._weights_dtype(inputs[1 : self._first_state])
        size: Any = x.shape
        if rows[0] is not None or rows[1] is not None:
            size, lengths = self._describe(x, rows)
        key = kind, size, weights, tf32
        binding = self._bindings.get(key) or remember(
            self._bindings, key, self._bind(kind, x, rows, *key[2:])
        )
        address, direct = binding.backend.address, binding.direct
        if not (self._are_dense(inputs, binding.inputs) and all(found := [*map(address, inputs)])):
            inputs = self._readable(binding, inputs)
            found = list(map(address, inputs))
        for position in direct.aligned:
            if found[position] % direct.ALIGNMENT:  # a view into a flat buffer, as FSDP makes
                inputs = [*inputs[:position], inputs[position].clone(), *inputs[position + 1 :]]
                found[position] = address(inputs[position])
        return binding, lengths, inputs, found

    def _allows_tf32(self) -> bool:
        """As PyTorch's own way to compute this would: cuDNN, or a loop of products."""
        backends: Any = torch.backends
        is_cudnns = not self._one_step and "#" not in self.settings[0] and backends.cudnn.enabled
        return (backends.cudnn.rnn if is_cudnns else backends.cuda.matmul).fp32_precision == "tf32"

    def _weights_dtype(self, parameters: Sequence[Tensor]) -> torch.dtype:
        """The kernels read 16-bit parameters as they are, if all have the same type."""
        dtype = parameters[0].dtype
        is_usable = self.dtype is torch.float32 and dtype in _HALVES
        return dtype if is_usable and all(p.dtype is dtype for p in parameters) else self.dtype

    def _readable(self, binding: _BoundCall, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Raises, or gives them with a copy in place of each that the kernels cannot read."""
        if len(inputs) != len(binding.inputs):
            self._dense_inputs(binding.call, inputs)  # which says what is amiss
        return [
            tensor
            if self._are_dense((tensor,), (form,)) and tensor.data_ptr()
            else self._checked(name, tensor, *form)
            for name, tensor, form in zip(self._names, inputs, binding.inputs, strict=True)
        ]

    def _dense_gradient(self, gradient: Tensor | None, shape: Shape) -> Tensor | None:
        if gradient is None or self._are_dense((gradient,), ((shape, self.data_dtype),)):
            return gradient
        return self._checked("gradient", gradient, shape, self.data_dtype)

    def _are_dense(self, tensors: Sequence[Tensor], forms: Sequence[_Form]) -> bool:
        device = self.device
        for tensor, (shape, dtype) in zip(tensors, forms):  # noqa: B905  (a keyword makes it slow)
            if tensor.dtype is not dtype or tensor.shape != shape or tensor.device != device:
                return False
            if not tensor.is_contiguous() or tensor.is_neg():
                return False
        return len(tensors) == len(forms)

    @lazy
    def _by_precision(self) -> dict[tuple[str, str], Any]:
        """`_RoundingPrimitives` or, for frozen weights, a `Model`."""
        return {}

    def _primitive(
        self, kind: str, call: Call, weights: torch.dtype, tf32: bool
    ) -> tuple[Any, Any]:
        """With the packed weights, if they are frozen."""
        frozen, is_free = self._frozen, self.dtype is torch.float32 and self.desc.fpmath == "strict"
        key = _HALVES.get(self._factors, "tf32" * (tf32 and is_free)), _HALVES.get(weights, "")
        if frozen and not key[0]:
            return frozen.inference(call)[::2]
        if key not in self._by_precision:
            self._by_precision[key] = (
                Model(replace(frozen.desc, fpmath="tf32"), frozen.weights).on_engine("cuda")
                if frozen
                else _RoundingPrimitives(self.desc, *key, _HALVES.get(self.data_dtype, ""))
            )
        found = self._by_precision[key]
        return found.inference(call)[::2] if frozen else (found.get(kind, call), None)

    def _bind(
        self, kind: str, x: Tensor, rows: Rows, weights: torch.dtype, tf32: bool
    ) -> _BoundCall:
        call, backend = self._describe(x, rows)[0], self._primitives.backend_of(x)
        with backend.device:  # type: ignore[attr-defined]
            primitive, packed = self._primitive(kind, call, weights, tf32)
        holders = () if self._frozen else self.blueprint.holders(1)
        direct = primitive._engine.direct(
            call, holders, self._first_state, self.settings[3], packed
        )
        run = direct.backward if kind == "backward" else direct.forward
        dtypes = [self.data_dtype] * self._attention + [self.dtype] * self._takes_attention
        dtypes[1 : self._first_state] = [weights] * (self._first_state - 1)
        forms = list(zip(self._input_shapes(call), dtypes, strict=True))
        return _BoundCall(
            call, backend, primitive._logged(run, call) if primitive._verbose else run, direct,
            forms, self._output_shapes(call),
            direct.room // self.data_dtype.itemsize + 1, primitive.pd.conf.workspace_bytes,
        )  # fmt: skip
