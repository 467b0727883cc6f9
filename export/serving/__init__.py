"""Export of a model with a batched float input, for Triton and DeepStream."""
