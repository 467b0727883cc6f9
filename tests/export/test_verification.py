import onnxruntime
import pytest
from packaging.version import Version

pytest.importorskip("torch")

from export import verification
from runtime.backends import cpu
from runtime.backends.model_file import ModelFile, resolve_model_path


@pytest.fixture(autouse=True)
def _patch_stress_frames(monkeypatch, demo_frame):
    monkeypatch.setattr(
        verification, "generate_stress_frames", lambda *_, **__: {"sparse": [demo_frame[130:322, 330:618]]}
    )


@pytest.mark.skipif(
    not cpu.has_avx2() or Version(onnxruntime.__version__) < Version("1.32"), reason="needs AVX2 and ONNX Runtime 1.32"
)
def test_int8_products_are_verified_without_vnni(monkeypatch):
    monkeypatch.setattr(cpu, "_read_cpu_features", lambda: {"avx2"})
    assert verification.validate_int8_products(resolve_model_path("large").read_bytes())
    assert ModelFile.load("large").info.takes_int8_products  # the cross-check's worker relies on this


def test_int8_products_are_not_approved_when_the_option_has_no_effect(caplog):
    assert not verification.validate_int8_products(resolve_model_path("edge").read_bytes())
    assert "computed no matrix product in INT8" in caplog.text
