"""A DLL for x86-64 whose one function jumps to the address in a word of its data."""

import struct

_FILE_HEADER = struct.Struct("<4sHHIIIHH")  # after the signature, IMAGE_FILE_HEADER
_OPTIONAL_HEADER = struct.Struct("<HBB5IQII6H4IHH4QII")  # IMAGE_OPTIONAL_HEADER64, to its tables
_SECTION = struct.Struct("<8s6IHHI")  # IMAGE_SECTION_HEADER
_EXPORTS = struct.Struct("<IIHH7I")  # IMAGE_EXPORT_DIRECTORY
_AMD64, _LARGE_DLL, _PE32_PLUS, _CONSOLE = 0x8664, 0x2022, 0x20B, 3
_ASLR_AND_DEP, _READ_EXECUTE, _READ_WRITE = 0x160, 0x60000020, 0xC0000040
_BLOCK, _PAGE, _N_TABLES = 0x200, 0x1000, 16  # the alignments in the file and in memory
_CODE, _DATA = _PAGE, 2 * _PAGE

TARGET_OFFSET = _DATA - _CODE  # from the function to that word


def library_with(name: str) -> bytes:
    """The file: a block of headers, one with the code and its export, and one of data."""
    jump = struct.pack("<BBi", 0xFF, 0x25, TARGET_OFFSET - 6).ljust(16, b"\xcc")  # jmp [rip + n]
    at_exports = _CODE + len(jump)
    at_tables = at_exports + _EXPORTS.size  # of addresses, names and ordinals, with one entry each
    at_name = at_tables + 12
    exports = _EXPORTS.pack(0, 0, 0, 0, at_name, 1, 1, 1, at_tables, at_tables + 4, at_tables + 8)
    exports += struct.pack("<3I", _CODE, at_name, 0) + f"{name}\0".encode()

    optional = _OPTIONAL_HEADER.pack(
        _PE32_PLUS, 14, 0, _BLOCK, _BLOCK, 0, 0, _CODE, 0x180000000, _PAGE, _BLOCK,
        6, 0, 0, 0, 6, 0,  # it needs Windows 6.0
        0, _DATA + _PAGE, _BLOCK, 0, _CONSOLE, _ASLR_AND_DEP,
        1 << 20, _PAGE, 1 << 20, _PAGE, 0, _N_TABLES,
    ) + struct.pack("<II", at_exports, len(exports)).ljust(8 * _N_TABLES, b"\0")  # fmt: skip
    headers = (
        b"MZ".ljust(60, b"\0")
        + struct.pack("<I", 64)  # where the next header is
        + _FILE_HEADER.pack(b"PE", _AMD64, 2, 0, 0, 0, len(optional), _LARGE_DLL)
        + optional
        + _SECTION.pack(b".text", _BLOCK, _CODE, _BLOCK, _BLOCK, 0, 0, 0, 0, _READ_EXECUTE)
        + _SECTION.pack(b".data", _BLOCK, _DATA, _BLOCK, 2 * _BLOCK, 0, 0, 0, 0, _READ_WRITE)
    )
    return b"".join(block.ljust(_BLOCK, b"\0") for block in (headers, jump + exports, b""))
