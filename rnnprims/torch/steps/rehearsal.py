"""Tells in microseconds that a step does what it did before.

The step is called on stand-ins, and then so is the backward of each custom Function in it. Each of
their calls of PyTorch is looked up in a tree of those that recordings have seen. Nothing that
changes from step to step is computed. At the first call that is not in the tree, the rehearsal
stops, and the step is recorded.

A *sign* describes a call, or a result. A *branch* of the tree maps each sign that may come next to
the branch after it and to a *reply*: what a call gives, or `_MAKE` if it is to be made.
"""

import functools
import sys
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.distributions import constraints
from torch.overrides import TorchFunctionMode

from rnnprims.torch import context
from rnnprims.torch.steps import refusal
from rnnprims.torch.steps.recording import Ref, StepRecorder, inputs_of, ref
from rnnprims.torch.steps.substitutes import SUBSTITUTES

_ATOMS = {
    int, float, complex, bool, str, types.NoneType, types.EllipsisType, types.NotImplementedType,
    torch.Size, torch.dtype, torch.device, torch.memory_format, np.float32, np.float64, np.int64,
}  # fmt: skip
# What these give does not depend on a tensor's elements.
_QUERIES = {
    "dim", "ndim", "ndimension", "size", "shape", "numel", "__len__", "dtype", "device", "is_cpu",
    "is_cuda", "is_floating_point", "is_complex", "is_nested", "__setitem__", "_is_all_true",
}  # fmt: skip
# What no dispatch mode sees.
_READS = {
    "tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage",
    "__repr__", "__format__", "__reduce_ex__", "__deepcopy__", "apply_", "map_", "map2_",
    "__float__", "__int__", "__index__", "__bool__", "__complex__",
}  # fmt: skip
_AUTOGRAD = {"backward", "grad", "register_hook", "retain_grad", "grad_fn", "requires_grad_"}
_SETTABLE = "real", "imag", "_backward_hooks"  # a script's change in place clears the last
# These make tensors of lists, and read a tensor in a list unseen.
_TAKE_LISTS = {"tensor", "as_tensor", "asarray", "new", "new_tensor", "__getitem__", "__setitem__"}
_MAKE, _BACKWARD = object(), object()


class UnrehearsedError(BaseException):
    """The step's own handlers must not catch it."""


