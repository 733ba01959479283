"""Checks and times the CUDA engine on a GPU. Each job runs in a process of its own."""
