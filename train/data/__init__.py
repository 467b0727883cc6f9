"""Dataset readers and the pipeline that produces training crops. The readers do not import torch."""
