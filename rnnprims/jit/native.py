"""From LLVM IR to machine code in this process, by way of the disk cache."""

import weakref
from collections.abc import Callable

import llvmlite.binding as llvm
from llvmlite import ir

from rnnprims.conf.target import ARM, host_cpu
from rnnprims.runtime import cache, forks

_loaded: dict[tuple[str, str], llvm.ExecutionEngine] = {}
# Who uses each module that `lease` has loaded. All other code is never freed.
_users: dict[tuple[str, str], weakref.WeakSet[object]] = {}

cache.fingerprint("cpu")


class _User:
    pass


class _LeasedAddress(int):
    user: _User  # since an int can have no weak reference


def tuned(triple: str, features: str) -> str:
    """Otherwise LLVM splits vpdpwssd, for a latency that a tile hides."""
    return f"{features},+fast-dpwssd".lstrip(",") if triple.startswith("x86_64") else features


def machine_for(triple: str, cpu: str, features: str = "") -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # In Mach-O for Arm the loader puts the C library out of the range of the small model's calls.
    model = "large" if triple.startswith(ARM) and "-apple-" in triple else "small"
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu, tuned(triple, features), opt=3, reloc="pic", codemodel=model, jit=True
    )


def emitted(emit: Callable[[ir.Module], None], triple: str = "") -> llvm.ModuleRef:
    """An emitter writes its loops as they should run, so no optimisation pass follows."""
    module = ir.Module()
    module.triple = triple or host_cpu()[0]
    emit(module)
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    return parsed


def any_cpu() -> tuple[str, str, str]:
    """As `host_cpu`, for code that runs on every CPU of this architecture and system."""
    return host_cpu()[0], "", ""


def _object_file(module: llvm.ModuleRef, cpu: tuple[str, str, str]) -> bytes:
    # The loader needs writable memory for the addresses of C functions, and gets a page of it
    # only if the module has writable data.
    module.link_in(llvm.parse_assembly("@rnnprims.writable = global i64 1"))
    with machine_for(*cpu) as machine:  # which holds on to much of what it has compiled
        return machine.emit_object(module)


@forks.prepares
def load(
    name: str, key: str, build: Callable[[], llvm.ModuleRef], is_portable: bool = False
) -> Callable[[str], int]:
    """Gives the address of each function of a module by name. `key` must determine the module.
    Code that `is_portable` may have been compiled on another machine."""
    if (name, key) not in _loaded:
        cpu, compiler = (any_cpu(), "") if is_portable else (host_cpu(), cache.compiler_versions())
        code = cache.fetch(
            "cpu", name, repr((cpu, compiler, key)), lambda: _object_file(build(), cpu)
        )
        machine, empty = machine_for(*any_cpu()), emitted(lambda module: None)
        # LLVM's own memory manager may put a module's sections over 2 GiB apart, and abort.
        engine = llvm.create_mcjit_compiler(empty, machine, use_lmm=True)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _loaded[name, key] = engine
    return _loaded[name, key].get_function_address


@forks.prepares
def lease(name: str, key: str, build: Callable[[], llvm.ModuleRef], function: str) -> int:
    """A function's address, which is valid for as long as the very object is kept. Unused modules
    are freed here, since a finaliser could hold LLVM's lock during a fork."""
    if (name, key) not in _loaded:
        for unused in [module for module, users in _users.items() if not users]:
            del _users[unused]
            _loaded.pop(unused).close()
    address = _LeasedAddress(load(name, key, build)(function))
    address.user = _User()
    _users.setdefault((name, key), weakref.WeakSet()).add(address.user)
    return address
