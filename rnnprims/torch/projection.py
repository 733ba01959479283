"""A mixer's nn.Linear layers, which take most of its time, on our GEMM where that is faster."""

import functools
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rnnprims.cells import Cell, Step
from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.target import host_target
from rnnprims.runtime import pickling
from rnnprims.torch import blueprint, context, dispatch
from rnnprims.torch.context import EAGER
from rnnprims.torch.operation import Settings

_FEWEST_STEPS = 32  # that repay the packing of the weights
_FEWEST_WEIGHTS = 1 << 18  # that repay a call
# The methods that a swapped layer is given.
_OWN = "forward", context.REPLICATE, "__reduce_ex__", "__prepare_scriptable__"


class _Projection(Cell):
    states = {"unused": 1}  # noqa: RUF012

    def equations(self, step: Step) -> Any:
        step.output(step.dense(step.x, step.hidden_size, "weight"))
        return step.h


@functools.lru_cache(16)
def _registered(width: int, depth: int, bias: bool) -> tuple[str, blueprint.Blueprint]:
    return blueprint.register(RnnDesc(_Projection(), depth, width, bias=bias), False)


class _Linear(torch.autograd.Function):
    """Of x (1, rows, K). It keeps what F.linear does, where our own training pass would keep packed
    weights and a copy of y."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        wants_dx, wants_dweight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if wants_dweight else None, weight if wants_dx else None)
        given = [x, *([] if bias is None else [bias[None]]), weight]
        key, _ = _registered(*weight.shape, bias is not None)
        settings = Settings(key, False, 0.0, False)
        return dispatch.run(EAGER, settings, given, len(given), None, None, None)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """The K of the weights' gradient changes with the call, so that one stays PyTorch's."""
        x, weight = ctx.saved_tensors
        wants_dx, wants_dweight, wants_dbias = ctx.needs_input_grad
        return (
            _linear(dy, weight.T, None) if wants_dx else None,
            dy[0].T @ x[0] if wants_dweight else None,
            dy[0].sum(0) if wants_dbias else None,
        )


def _is_readable(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and context.has_storage(tensor)
    return is_dense and tensor.is_cpu and tensor.dtype is torch.float32


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As F.linear. A trace must not see the test of T."""
    given = [each for each in (x, weight, bias) if each is not None]
    is_plain = context.route(given) == EAGER and not context.is_any_autocast_enabled()
    is_long = is_plain and x.dim() == 3 and x.size(1) >= _FEWEST_STEPS and x.numel() > 0
    if is_long and all(map(_is_readable, given)):
        return _Linear.apply(x.flatten(0, 1)[None], weight, bias).view(*x.shape[:2], -1)
    return F.linear(x, weight, bias)


class _ProjectionForward:
    """It holds its layer weakly, since in a cycle the weights would wait for the garbage collector.
    No copy of the layer may share it, or that would run on this layer's weights."""

    def __init__(self, layer: nn.Linear) -> None:
        self._layer = weakref.ref(layer)

    @property
    def layer(self) -> nn.Linear:
        if (layer := self._layer()) is None:
            raise ReferenceError("forward: its nn.Linear was dropped. Keep the layer itself")
        return layer

    def __call__(self, input: Tensor) -> Tensor:
        layer = self.layer
        if type(layer) is not nn.Linear:  # its class has changed since
            return type(layer).forward(layer, input)
        return _linear(input, layer.weight, layer.bias)

    def replica(self) -> nn.Module:
        """For nn.DataParallel."""
        replica = getattr(type(self.layer), context.REPLICATE)(self.layer)
        restore_projection(replica)
        return replica

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        """For `copy` and `pickle`, which look for `__reduce_ex__` on the instance."""
        items = self.layer.__getstate__().items()
        state = {k: v for k, v in items if k not in _OWN or getattr(v, "__self__", v) is not self}
        return pickling.unpickle, ("torch mixer layer", type(self.layer)), state

    def restored(self) -> nn.Linear:
        """For torch.jit.script, which compiles only a method of the class."""
        restore_projection(layer := self.layer)
        return layer


def _swapped(layer: nn.Linear) -> nn.Linear:
    ours = _ProjectionForward(layer)
    vars(layer).update(zip(_OWN, (ours, ours.replica, ours.reduce, ours.restored), strict=True))
    return layer


pickling.register("torch mixer projection", _ProjectionForward, lambda ours: [ours.layer])
pickling.MAKERS["torch mixer layer"] = lambda kind: _swapped(object.__new__(kind))


def _outruns_blas() -> bool:
    """MKL uses AVX-512 only on Intel's CPUs. On others that have it, our GEMM is twice as fast."""
    name = vars(torch.cpu).get("get_capabilities", dict)().get("cpu_name", "")
    return torch.backends.mkl.is_available() and "AMD" in name and host_target().vector_bytes == 64


def swap_projection(layer: nn.Module) -> None:
    """Leaves it as it is unless it is a large, plain nn.Linear."""
    if type(layer) is not nn.Linear or "forward" in vars(layer) or not _outruns_blas():
        return
    if layer.weight.is_cpu and layer.weight.numel() >= _FEWEST_WEIGHTS:
        _swapped(layer)


def restore_projection(layer: nn.Module) -> None:
    if isinstance(vars(layer).get("forward"), _ProjectionForward):
        for name in _OWN:
            del vars(layer)[name]
