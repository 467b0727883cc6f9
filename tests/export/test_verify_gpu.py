import json

import pytest

from export.verify_gpu import VerificationConfig, compute_reference_counts
from runtime.backends.model_file import resolve_model_path
from runtime.benchmark.clip import write_clip
from tests.support.commands import run_module


def test_large_reference_counts_match_stream_counts(tmp_path):
    write_clip(clip := tmp_path / "clip.mp4", (128, 96), frame_count=1)
    _, _, expected = compute_reference_counts(resolve_model_path("large"), VerificationConfig(source=str(clip)))
    stream = run_module(
        "runtime.stream", f"--camera={clip}", "--model=large", "--precision=fp32", "--size=128x96", "--json"
    )
    assert [json.loads(line)["count"] for line in stream.stdout.splitlines()] == pytest.approx(expected, abs=0.01)
