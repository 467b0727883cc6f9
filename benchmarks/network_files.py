"""The paths of the model files that `benchmarks.networks` times. This module does not import torch."""

import hashlib
from pathlib import Path

from runtime.backends.model_file import SHIPPED_MODEL

PAPER_GRAPHS = ("paper literal", "paper folded")


def get_model_paths(directory: Path, paper_checkpoint: Path | None) -> dict[str, Path]:
    """Map each graph's name to its model file. A file name identifies its weights, so a stale file is never used."""
    paper_tag = _hash_file(paper_checkpoint) if paper_checkpoint else "random"
    tags = dict.fromkeys(PAPER_GRAPHS, paper_tag) | {"edge literal": _hash_file(SHIPPED_MODEL)}
    paths = {name: directory / f"{name.replace(' ', '-')}-{tag}.onnx" for name, tag in tags.items()}
    return paths | {"edge": SHIPPED_MODEL}


def has_paper_models(directory: Path, paper_checkpoint: Path | None) -> bool:
    """Return whether `directory` has every exported file that the TensorRT engines are built from."""
    paths = get_model_paths(directory, paper_checkpoint)
    return all(paths[name].exists() for name in PAPER_GRAPHS)


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:8]
