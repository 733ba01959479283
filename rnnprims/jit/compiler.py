"""Compiles executors with Numba, through `cfunc` and `numba.extending` alone.

Numba would optimise each function anew with all that it calls. So here each is a `cfunc` of its
own, in which the others are external symbols, and LLVM links and optimises them together, once.
"""

import functools
import operator
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature, get_annotations
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import extending, types
from numba.core.typing.templates import AttributeTemplate  # what `infer_getattr` takes

from rnnprims.jit import intrinsics, native
from rnnprims.jit.intrinsics import WORD, declare, symbol_of
from rnnprims.runtime import forks
from rnnprims.runtime.records import Record, RecordClass, layout_of, record_in

_BYTES = ir.IntType(8).as_pointer()
# Numba's rewrites are for arrays, which executors lack, and take a twentieth of its time.
_OPTIONS = {"error_model": "numpy", "debug": False, "no_rewrites": True}


class PointerType(types.Type):
    """The address of a record, or of the first in a table."""

    def __init__(self, record: type[Record]) -> None:
        self.record = record
        super().__init__(f"{record.__module__}.{record.__name__}*")


extending.register_model(PointerType)(extending.models.OpaqueModel)
extending.typeof_impl.register(RecordClass)(lambda record, _: types.TypeRef(PointerType(record)))


def _type_of(annotation: Any) -> types.Type:
    if record := record_in(annotation):
        return PointerType(record)
    if typing.get_origin(annotation) is tuple:
        return types.UniTuple(types.int64, len(typing.get_args(annotation)))
    if hasattr(annotation, "_fields"):
        return types.NamedUniTuple(types.int64, len(annotation._fields), annotation)
    return {None: types.void, bool: types.boolean, float: types.float64}.get(
        annotation, types.int64
    )


@extending.infer_getattr
class _FieldTypes(AttributeTemplate):
    key = PointerType

    def generic_resolve(self, kind: PointerType, name: str) -> types.Type | None:
        field = layout_of(kind.record)[0].get(name)
        return field and _type_of(field.record or int)


@extending.lower_getattr_generic(PointerType)
def _get_field(context: Any, builder: ir.IRBuilder, kind: Any, record: Any, name: str) -> ir.Value:
    offset, target, nested, is_relative = layout_of(kind.record)[0][name]
    address = builder.gep(record, [WORD(offset)])
    if nested:
        return address
    held = _BYTES if target and not is_relative else WORD
    value = builder.load(builder.bitcast(address, held.as_pointer()), align=1)
    if is_relative:
        value = builder.gep(address, [value])
        return value if target else builder.ptrtoint(value, WORD)
    return value


@extending.lower_setattr_generic(PointerType)
def _set_field(context: Any, builder: ir.IRBuilder, called: Any, args: Any, name: str) -> None:
    kind, given = called.args
    offset, target, _, is_relative = layout_of(kind.record)[0][name]
    address = builder.gep(args[0], [WORD(offset)])
    value = context.cast(builder, args[1], given, _type_of(target or int))
    if is_relative:
        value = builder.ptrtoint(value, WORD) if target else value
        value = builder.sub(value, builder.ptrtoint(address, WORD))
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


@extending.type_callable(operator.getitem)
def _type_element(context: Any) -> Any:
    return lambda table, index: table(table, types.int64) if type(table) is PointerType else None


@extending.lower_builtin(operator.getitem, PointerType, types.Integer)
def _element(context: Any, builder: ir.IRBuilder, called: Any, args: Any) -> ir.Value:
    return builder.gep(args[0], [builder.mul(args[1], WORD(layout_of(called.args[0].record)[1]))])


def _signature(executor: Callable[..., Any]) -> Any:
    *parameters, result = map(_type_of, get_annotations(executor, eval_str=True).values())
    return result(*parameters)


def _declare_executor(context: Any, builder: ir.IRBuilder, executor: Any) -> ir.Function:
    signature = _signature(executor)
    kinds = map(context.get_value_type, (signature.return_type, *signature.args))
    return declare(builder, symbol_of(executor), *kinds)


