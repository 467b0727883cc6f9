"""Compilation and validation of TensorRT engines."""
