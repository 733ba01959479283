"""How an entry uses an argument, as flags."""

# Without STRIDED it must be in C order, and FINITE is for values that are quantized. A BUFFER has
# any dtype and at least its bytes. An OPAQUE one is the library's own, so it is not searched for
# overlaps. A RESULT is allocated if it is None, and is returned.
REQUIRED, WRITTEN, STRIDED, FINITE, BUFFER, OPAQUE, RESULT = (1 << bit for bit in range(7))
