"""The CUDA engine. Importing this package loads nothing of CUDA's."""
