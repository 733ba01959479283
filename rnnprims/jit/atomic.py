"""Atomic operations on the word at an address, as intrinsics."""

from llvmlite import ir

from rnnprims.jit.intrinsics import WORD, intrinsic, pointer_to


@intrinsic
def load(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load_atomic(pointer_to(builder, address), "seq_cst", 8)


@intrinsic
def store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    """Publishes all earlier writes, but does not order later reads as `swap` does."""
    builder.store_atomic(value, pointer_to(builder, address), "release", 8)


@intrinsic
def add(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> ir.Value:
    """Returns the old value."""
    return builder.atomic_rmw("add", pointer_to(builder, address), value, "seq_cst")


@intrinsic
def swap(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> ir.Value:
    """Returns the old value."""
    return builder.atomic_rmw("xchg", pointer_to(builder, address), value, "seq_cst")


@intrinsic
def replace(builder: ir.IRBuilder, address: ir.Value, old: ir.Value, new: ir.Value) -> ir.Value:
    """Stores `new` if the word is `old`, and returns whether it did."""
    outcome = builder.cmpxchg(pointer_to(builder, address), old, new, "seq_cst", "seq_cst")
    return builder.zext(builder.extract_value(outcome, 1), WORD)