class _Signer(TorchFunctionMode):
    """Numbers the tensors in the order in which it meets them."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.tensors = list(inputs)
        self.numbers = {id(tensor): number for number, tensor in enumerate(inputs)}
        self.made: list[Tensor] = []  # by the step's calls
        self.signs: list[Any] = []  # those that it has followed
        self._n_followed: int | None = None  # the tensors met by the last sign. None is all

    def meet(self, tensor: Tensor) -> Tensor:
        self.numbers[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)
        return tensor

    def sign(self, values: Any) -> tuple[Any, ...]:
        """Equal for values that PyTorch treats alike, whatever a tensor's elements are."""
        signs: list[Any] = []
        for value in values:
            if (number := self.numbers.get(id(value))) is not None:
                signs.append(number)
            elif (kind := type(value)) in _ATOMS:
                signs.append((kind, value))
            elif isinstance(value, (tuple, list)):
                signs.append((kind, self.sign(value)))
            elif isinstance(value, Tensor):
                self.meet(value)
                signs.append((kind, value.shape, value.dtype, value.device, value.requires_grad))
            elif kind is slice:
                signs.append((kind, self.sign((value.start, value.stop, value.step))))
            else:
                signs.append((kind, float("nan")))  # equal to nothing
        return tuple(signs)

    def sign_call(self, function: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
        modes = torch.is_grad_enabled(), context.is_any_autocast_enabled()
        return function, modes, self.sign(args), self.sign(kwargs.items()) if kwargs else ()

    def sign_result(self, result: Any) -> tuple[Any, ...]:
        """Of a call that was made. A shape or a number may depend on the weights."""
        count, sign = len(self.tensors), self.sign((result,))
        self.made += self.tensors[count:]
        return sign

    def sign_end(self, results: list[Tensor]) -> tuple[Any, ...]:
        """Of the step. No mode sees a custom Function, so this has its inputs and results."""
        signs = [self.sign(results)]
        for tensor in self.made:
            if isinstance(function := tensor.grad_fn, BackwardCFunction):
                edges = inputs_of(function, self.tensors)
                signs.append(
                    self.sign((tensor, tensor.output_nr, function.needs_input_grad, edges))
                )
        return tuple(signs)

    def run_backward(self, function: Any, slopes: list[Tensor]) -> Any:
        for slope in slopes:
            self.meet(slope)
        with torch.no_grad(), self:
            found = function.apply(*slopes)
        self.follow(self.sign((found,)))
        return found

    def follow(self, sign: Any) -> Any:
        raise NotImplementedError

    def agrees(self, later: "_Signer") -> bool:
        """Whether they made the same calls on the same weights, as far as both went."""
        own = {*map(id, self.made)}
        pairs = zip(self.tensors, later.tensors[: later._n_followed], strict=False)
        is_same = all(a is b or a.is_meta or id(a) in own for a, b in pairs)
        signs = zip(self.signs, later.signs, strict=False)
        return is_same and all(a == b or repr(a) == repr(b) for a, b in signs)


class Rehearsal(_Signer):
    def __init__(self, inputs: Sequence[Tensor], tree: dict[Any, Any]) -> None:
        super().__init__(inputs)
        self._branch = tree

    def follow(self, sign: Any) -> Any:
        """Gives the reply."""
        self.signs.append(sign)
        if (known := self._branch.get(sign)) is None:
            self._branch = {}
            raise UnrehearsedError
        self._branch, reply = known
        return reply

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (reply := self.follow(self.sign_call(func, args, kwargs))) is not _MAKE:
            return self._given(reply)
        self.follow(self.sign_result(result := func(*args, **(kwargs or {}))))
        return result

    def _given(self, reply: Any) -> Any:
        if (kind := type(reply)) is Tensor:
            if not reply.requires_grad:  # a Function may give it a history
                self.made.append(reply := reply.detach())
            return self.meet(reply)
        if kind is Ref:
            return self.tensors[reply.index]
        return reply if kind in _ATOMS else kind([*map(self._given, reply)])

    def run_backwards(self) -> None:
        while _BACKWARD in self._branch:
            function: Any = self.tensors[self.follow(_BACKWARD).index].grad_fn
            self.run_backward(function, [stand_in(m, False) for m in function._input_metadata])


def stand_in(like: Any, needs_grad: bool) -> Tensor:
    """It has no values, so code that goes around the mode cannot make a result pass for data."""
    return torch.empty(like.shape, dtype=like.dtype, device="meta", requires_grad=needs_grad)


class _NewTensor(NamedTuple):
    tensor: Tensor
    needs_grad: bool  # when it was made


class Prompter(_Signer):
    """Goes with a recording. It refuses what that cannot see, and notes the path for rehearsals.

    Attributes:
        replies: one for each sign; or None if the step must be recorded every time.
        literals: the ids of the tensors that calls have made of Python's numbers.
    """

    def __init__(self, inputs: Sequence[Tensor], recording: StepRecorder) -> None:
        super().__init__(inputs)
        self.replies: list[Any] | None = []
        self._n_followed = len(inputs)
        self.literals: set[int] = set()
        self._recording, self._stood_in = recording, set(self.numbers)
        self._n_nodes = len(recording.nodes)
        self._lent: list[tuple[np.ndarray, np.ndarray]] = []  # tensors' memory, and a copy

    def check_lent(self) -> None:
        """No mode sees NumPy write to a tensor."""
        changed = [(now, old) for now, old in self._lent if now.tobytes() != old.tobytes()]
        for now, old in changed[::-1]:
            now[...] = old
        if changed:
            raise refusal.Refusal("changes a tensor in place, through NumPy", refusal.HIDDEN)

    def follow(self, sign: Any, reply: Any = None) -> None:
        if self.replies is not None:
            self.signs.append(sign)
            self.replies.append(reply)
            self._n_followed = len(self.tensors)

    def check_all_seen(self) -> None:
        """TorchScript and extensions run operators that a rehearsal would miss."""
        if len(self._recording.nodes) != self._n_nodes:
            self.replies = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, kwargs = self._recording, kwargs or {}
        if recording.is_busy:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        attribute = func.__self__.__name__ if name in ("__get__", "__set__") else name
        self.check_all_seen()
        recording.resolved.clear()
        if (name == "__set__" and attribute not in _SETTABLE) or attribute in _AUTOGRAD:
            if sys._getframe(1).f_globals is vars(torch.utils.hooks):
                recording.refuse("calls a module with a backward hook", "Remove the hook")
            recording.refuse(f"uses autograd's .{attribute}", refusal.AFTERWARDS)
        operands = _tensors((args, [*kwargs.values()]))
        if any(map(torch.nn.parameter.is_lazy, operands)):
            recording.refuse("calls a lazy module that has no weights yet", "Call it before scan")
        count, n_closed, run = len(recording.nodes), len(recording.closed), func
        read = operands if name in _READS else _listed(name, [*args, *kwargs.values()])
        if name == "__bool__" and sys._getframe(1).f_globals is vars(constraints):
            name = attribute = "_is_all_true"  # a check that stops early at an asymmetric matrix
            read = []
        if self._varies(read):
            recording.refuse(*(refusal.BRANCH if name in _READS else refusal.LISTED))
        is_made = self._stood_in.isdisjoint(map(id, operands))  # by a rehearsal too
        is_unseen = name == "_is_all_true" and not is_made
        if name in SUBSTITUTES and "out" not in kwargs and (is_unseen or self._varies(operands)):
            run = functools.partial(SUBSTITUTES[name], recording.require)
        if name in ("numpy", "__array__"):
            self._lent.append((array := run(*args, **kwargs), array.copy()))
            self.replies = None
            return array
        if context.is_compiler_watching():  # it would trace a rehearsal
            self.replies = None
        if self.replies is None:
            return run(*args, **kwargs)
        sign, result = self.sign_call(func, args, kwargs), run(*args, **kwargs)
        self._n_nodes = len(recording.nodes)
        if name in _TAKE_LISTS and not read:
            self.literals.update(map(id, recording.closed[n_closed:]))
        # What depends only on closed-over tensors is made, since the step may cache it.
        varies = any(node.kind for node in recording.nodes[count:])
        if not varies and is_made:
            self.follow(sign, _MAKE)
            self.follow(self.sign_result(result))
        else:
            self._stood_in.update(map(id, _tensors([result])))
            self.follow(sign, result if attribute in _QUERIES else self._reply(result))
        return result

    def _varies(self, tensors: list[Tensor]) -> bool:
        return any(self._recording.nodes[self._recording.use(each)].kind for each in tensors)

    def _reply(self, result: Any) -> Any:
        if id(result) in self.numbers:
            return ref(self.numbers[id(result)], False)
        if isinstance(result, Tensor):
            self.made.append(self.meet(result))
            return _NewTensor(result, result.requires_grad)
        if isinstance(result, (tuple, list)) and type(result) is not torch.Size:
            return type(result)([*map(self._reply, result)])
        if result is not None and result is not NotImplemented:  # as `h == None` gives
            self.replies = None
        return result

    def record_backward(self, output: Tensor, slopes: list[Tensor]) -> Any:
        self._n_nodes = len(self._recording.nodes)
        self._stood_in.update(map(id, slopes))
        self.follow(_BACKWARD, self._reply(output))
        found = self.run_backward(output.grad_fn, slopes)
        self.check_all_seen()
        return found

    def add_to(self, branch: dict[Any, Any]) -> dict[Any, Any]:
        """Adds the path to a tree, and gives the branch at its end."""
        for sign, reply in zip(self.signs, self.replies or (), strict=True):
            if sign not in branch:
                branch[sign] = {}, _with_stand_ins(reply)
            branch = branch[sign][0]
        return branch


def _with_stand_ins(reply: Any) -> Any:
    if type(reply) is _NewTensor:
        is_custom = isinstance(reply.tensor.grad_fn, BackwardCFunction)
        return stand_in(reply.tensor, reply.needs_grad and not is_custom)
    is_plural = isinstance(reply, (tuple, list)) and type(reply) is not torch.Size
    return type(reply)([*map(_with_stand_ins, reply)]) if is_plural else reply


def _tensors(values: Any) -> list[Tensor]:
    if isinstance(values, (tuple, list)):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, Tensor) else []


def _listed(name: str, args: list[Any]) -> list[Tensor]:
    if name not in _TAKE_LISTS:
        return []
    if name.endswith("item__") and type(args[1]) is tuple:  # which only parts the axes
        args = [*args[1], *args[2:]]
    return _tensors([each for each in args if not isinstance(each, Tensor)])
