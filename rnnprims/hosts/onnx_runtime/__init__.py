"""The host for ONNX Runtime: a custom operator."""
