"""How an entry uses an argument, as flags."""

REQUIRED = 1
WRITTEN = 2
STRIDED = 4  # it need not be in C order
FINITE = 8  # it will be quantized, so it may hold no NaN or infinity
BUFFER = 16  # it may have any dtype, and more bytes than are needed
OPAQUE = 32  # it is the library's own, so it is not searched for overlaps
RESULT = 64  # it is returned, and allocated if it is None
