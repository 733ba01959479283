"""The custom operator through which ONNX Runtime calls the CPU engine's entry."""
