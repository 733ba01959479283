"""An ELF library with no code, whose one symbol is an absolute address."""

import platform
import struct

MACHINES = {"x86_64": 62, "aarch64": 183}
FIRST_GLIBC = 2, 28  # earlier ones add the library's own address to an absolute symbol

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")  # Elf64_Ehdr
_SEGMENT = struct.Struct("<IIQQQQQQ")  # Elf64_Phdr
_SYMBOL = struct.Struct("<IBBHQQ")  # Elf64_Sym
_DYNAMIC = struct.Struct("<12Q")  # six of Elf64_Dyn
_ET_DYN, _PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK, _READ_WRITE = 3, 1, 2, 0x6474E551, 6
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 4, 5, 6, 10, 11
_GLOBAL_FUNCTION, _SHN_ABS, _LARGEST_PAGE = 0x12, 0xFFF1, 1 << 16


def library_with(name: str, address: int) -> bytes:
    """The file: its header, three segment headers, the dynamic section, and that one's tables."""
    symbols = bytes(_SYMBOL.size) + _SYMBOL.pack(1, _GLOBAL_FUNCTION, 0, _SHN_ABS, address, 0)
    hashes = struct.pack("<5I", 1, 2, 1, 0, 0)  # one bucket, whose chain holds symbol 1
    strings = f"\0{name}\0".encode()
    at_dynamic = _HEADER.size + 3 * _SEGMENT.size
    at_symbols = at_dynamic + _DYNAMIC.size
    at_hashes = at_symbols + len(symbols)
    at_strings = at_hashes + len(hashes)

    def segment(kind: int, start: int, size: int, alignment: int) -> bytes:
        return _SEGMENT.pack(kind, _READ_WRITE, start, start, start, size, size, alignment)

    header = _HEADER.pack(
        b"\x7fELF\2\1\1", _ET_DYN, MACHINES[platform.machine()], 1, 0, _HEADER.size, 0, 0,
        _HEADER.size, _SEGMENT.size, 3, 0, 0, 0,
    )  # fmt: skip
    segments = (
        segment(_PT_LOAD, 0, at_strings + len(strings), _LARGEST_PAGE)
        + segment(_PT_DYNAMIC, at_dynamic, _DYNAMIC.size, 8)
        + segment(_PT_GNU_STACK, 0, 0, 16)  # without it, the loader makes stacks executable
    )
    dynamic = _DYNAMIC.pack(
        _DT_SYMTAB, at_symbols, _DT_SYMENT, _SYMBOL.size, _DT_HASH, at_hashes,
        _DT_STRTAB, at_strings, _DT_STRSZ, len(strings), 0, 0,
    )  # fmt: skip
    return header + segments + dynamic + symbols + hashes + strings
