"""Tests of `benchmarks.networks` on the simulated GPU, in processes that cannot import torch."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.dry_run_data import write_random_paper_checkpoint
from benchmarks.gpu import DRY_RUN_PAPER_OVERRIDES
from benchmarks.network_engines import create_request
from benchmarks.network_export import load_paper_network
from benchmarks.network_files import get_model_paths
from benchmarks.networks import add_speedups, prepare_models
from export.tensorrt.engine import BuildRequest
from tests.support.commands import get_error_line, parse_json_lines, run_module

TRAINING_MODULES = ("torch", "timm", "safetensors", "onnxsim")


@pytest.mark.usefixtures("small_export_frames")
def test_engines_build_in_parallel_and_are_timed_from_the_cache(simulated_gpu_env, empty_cache_directory, tmp_path):
    write_random_paper_checkpoint(checkpoint := tmp_path / "paper.safetensors", DRY_RUN_PAPER_OVERRIDES)
    options = "--keep", tmp_path, "--paper", checkpoint, "--size=64x64", "--seconds=1", "--json"
    environment = simulated_gpu_env | {"SIMULATED_TENSORRT": "8.5.2"}

    def run_without_torch(mode):
        return run_module("benchmarks.networks", *options, mode, blocked_modules=TRAINING_MODULES, env=environment)

    assert "--prepare" in get_error_line(run_without_torch("--build=paper-folded-int8"))
    prepare_models(tmp_path, checkpoint)
    with ThreadPoolExecutor() as pool:
        builds = list(pool.map(run_without_torch, ("--build=paper-literal-fp16", "--build=paper-folded-int8")))
    assert [build.returncode for build in builds] == [0, 0], builds
    rows = [row for row in parse_json_lines(run_without_torch("--cached")) if "graph" in row]
    timed_graphs = [row["graph"] for row in rows if "speed_up" in row]
    assert timed_graphs == ["paper literal, TensorRT FP16", "paper folded, TensorRT INT8"]
    assert "--build edge-int8" in rows[1]["note"]
    assert len(list(empty_cache_directory.glob("*.engine"))) == 2


def test_gpu_tests_are_collected_without_torch():
    process = run_module("pytest", "-q", "-m", "gpu", "--collect-only", blocked_modules=TRAINING_MODULES)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "test_contract.py::" in process.stdout


def test_edge_request_uses_default_engine_only_at_tuned_size(tmp_path):
    paths = get_model_paths(tmp_path, None)
    request = create_request("edge-int8", paths, (1024, 768))
    assert request == BuildRequest(request.model, "int8")
    assert create_request("edge-int8", paths, (640, 480)).camera_wh == (640, 480)


def test_speedups_are_omitted_without_baseline():
    rows = [{"note": "not in the cache"}, {"ms": 2.0}, {"ms": 1.0}]
    assert list(add_speedups(iter(rows))) == rows


def test_random_convolution_weights_have_two_values():
    weights = load_paper_network(None).decode4[0][0].weight
    assert len(weights.unique()) == 2
    assert float(weights.std()) == pytest.approx((2 / weights[0].numel()) ** 0.5, rel=0.01)
