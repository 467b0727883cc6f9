"""Tests of the TensorRT backend with the real CUDA Python libraries, a fake driver and a fake TensorRT."""

import textwrap
from itertools import islice
from pathlib import Path

import pytest

from runtime.backends.cuda import list_installed_libraries
from runtime.backends.engine_cache import EngineFile
from runtime.common.images import write_image
from runtime.sources import read_frames
from tests.support.cameras import write_video
from tests.support.commands import get_error_line, parse_json_lines, run_module, run_python

SMALL_SIZE_OPTION = "--max-side=128"


def run_count(*arguments, **options):
    return run_module("runtime.count", "--model=edge", *arguments, **options)


@pytest.fixture
def gpu_environment(simulated_gpu_env, empty_cache_directory):
    return simulated_gpu_env | {"SIMULATED_TENSORRT": "10.3.0"}


@pytest.fixture
def photo(tmp_path, demo_frame):
    write_image(tmp_path / "photo.png", demo_frame[140:268, 480:608])
    return tmp_path / "photo.png"


@pytest.mark.parametrize(
    ("release", "is_jetson", "file_names"),
    [("8.5.2", "0", ["test_contract.py", "simulated_gpu_cases.py"]), ("11.4.0", "1", ["simulated_gpu_cases.py"])],
)
def test_backend_contract_holds_on_oldest_and_newest_tensorrt(gpu_environment, release, is_jetson, file_names):
    gpu_environment |= {"SIMULATED_TENSORRT": release, "SIMULATED_JETSON": is_jetson}
    process = run_python(
        "-m",
        "pytest",
        "-qs",
        "-m",
        "gpu",
        *(Path(__file__).with_name(name) for name in file_names),
        env=gpu_environment,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert " passed" in process.stdout
    assert "WARNING" not in process.stderr


def test_engine_is_built_on_demand_reused_and_rebuilt_when_corrupt(gpu_environment, photo, empty_cache_directory):
    [cpu_record] = parse_json_lines(run_count(photo, "--json", "--precision=fp32"))
    first, second = (run_count(photo, "--json", SMALL_SIZE_OPTION, env=gpu_environment) for _ in range(2))
    assert "being built" in first.stderr
    assert second.stderr.startswith("TensorRT 10.3.0, FP16, on Simulated GPU")
    assert (
        parse_json_lines(first)[0]["count"]
        == parse_json_lines(second)[0]["count"]
        == pytest.approx(cpu_record["count"], abs=0.05)
    )

    [engine] = empty_cache_directory.glob("*.engine")
    engine.write_bytes(engine.read_bytes()[:-9])
    third = run_count(photo, "--json", SMALL_SIZE_OPTION, env=gpu_environment)
    assert "corrupt" in third.stderr
    assert "FP16, on Simulated GPU" in third.stderr
    assert [path.read_bytes() for path in empty_cache_directory.glob("*.timings")] == [b"timed;timed;"]

    low_memory = gpu_environment | {"SIMULATED_MEMORY_MB": "8"}
    assert "out of memory" in get_error_line(run_count(photo, SMALL_SIZE_OPTION, "--precision=fp16", env=low_memory))


def test_int8_engine_is_preferred_and_rebuilt_after_tensorrt_upgrade(gpu_environment, photo, tmp_path):
    engine_path = tmp_path / "exported.engine"
    assert (
        run_module(
            "export.build_engine", "--int8", SMALL_SIZE_OPTION, "-o", engine_path, env=gpu_environment
        ).returncode
        == 0
    )
    assert run_count(photo, SMALL_SIZE_OPTION, env=gpu_environment).stderr.startswith("TensorRT 10.3.0, INT8")
    assert len(parse_json_lines(run_count(photo, "--json", "--model", engine_path, env=gpu_environment))) == 1

    upgraded = gpu_environment | {"SIMULATED_TENSORRT": "11.4.0"}
    assert "TensorRT 11.4.0, INT8" in run_count(photo, SMALL_SIZE_OPTION, env=upgraded).stderr
    error_line = get_error_line(run_count(photo, "--model", engine_path, env=upgraded))
    assert "10.3.0" in error_line
    assert "11.4.0" in error_line

    without_int8 = gpu_environment | {"SIMULATED_TENSORRT": "11.5.0", "SIMULATED_LACKS": "INT8"}
    assert "TensorRT 11.5.0, FP16" in run_count(photo, SMALL_SIZE_OPTION, env=without_int8).stderr


def test_wrong_precision_engine_is_rejected_with_logged_cpu_fallback(gpu_environment, photo, empty_cache_directory):
    gpu_environment |= {"SIMULATED_LACKS": "FP16"}
    assert "convolutions run in FP16" in get_error_line(
        run_count(photo, SMALL_SIZE_OPTION, "--precision=fp16", env=gpu_environment)
    )
    process = run_count(photo, SMALL_SIZE_OPTION, "--json", env=gpu_environment)
    assert len(parse_json_lines(process)) == 1
    assert "could not be built" in process.stderr
    assert not list(empty_cache_directory.glob("*.engine"))


def test_counter_uses_cpu_during_build_then_switches_to_engine(gpu_environment, photo, tmp_path):
    (tmp_path / "hold").touch()
    script = f"""
        import os, time
        from runtime import Counter, read_image
        frame = read_image({str(photo)!r})
        with Counter(max_side=128, wait_for_engine=False) as counter:
            before = counter.count(frame).count
            print(counter.description)
            os.remove(os.environ["SIMULATED_HOLD"])
            while "being built" in counter.description:
                time.sleep(0.2)
                after = counter.count(frame).count
            print(counter.description)
            assert abs(before - after) < 0.2
    """
    process = run_python(
        "-c", textwrap.dedent(script), env=gpu_environment | {"SIMULATED_HOLD": str(tmp_path / "hold")}
    )
    assert process.returncode == 0, process.stderr
    during, after = process.stdout.splitlines()
    assert during.startswith("ONNX Runtime")
    assert after.startswith("TensorRT 10.3.0, FP16")


def test_missing_tensorrt_is_reported_on_gpu_machine(gpu_environment, photo):
    process = run_count(photo, env=gpu_environment, blocked_modules=("tensorrt", "tensorrt_rtx"))
    assert "is idle because TensorRT is not installed" in process.stderr.splitlines()[0]


def test_old_driver_error_names_matching_packages(gpu_environment):
    line = get_error_line(run_module("export.build_engine", env=gpu_environment | {"SIMULATED_CUDA": "12"}))
    assert "CUDA initialization failure with error: 35" in line
    assert "pip install tensorrt-cu12" in line


def test_fixed_size_engine_defers_build_until_frame_does_not_fit(gpu_environment, photo, empty_cache_directory):
    assert run_module("export.build_engine", "--size=128x128", SMALL_SIZE_OPTION, env=gpu_environment).returncode == 0
    script = f"""
        import os
        from runtime import Counter, read_image
        frame = read_image({str(photo)!r})
        with Counter(max_side=128) as counter:
            for image in (frame, frame[:40]):
                counter.count(image)
                names = os.listdir({str(empty_cache_directory)!r})
                print(sum(name.endswith(".engine") for name in names), counter.description)
    """
    process = run_python("-c", textwrap.dedent(script), env=gpu_environment)
    assert [line[:24] for line in process.stdout.splitlines()] == [f"{n} TensorRT 10.3.0, FP16," for n in (1, 2)], (
        process
    )


def test_int8_engine_matches_pytorch_on_video(gpu_environment, empty_cache_directory, tmp_path):
    pytest.importorskip("torch")
    frames = [frame[140:268, 448:608].copy() for frame in islice(read_frames("demo"), 60, 75, 5)]
    options = "--video", write_video(tmp_path / "clip.avi", frames), "--max-side=160", "--precision=int8", "--keep"
    process = run_module("export.verify_gpu", *options, "--json", env=gpu_environment | {"SIMULATED_JETSON": "1"})
    rows = [row for row in parse_json_lines(process) if row["library"] in list_installed_libraries()]
    assert {(row["verdict"], row["against"], row["frames"]) for row in rows} == {("passed", "PyTorch", 3)}
    [engine] = map(EngineFile.open, empty_cache_directory.glob("*.engine"))
    assert engine.info.key.precision == "int8"
