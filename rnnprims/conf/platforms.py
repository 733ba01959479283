"""The machines for which a network can be exported: an architecture and a system's object files."""

import re
from typing import NamedTuple

from rnnprims.conf.target import INSTRUCTION_SETS, Target, host_cpu, host_target, runs_natively
from rnnprims.runtime import options

_TRIPLE = re.compile(
    r"(?:(?P<x86_64>x86_64|amd64)|(?P<aarch64>aarch64|arm64))(?:-\w+)?-"
    r"(?:(?P<linux>linux)|(?P<windows>windows|mingw32)|(?P<macos>darwin|macosx?))[\d.]*"
    r"(?:-(?:gnu|musl|android|msvc)[\d.]*)?"
)
# One COFF object serves Microsoft's linker and MinGW's.
_SYSTEMS = {"linux": "unknown-linux-gnu", "windows": "w64-windows-gnu", "macos": "apple-macos11"}
_USUAL_SETS = {"x86_64": "avx2", "aarch64": "neon"}


class Platform(NamedTuple):
    architecture: str
    system: str
    target: Target

    @property
    def triple(self) -> str:
        return f"{self.architecture}-{_SYSTEMS[self.system]}"

    @property
    def features(self) -> tuple[str, ...]:
        """By LLVM's names. Every CPU with the rest of our AVX-512 has these two parts of it."""
        needs = self.target.needs[1:]
        return (*needs, "avx512vl", "avx512dq") if "avx512f" in needs else needs


def platform_of(triple: str | None, isa: str | None, wants_amx: bool) -> Platform:
    """What is None is as on this machine, unless the other rules that out."""
    here = re.sub(r"-elf$", "", host_cpu()[0])
    given = options.instance("target", here if triple is None else triple, str, "a string")
    if not (match := _TRIPLE.fullmatch(given)):
        raise ValueError(
            "target: expected 64-bit x86_64 or aarch64 with linux, windows or macos, as in "
            f"'aarch64-linux'; found {given!r}"
        )
    architecture, system = (name for name, text in match.groupdict().items() if text)
    if isa is not None:
        target = INSTRUCTION_SETS[options.choice("isa", isa, INSTRUCTION_SETS)]
    elif triple is None and runs_natively(host_target(wants_amx)):
        target = host_target(wants_amx)
    else:
        target = INSTRUCTION_SETS[_USUAL_SETS[architecture]]
    own = target.needs[0] if target.needs else architecture
    if triple is not None and own != architecture:
        raise ValueError(f"isa: expected one of {architecture}, as target says; found {isa!r}")
    return Platform(own, system, target)
