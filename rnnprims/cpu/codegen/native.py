"""From an emitter to machine code in this process, by way of the disk cache."""

from collections.abc import Callable

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock

from rnnprims.conf.target import host_cpu
from rnnprims.runtime import cache

__all__: list[str] = []

Emitter = Callable[[ir.Module], None]

# Loaded code is never freed: plans hold its addresses.
_loaded: dict[tuple[str, str], llvm.ExecutionEngine] = {}


def _machine(triple: str, cpu: str, features: str) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=3, reloc="pic", codemodel="small", jit=True
    )


def _parse(emit: Emitter, triple: str) -> llvm.ModuleRef:
    # The emitters write the loops as they should run, so no optimisation pass follows.
    module = ir.Module()
    module.triple = triple
    emit(module)
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    return parsed


def assembly(emit: Emitter, triple: str, cpu: str, features: str = "") -> str:
    """The emitted kernels for any CPU, as text."""
    with global_compiler_lock:
        return _machine(triple, cpu, features).emit_assembly(_parse(emit, triple))


def load(name: str, key: str, emit: Emitter) -> Callable[[str], int]:
    """Gives the address of each emitted kernel by name. `key` must determine what is emitted."""
    with global_compiler_lock:
        if (name, key) not in _loaded:
            machine = _machine(*host_cpu())
            code = cache.load(name, key)
            if code is None:
                code = machine.emit_object(_parse(emit, machine.triple))
                cache.store(name, key, code)
            # LLVM's own memory manager may put a kernel's sections over 2 GiB apart, and abort.
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _loaded[name, key] = engine
        return _loaded[name, key].get_function_address