def _type_calls(function: Callable[..., Any], typer: Callable[..., Any]) -> None:
    """Numba would pack a typer's `*arguments` into a tuple, but leaves optional ones apart."""
    optional = (Parameter(f"a{i}", Parameter.POSITIONAL_ONLY, default=None) for i in range(12))
    vars(typer)["__signature__"] = Signature(list(optional))
    extending.type_callable(function)(lambda context: typer)


@functools.cache
def _register_executor(executor: Callable[..., Any]) -> None:
    llvm.add_symbol(symbol_of(executor), 1)  # Numba links its own copies, which never run
    _type_calls(executor, lambda *_: _signature(executor))

    @extending.lower_builtin(executor, types.VarArg(types.Any))
    def _(context: Any, builder: ir.IRBuilder, called: Any, args: Any) -> ir.Value:
        return builder.call(_declare_executor(context, builder, executor), args)


def _as_word(context: Any, builder: ir.IRBuilder, kind: types.Type, value: ir.Value) -> ir.Value:
    if isinstance(kind, types.TypeRef):
        return WORD(layout_of(kind.instance_type.record)[1])
    if isinstance(kind, types.Function):
        return builder.ptrtoint(_declare_executor(context, builder, kind.typing_key), WORD)
    if isinstance(kind, PointerType):
        return builder.ptrtoint(value, WORD)
    return context.cast(builder, value, kind, types.int64)


@functools.cache
def _register_intrinsic(emit: Callable[..., Any], gives_record: bool) -> None:
    _type_calls(emit, lambda *kinds: kinds[0].instance_type if gives_record else types.int64)

    @extending.lower_builtin(emit, types.VarArg(types.Any))
    def _(context: Any, builder: ir.IRBuilder, called: Any, args: Any) -> ir.Value:
        words = (_as_word(context, builder, *pair) for pair in zip(called.args, args, strict=True))
        result = emit(builder, *words) or WORD(0)
        return result if called.return_type == types.int64 else builder.inttoptr(result, _BYTES)


@forks.uninterrupted()
def register() -> None:
    """Tells Numba of every executor and intrinsic so far."""
    for executor in intrinsics.EXECUTORS:
        _register_executor(executor)
    for intrinsic in intrinsics.INTRINSICS:
        _register_intrinsic(*intrinsic)


@functools.cache
@forks.uninterrupted()
def _compile(executor: Callable[..., Any]) -> str:
    """The IR of a module that defines this executor's symbol."""
    # Python cannot run it. And Numba would vectorize for this CPU, in types that another may lack.
    config = numba.config
    before = config.DISABLE_JIT, config.LOOP_VECTORIZE
    config.DISABLE_JIT = config.LOOP_VECTORIZE = False
    try:
        compiled = numba.cfunc(_signature(executor), **_OPTIONS)(executor)
    finally:
        config.DISABLE_JIT, config.LOOP_VECTORIZE = before
    # The C wrapper calls the function itself as `noinline`.
    source = compiled.inspect_llvm().replace("noinline", "nounwind")
    return source.replace(compiled.native_name, symbol_of(executor))


def build_module(
    exported: Sequence[Callable[..., Any]], stand_ins: Mapping[Any, Any] | None = None
) -> llvm.ModuleRef:
    """These executors, with all that they call, optimised, and in need of nothing of Numba's.
    Calls of a key of `stand_ins` go to its value. If that is None, they must never happen."""
    register()
    by_symbol = {symbol_of(executor): executor for executor in intrinsics.EXECUTORS}
    module, names = native.emitted(lambda module: None), list(map(symbol_of, exported))
    missing = set(names)
    while missing:
        for name in sorted(missing):
            executor = (stand_ins or {}).get(by_symbol[name], by_symbol[name])
            if executor is None:
                declaration = re.search(r"declare (.*\))", str(module.get_function(name)))
                part = llvm.parse_assembly(
                    f"define {declaration and declaration[1]} {{unreachable}}"
                )
            else:
                part = llvm.parse_assembly(_compile(executor))
                part.get_function(symbol_of(executor)).name = name
            module.link_in(part)
        missing = {f.name for f in module.functions if f.is_declaration} & set(by_symbol)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in names:
            value.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(native.machine_for(*native.any_cpu()), tuning)
    passes.getModulePassManager().run(module, passes)
    if any(function.name.startswith(("numba", "NRT")) for function in module.functions):
        raise RuntimeError(f"{names}: an executor may raise, which needs Numba at run time")
    return module
