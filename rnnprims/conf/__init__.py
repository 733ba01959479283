"""A problem and a machine in, an execution plan out. Nothing here compiles."""
