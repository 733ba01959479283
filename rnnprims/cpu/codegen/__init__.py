"""The only CPU code that touches LLVM IR."""
