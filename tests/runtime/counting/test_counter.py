"""Tests of the `Counter` API with the shipped model, and of its input validation."""

import shutil
from functools import partial

import numpy as np
import pytest

from runtime import Counter, UserError
from runtime.backends import cpu, nvidia
from runtime.backends.engine_cache import CPU_PLATFORM, list_cached_engines
from runtime.backends.model_file import SHIPPED_CHECKPOINT, SHIPPED_MODEL, ModelFile
from runtime.counting.counter import PendingResult
from runtime.counting.visualization import draw_heat_map


@pytest.fixture(scope="module")
def counter():
    with Counter() as shipped_counter:
        yield shipped_counter


def test_count_returns_expected_result_for_demo_frame(counter, demo_frame):
    result = counter.count(demo_frame)
    assert result.count == pytest.approx(7, abs=1.5)
    assert result.density.sum() == pytest.approx(result.count)
    assert (result.density.shape, result.extent_wh, result.size_wh) == ((72, 96), (96, 72), (768, 576))


@pytest.mark.parametrize("gray_level", [0, 114, 255])
def test_count_is_near_zero_for_uniform_frame(counter, gray_level):
    assert 0 <= counter.count(np.full((240, 320, 3), gray_level, np.uint8)).count < 0.2


def test_counter_defaults_to_shipped_int8_engine_on_supported_cpu(counter, demo_frame):
    assert CPU_PLATFORM in [engine.info.key.platform for engine in list_cached_engines(ModelFile.load())]
    if not nvidia.get_gpu_name():
        assert ("INT8" in counter.description) == cpu.has_exact_int8_kernels(seven_bit_weights=True)
    fp32_count = Counter(precision="fp32").count(demo_frame).count
    assert counter.count(demo_frame).count == pytest.approx(fp32_count, rel=0.03)


def test_size_limits_preserve_aspect_ratio(demo_frame):
    assert Counter(max_side=384).count(demo_frame).size_wh == (384, 288)
    assert Counter(size_wh=(640, 240)).count(demo_frame).size_wh == (320, 240)


def test_counter_rejects_excessive_max_side():
    with pytest.raises(UserError, match="up to 8192"):
        Counter(max_side=100_000)


@pytest.mark.parametrize(
    "frame", [None, "photo.jpg", np.zeros((8, 8), np.uint8), np.zeros((8, 8, 3)), np.zeros((0, 8, 3), np.uint8)]
)
def test_count_rejects_invalid_frame(counter, frame):
    with pytest.raises(UserError, match="expected a"):
        counter.count(frame)


@pytest.mark.parametrize("value", [np.nan, np.inf, -1])
def test_pending_result_rejects_negative_or_non_finite_count(value):
    with pytest.raises(UserError, match="gave a count"):
        PendingResult(lambda: np.full((2, 2), value, np.float32), (16, 16), 8).result()


def test_heat_map_overlays_heads_and_preserves_background(counter, demo_frame):
    frame = demo_frame[:571, :765]
    result = counter.count(frame)
    is_changed = np.any(draw_heat_map(frame, result) != frame, axis=2)
    row, column = np.unravel_index(result.density.argmax(), result.density.shape)
    assert is_changed[8 * row + 4, 8 * column + 4]
    assert is_changed[400:].mean() < 0.02


def write_modified_model(modify_model, path):
    onnx = pytest.importorskip("onnx")
    model = onnx.load(str(SHIPPED_MODEL))
    modify_model(model)
    onnx.save(model, str(path))


def clear_metadata(model):
    model.ClearField("metadata_props")


def set_future_format_version(model):
    model.metadata_props[0].value = "9"


@pytest.mark.parametrize(
    ("file_name", "write_file", "expected_message"),
    [
        ("missing.onnx", lambda path: None, "no model file"),
        ("empty.onnx", lambda path: path.touch(), "corrupt"),
        ("truncated.onnx", lambda path: path.write_bytes(SHIPPED_MODEL.read_bytes()[:100_000]), "corrupt"),
        ("weights.safetensors", partial(shutil.copy, SHIPPED_CHECKPOINT), "export.to_onnx"),
        ("foreign.engine", lambda path: path.write_bytes(b"ftrt" * 100), "not an l2hcount engine"),
        ("foreign.onnx", partial(write_modified_model, clear_metadata), "not an l2hcount"),
        ("future.onnx", partial(write_modified_model, set_future_format_version), "upgrade"),
    ],
)
def test_invalid_model_error_names_file_and_cause(tmp_path, file_name, write_file, expected_message):
    write_file(tmp_path / file_name)
    with pytest.raises(UserError, match=expected_message) as raised:
        Counter(tmp_path / file_name)
    assert file_name in str(raised.value)


def test_counter_rejects_model_with_checksum_mismatch(tmp_path):
    content = bytearray(SHIPPED_MODEL.read_bytes())
    offset = len(content) // 2
    content[offset : offset + 64] = bytes(64)
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(UserError, match="corrupt"):
        Counter(tmp_path / "model.onnx")


def test_count_batch_equals_count_of_each_frame(counter, demo_frame):
    frames = [demo_frame[100:300, 300:700], demo_frame[400:, :200], demo_frame[100:260, 500:700]]
    assert [result.count for result in counter.count_batch(iter(frames))] == [counter.count(f).count for f in frames]
    assert len(counter.count_batch(np.stack([frames[1]] * 2))) == 2 and counter.count_batch([]) == []
    with pytest.raises(UserError, match=r"frames\[1\]: expected a frame as a numpy array"):
        counter.count_batch([frames[1], "photo.jpg"])
    with pytest.raises(UserError, match="use count for a single frame"):
        counter.count_batch(frames[1])
