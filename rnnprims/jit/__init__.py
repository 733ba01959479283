"""Python and LLVM IR to object files; loading and linking them."""
