"""All of the CPU engine's dealings with Numba's compiler.

The executors work on raw addresses and 64-bit integers. Arithmetic on data is left to generated
kernels, whose addresses the plan holds, so one compilation serves every cell, dtype and tile.

    @helper    called from compiled code alone
    @task      has a C address, for the thread pool
    @entry     called from Python, without the GIL
"""

import functools
import gc
import inspect
import pickle
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from numba import njit, types
from numba.core import cgutils, config, serialize, typed_passes, untyped_passes
from numba.core.caching import NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase, CompileResult, Flags, compile_extra
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from rnnprims.cpu.codegen.intrinsics import ADDRESS, OBJECT
from rnnprims.runtime import cache
from rnnprims.runtime.lazy import lazy

__all__: list[str] = []

Function = TypeVar("Function", bound=Callable[..., Any])

# As an entry's argument: an array (its first byte), an address, or None for 0.
Address = Annotated[Any, ADDRESS]
# As an entry's argument: any object, as its address. Such an entry keeps the GIL.
Object = Annotated[Any, OBJECT]

_OPTIONS = {"_nrt": False, "error_model": "numpy", "boundscheck": False}
_NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


class _IrOnly(JITCodeLibrary):
    """Code that will only ever be linked into other code.

    Numba optimises and assembles each function together with all that it calls, so a helper five
    calls deep would be compiled six times. This leaves both to the entry or task at the top.
    """

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Pipeline(CompilerBase):
    """Numba's passes, less those for arrays, closures, objects and reference counts."""

    def define_pipelines(self) -> list[PassManager]:
        passes = PassManager("executors")
        for step in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.AnnotateTypes,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            passes.add_pass(step)
        passes.finalize()
        return [passes]


@functools.cache
def _lower(function: Callable[..., Any], arguments: tuple[types.Type, ...]) -> CompileResult:
    flags = cpu_target.options.parse_as_flags(Flags(), _OPTIONS | _NO_WRAPPERS | {"nopython": True})
    flags.no_compile = True
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = _IrOnly(target.codegen(), function.__qualname__)
    return compile_extra(typing, target, function, arguments, None, flags, {}, library, _Pipeline)


def helper(function: Function) -> Function:
    """`@njit`, less the parts that make a deep tree of small functions slow to compile."""

    def typer(context: Any, *given: types.Type) -> Any:
        plain = tuple(
            types.int64 if kind in (ADDRESS, OBJECT) else types.unliteral(kind) for kind in given
        )
        lowered = _lower(function, plain)

        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            context.add_linking_libs([lowered.library])
            values = cgutils.unpack_tuple(builder, args[0], len(given))
            values = [
                context.cast(builder, *cast) for cast in zip(values, given, plain, strict=True)
            ]
            return context.call_internal(builder, lowered.fndesc, lowered.signature, values)

        return lowered.signature.return_type(types.StarArgTuple.from_types(given)), codegen

    typer.__name__, typer.__doc__ = function.__name__, function.__doc__
    return intrinsic(typer)


class _DiskCache(NullCache):
    """Numba's own cache misses edits to a callee, trusts damaged files, and needs a writable
    folder. This one has Numba's interface and `cache`'s guarantees."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"

    def load_overload(self, sig: Any, target_context: Any) -> CompileResult | None:
        stored = cache.load(self._name)
        return CompileResult._rebuild(target_context, *pickle.loads(stored)) if stored else None

    def save_overload(self, sig: Any, cres: CompileResult) -> None:
        cache.store(self._name, "", serialize.dumps(cres._reduce()))


def _compile(function: Callable[..., Any], **options: bool) -> CompileResult:
    parameters = inspect.get_annotations(function, eval_str=True)
    del parameters["return"]
    signature = tuple(
        types.int64 if kind is int else get_args(kind)[1] for kind in parameters.values()
    )
    if OBJECT in signature:
        options["nogil"] = False
    with global_compiler_lock:
        disabled, config.DISABLE_JIT = config.DISABLE_JIT, False  # Python could not run these
        collects = gc.isenabled()
        gc.disable()  # it would spend a tenth of the time walking Numba's tables, in vain
        try:
            dispatcher = njit(pipeline_class=_Pipeline, **_NO_WRAPPERS | _OPTIONS | options)(
                function
            )
            dispatcher._cache = _DiskCache(function)
            dispatcher.compile(signature)
        finally:
            config.DISABLE_JIT = disabled
            if collects:
                gc.enable()
        _keep_alive.append(dispatcher)
        return dispatcher.overloads[signature]


_keep_alive: list[object] = []


class task:
    """A C function of integers, compiled when its address is first asked for."""

    _wrappers: ClassVar = {"no_cfunc_wrapper": False}

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @lazy
    def _result(self) -> CompileResult:
        return _compile(self.function, **self._wrappers)

    @lazy
    def address(self) -> int:
        compiled = self._result
        return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name)


class entry(task):
    """A task that Python can call too, as `compiled`.

    It has one signature and skips Numba's dispatch on types, so a call costs about 0.2 us. It
    checks nothing: the caller vouches for the size and layout of every array.
    """

    _wrappers: ClassVar = {"no_cpython_wrapper": False, "no_cfunc_wrapper": False, "nogil": True}

    @property
    def compiled(self) -> Callable[..., Any]:
        return self._result.entry_point
