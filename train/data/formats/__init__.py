"""Readers for the files of annotation tools. Each returns shapes, which `train.data.head_labels` converts to heads."""
