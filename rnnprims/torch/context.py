"""What PyTorch is doing with the current call: running, compiling, recording or transforming it.

Some of these questions have no public answer. PyTorch's private names for them are all here.
"""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental import proxy_tensor
from torch.overrides import has_torch_function_unary

# The precision of the arithmetic, for each type of tensor.
ARITHMETIC = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}

# The routes that a call can take.
EAGER = "eager"  # straight to the kernels
COMPILED = "compiled"  # to the kernels, through operators that torch.compile can hold
STANDARD = "standard"  # something must see PyTorch's own operators, or only they take the tensors
TRANSFORMED = "transformed"  # PyTorch differentiates or batches each operator itself

_PLAIN = nn.Parameter, Tensor
_is_tracing = torch._C._is_tracing
_are_transforms_active = torch._C._are_functorch_transforms_active
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
without_autocast = torch._C._DisableAutocast
REPLICATE = "_replicate_for_data_parallel"  # the method that copies a module for another GPU
GLOBAL_HOOKS = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
is_profiling = torch.autograd._profiler_enabled
mark_copy_on_write, is_copy_on_write = torch._lazy_clone, vars(torch._C)["_is_cow_tensor"]
count_holders = vars(torch._C.TensorBase)["_use_count"]  # of a tensor, with Python as one
# Unlike `data_ptr`, it is no address to write to. PyTorch 2.11 lacks the method.
address = getattr(
    Tensor,
    "const_data_ptr",
    lambda tensor: (vars(torch._C)["_data_address"](tensor), tensor.storage_offset()),
)


def route(tensors: Sequence[Any]) -> str:
    """For a call with these arguments, x first. Any of them may be something else by mistake."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN and not _is_plain_subclass(type(tensor)):
            return STANDARD
    x = tensors[0]
    if not (x.is_cpu or x.is_cuda) or x.dtype not in ARITHMETIC:
        return STANDARD
    if is_dynamo_compiling():
        if is_exporting():
            return STANDARD
        return TRANSFORMED if _are_transforms_active() else COMPILED
    if _is_recorded(x):
        return STANDARD
    return TRANSFORMED if _are_transforms_active() or forward_ad._current_level >= 0 else EAGER


def is_exporting() -> bool:
    """In PyTorch 2.11, the public function also says so under torch.compile."""
    return torch.compiler._is_exporting_flag


def _is_recorded(x: Tensor) -> bool:
    """Whether a tracer, or a mode such as the FLOP counter's, sees each operator."""
    if _is_tracing() or _count_dispatch_modes():
        return True
    # A trace from above autograd keeps its mode elsewhere.
    return has_torch_function_unary(x) and proxy_tensor.get_proxy_mode() is not None


def _is_plain_subclass(kind: type) -> bool:
    """Unlike fake, distributed and quantizing tensors, it leaves operators to PyTorch."""
    if not issubclass(kind, Tensor) or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    owner = next(base for base in kind.__mro__ if "__torch_function__" in base.__dict__)
    return owner in _PLAIN or kind.__torch_function__ is nn.Parameter.__torch_function__


def has_storage(tensor: Tensor | None) -> TypeGuard[Tensor]:
    """Batched gradients and lazy zeros have none, but pass for plain tensors."""
    return tensor is not None and torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def count_tensors_on(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata) - 1  # less Python's object


def is_first_derivative(x: Tensor, incoming: Iterable[Tensor | None]) -> bool:
    """Whether the backward pass that is running is a plain one, which the kernels can serve."""
    given = [gradient for gradient in incoming if gradient is not None]
    if not all(map(has_storage, given)):
        return False
    # Gradients are enabled here under create_graph, which is for a second derivative.
    return not torch.is_grad_enabled() and route([x, *given]) == EAGER


def values_of(tensor: Tensor) -> Any:
    """As a list, or None if it has no values or they would become constants of a trace."""
    if type(tensor) is not Tensor or _is_recorded(tensor):
        return None
    try:
        return tensor.tolist()
    except RuntimeError:  # it is batched, or on the meta device
        return None


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The type to which autocast would narrow a product with x, if it would."""
    device = "cpu" if x.is_cpu else "cuda"
    if not torch.is_autocast_enabled(device) or x.dtype is torch.float64 or x.device.type != device:
        return None
    return torch.get_autocast_dtype(device)


def allows_tf32(on_cudnn: bool) -> bool:
    """In cuDNN's RNNs, if it is enabled, or else in products. `torch.backends` is slow to ask."""
    operator = "rnn" if on_cudnn and torch._C._get_cudnn_enabled() else "matmul"
    return torch._C._get_fp32_precision_getter("cuda", operator) == "tf32"


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_autograd_compiled() -> bool:
    """Of the backward pass that is running."""
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")
    return compiler is not None and compiler.in_compiled_autograd_region


@contextlib.contextmanager
def unremembered() -> Iterator[None]:
    """Operators run unseen by checkpointing's hooks and by autocast's cache of weights, and
    TorchScript leaves their gradients to autograd."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        stack.enter_context(torch.jit.optimized_execution(False))
        while hooks := torch._C._autograd._top_saved_tensors_default_hooks(True):
            torch._C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
        yield


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Operators on plain tensors run unseen by any transform, export, trace or mode."""
    with contextlib.ExitStack() as stack:
        set_trace = vars(torch._C)["_set_tracing_state"]
        stack.callback(set_trace, torch._C._get_tracing_state())
        set_trace(None)
        while torch._C._len_torch_function_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        stack.enter_context(torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack())
        stack.enter_context(torch.utils._python_dispatch._disable_current_modes())
        yield


def is_plain(tensor: Tensor) -> bool:
    """It has values, and belongs to no transform or export."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return type(tensor) in _PLAIN and not (is_wrapped or tensor.is_meta)


def composite_kernel(op: Any) -> Any:
    """What runs an ATen operator as others, if autograd's dispatch would; or None."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        return None
    return functools.partial(op._op_dk, key)


def hidden_from_compiler(function: Any) -> Any:
    """With all that it calls. `torch.compiler.disable` would import the compiler."""
    frames = torch._C._dynamo.eval_frame
    skips = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skips)
    return function


def is_compiler_watching() -> bool:
    """Whether this thread is within a call of a compiled function."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def needs_one_graph() -> bool:
    """Of the compiler that is tracing the caller, as under `fullgraph=True`."""
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().one_graph


vars(needs_one_graph)["_dynamo_marked_constant"] = True  # its decorator imports the compiler


def keeps_graph() -> bool:
    """Whether the backward pass that is running retains its graph."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def allow_compilation() -> None:
    """Without this switch, torch.compile refuses every instance of nn.LSTM, GRU and RNN."""
    torch._dynamo.config.allow_rnn = True
