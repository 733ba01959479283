"""The code that runs on the GPU."""
