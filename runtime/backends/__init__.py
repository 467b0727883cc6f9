"""Model files, engine files and inference backends: TensorRT on an NVIDIA GPU, and ONNX Runtime on the CPU."""
