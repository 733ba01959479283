"""LLVM modules and constant data to one object file, for a linker and for any machine."""

import hashlib
import re
from collections.abc import Callable, Collection, Sequence

import llvmlite.binding as llvm
from llvmlite import ir

from rnnprims.conf.platforms import Platform
from rnnprims.conf.target import LINE
from rnnprims.jit import native


def x86_function(name: str, machine_code: str) -> str:
    """The IR of `int32 name(int32, int32, void *)` in the System V convention, from hexadecimal
    digits, since llvmlite assembles only for the machine that it runs on."""
    code = [f"i8 {byte}" for byte in bytes.fromhex(machine_code)]
    return (
        f"define x86_64_sysvcc i32 @{name}(i32, i32, ptr) nounwind "
        f"prologue [{len(code)} x i8] [{', '.join(code)}] {{ unreachable }}\n"
    )


# Windows needs the pages of a large frame touched in turn, and Microsoft's runtime and MinGW's name
# that function differently. Ours walks r10 down by pages, from rsp to r11, which is rsp - rax.
_PROBE = "rnnprims.probe"
_PROBE_SOURCE = (
    x86_function(_PROBE, "4989e2 4989e3 4929c3 4981ea00100000 4d39da 7205 418402 ebef 418403 c3")
    + f'@llvm.compiler.used = appending global [1 x ptr] [ptr @{_PROBE}], section "llvm.metadata"'
)


class ObjectFile:
    """Only the functions that are added with `features` may use the platform's instruction set."""

    def __init__(self, platform: Platform) -> None:
        self._platform, self._data = platform, dict[bytes, bytes | memoryview]()
        self._module = native.emitted(lambda module: None, platform.triple)
        # Android and some kernels keep this register for themselves.
        self._always = ["+reserve-x18"] * (platform.architecture == "aarch64")
        self._probes = (platform.architecture, platform.system) == ("x86_64", "windows")
        if self._probes:
            self.add_source(_PROBE_SOURCE)

    def add_source(self, source: str, prefix: str = "") -> None:
        """IR that assumes nothing of a machine. The functions that it defines get the `prefix`."""
        module = llvm.parse_assembly(re.sub(r"(?m)^target (triple|datalayout) .*", "", source))
        module.triple = self._platform.triple
        for function in module.functions:
            if not function.is_declaration:
                function.name = prefix + function.name
        self._module.link_in(module)

    def add(
        self, emit: Callable[[ir.Module], None], prefix: str = "", features: Sequence[str] = ()
    ) -> None:
        emit(module := ir.Module())
        names = ",".join([*self._always, *(f"+{name}" for name in features)])
        enabled = native.tuned(self._platform.triple, names)
        attributes = f' "target-features"="{enabled}"' + f' "probe-stack"="{_PROBE}"' * self._probes
        self.add_source(re.sub(r"(?m)^define .*", rf"\g<0>{attributes}", str(module)), prefix)

    def add_data(self, name: str, data: bytes | memoryview) -> None:
        """LLVM would need it as text, so it only gets a mark of one line, and room for the rest."""
        mark, rest = hashlib.sha512(name.encode()).digest(), f"[{max(len(data) - LINE, 0)} x i8]"
        text, self._data[mark] = "".join(f"\\{byte:02x}" for byte in mark), data
        self.add_source(
            f'@"{name}" = constant {{[{LINE} x i8], {rest}}} '
            f'{{[{LINE} x i8] c"{text}", {rest} zeroinitializer}}, align {LINE}'
        )

    def finish(self, exported: Collection[str]) -> bytearray:
        """Position-independent, with no other global symbol, and nothing that these do not need."""
        module = self._module
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name not in (*exported, "llvm.compiler.used"):
                value.linkage = "internal"
        module.verify()
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        with llvm.Target.from_triple(module.triple).create_target_machine(
            features=",".join(self._always), opt=3, reloc="pic", codemodel="small"
        ) as machine:
            passes = llvm.create_new_module_pass_manager()
            passes.add_global_dead_code_eliminate_pass()
            builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
            passes.run(module, builder)
            code = bytearray(machine.emit_object(module))
        for start, data in [(code.find(mark), data) for mark, data in self._data.items()]:
            if start >= 0:
                code[start : start + len(data)] = data
        return code
