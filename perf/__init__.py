"""The benchmark of rnnprims beside ONNX Runtime, OpenVINO and PyTorch: `python -m perf --help`."""
