"""Tells in microseconds that a step does what it did before.

The step is called on stand-ins, and each of its calls of PyTorch is looked up in a tree of those
that recordings have seen. Nothing that changes from step to step is computed. At the first call
that is not in the tree, the rehearsal stops, and the step is recorded.
"""

import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnnprims.torch import context
from rnnprims.torch.steps import refusal
from rnnprims.torch.steps.recording import Ref, StepRecorder, ref

_ATOMS = {int, float, bool, str, types.NoneType, types.EllipsisType, torch.dtype, torch.device}
_QUERIES = {
    "dim", "ndim", "ndimension", "size", "shape", "numel", "__len__", "dtype", "device", "is_cpu",
    "is_cuda", "is_floating_point", "is_complex", "is_nested", "__setitem__",
}  # fmt: skip
# What no dispatch mode sees.
_READS = {
    "tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage",
    "__repr__", "__format__", "__reduce_ex__", "__deepcopy__", "apply_", "map_", "map2_",
}  # fmt: skip
_AUTOGRAD = {"backward", "grad", "register_hook", "retain_grad", "grad_fn", "requires_grad_"}


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """PyTorch's own takes the indices into Python, to check them."""
    count = int(tensor.max()) + 1 if num_classes < 0 else num_classes
    return (tensor[..., None] == torch.arange(count, device=tensor.device)).long()


_OWN = {torch.nn.functional.one_hot: _one_hot}


class UnrehearsedError(BaseException):
    """The step's own handlers must not catch it."""


class _Signer(TorchFunctionMode):
    """Numbers the tensors in the order in which it meets them."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.tensors = list(inputs)
        self.numbers = {id(tensor): number for number, tensor in enumerate(inputs)}

    def meet(self, tensor: Tensor) -> None:
        self.numbers[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)

    def sign(self, values: Any) -> tuple[Any, ...]:
        """Equal for values that PyTorch treats alike, whatever a tensor's elements are."""
        signs: list[Any] = []
        for value in values:
            kind = type(value)
            if (number := self.numbers.get(id(value))) is not None:
                signs.append(number)
            elif kind in _ATOMS:
                signs.append((kind, value))
            elif isinstance(value, Tensor):
                self.meet(value)
                signs.append((kind, value.shape, value.dtype, value.device, value.requires_grad))
            elif isinstance(value, (tuple, list)):
                signs.append((kind, self.sign(value)))
            elif kind is slice:
                signs.append((kind, self.sign((value.start, value.stop, value.step))))
            else:
                signs.append(object())  # equal to nothing
        return tuple(signs)

    def sign_call(self, function: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
        modes = torch.is_grad_enabled(), context.is_any_autocast_enabled()
        return function, modes, self.sign(args), self.sign(kwargs.items()) if kwargs else ()


class Rehearsal(_Signer):
    """`branch` maps the sign of each call that may come next to the branch after it, whether the
    call is to be made, and what it gives if it is not."""

    def __init__(self, inputs: Sequence[Tensor], branch: dict[Any, Any]) -> None:
        super().__init__(inputs)
        self.branch = branch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (known := self.branch.get(self.sign_call(func, args, kwargs))) is None:
            self.branch = {}
            raise UnrehearsedError
        self.branch, is_made, result = known
        if is_made:
            result = func(*args, **(kwargs or {}))
        elif type(result) is Ref:
            return self.tensors[result.index]
        elif type(result) is int:
            return result
        for each in result if isinstance(result, tuple) else (result,):
            if isinstance(each, Tensor) and id(each) not in self.numbers:
                self.meet(each)
        return result


def stand_in(tensor: Tensor) -> Tensor:
    """It has no values, so code that goes around the mode cannot make a result pass for data."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


class Prompter(_Signer):
    """Goes with a recording. It refuses what that cannot see, and notes the `calls` for rehearsals,
    or None if the step must be recorded every time."""

    def __init__(self, inputs: Sequence[Tensor], recording: StepRecorder) -> None:
        super().__init__(inputs)
        self.calls: list[tuple[Any, bool, Any]] | None = []
        self._recording, self._stood_in = recording, set(self.numbers)
        self._n_nodes = len(recording.nodes)

    def check_all_seen(self) -> None:
        """TorchScript and extensions run operators that a rehearsal would miss."""
        if len(self._recording.nodes) != self._n_nodes:
            self.calls = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, kwargs = self._recording, kwargs or {}
        if recording.is_busy:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        attribute = func.__self__.__name__ if name in ("__get__", "__set__") else name
        self.check_all_seen()
        if name == "__set__" or attribute in _AUTOGRAD:
            recording.refuse(f"uses autograd's .{attribute}", refusal.AFTERWARDS)
        if name in _READS and recording.nodes[recording.use(args[0])].kind:
            recording.refuse(*refusal.BRANCH)
        if context.is_compiler_watching():  # it would trace a rehearsal
            self.calls = None
        if self.calls is None:
            return _OWN.get(func, func)(*args, **kwargs)
        sign, count = self.sign_call(func, args, kwargs), len(recording.nodes)
        result = _OWN.get(func, func)(*args, **kwargs)
        self._n_nodes = len(recording.nodes)
        # What depends only on closed-over tensors is made, since the step may cache it.
        varies = any(node.kind for node in recording.nodes[count:])
        is_made = not varies and self._stood_in.isdisjoint(_ids((args, [*kwargs.values()])))
        tensors = result if isinstance(result, tuple) else (result,)
        if attribute in _QUERIES:
            self.calls.append((sign, is_made, result))
        elif id(result) in self.numbers:
            self._stood_in.update([] if is_made else [id(result)])
            self.calls.append((sign, is_made, ref(self.numbers[id(result)], False)))
        elif tensors and all(isinstance(t, Tensor) and id(t) not in self.numbers for t in tensors):
            self._stood_in.update([] if is_made else map(id, tensors))
            for tensor in tensors:
                self.meet(tensor)
            self.calls.append((sign, is_made, result))
        else:
            self.calls = None
        return result

    def add_to(self, branch: dict[Any, Any]) -> dict[Any, Any]:
        """Adds the calls to a tree, and gives the branch at their end."""
        for sign, is_made, result in self.calls or ():
            if sign not in branch:
                if isinstance(result, Tensor):
                    result = stand_in(result)
                elif isinstance(result, tuple) and not isinstance(result, torch.Size):
                    result = type(result)([stand_in(each) for each in result])
                branch[sign] = {}, is_made, result
            branch = branch[sign][0]
        return branch


def _ids(values: Any) -> list[int]:
    return [i for v in values for i in (_ids(v) if isinstance(v, tuple | list) else [id(v)])]
