"""Tests of the step runner and the step definitions. `python -m benchmarks.gpu --rehearse` executes the steps."""

from pathlib import Path

import pytest

from benchmarks import gpu, step_runner
from benchmarks.dry_run_data import write_minimal_datasets
from benchmarks.step_runner import BenchmarkStep, StepRunner, convert_to_markdown
from runtime.backends import nvidia
from tests.support.commands import get_error_line, parse_command_arguments, run_module
from train.data.mixture import load_mixture
from train.engine.pseudo_labels import label_directories
from train.recipe import load_recipe


@pytest.fixture
def create_step(tmp_path):
    """Return a factory for a step whose commands are Python `scripts` that run in `tmp_path`."""

    def create_script_step(name, *scripts, budget_minutes=5, **options):
        for index, script in enumerate(scripts):
            (tmp_path / f"{name}{index}.py").write_text(f"import os, time\nos.chdir({str(tmp_path)!r})\n{script}")
        commands = [[f"{name}{index}"] for index in range(len(scripts))]
        return BenchmarkStep(name, name.title(), budget_minutes, commands, {"PYTHONPATH": str(tmp_path)}, **options)

    return create_script_step


def test_failed_command_does_not_block_later_steps_and_is_retried_alone(create_step, tmp_path):
    log_call = "open('calls', 'a').write('{} ')".format
    steps = [
        create_step("first", log_call("a"), f"{log_call('b')}; assert os.path.exists('fixed')"),
        create_step("second", f"{log_call('c')}; print('second output')"),
        create_step("third", log_call("d"), skip_reason="--data was not given"),
    ]
    assert not StepRunner(steps, tmp_path, "Test GPU").run_steps(timeout_minutes=10)
    results = (tmp_path / "results.md").read_text()
    for expected_text in ("failed; see first.log", "skipped: --data was not given", "second output"):
        assert expected_text in results
    assert "AssertionError" in (tmp_path / "first.log").read_text()
    (tmp_path / "fixed").touch()
    assert StepRunner(steps, tmp_path, "Test GPU").run_steps(timeout_minutes=10)
    assert (tmp_path / "calls").read_text().split() == list("abcb")


def test_timed_out_step_is_requeued_with_larger_budget(create_step, tmp_path):
    steps = [
        create_step("slow", "while not os.path.exists('ready'): time.sleep(0.01)", budget_minutes=0.003),
        create_step("quick", "open('ready', 'w')"),
    ]
    runner = StepRunner(steps, tmp_path, "Test GPU")
    assert runner.run_steps(timeout_minutes=10)
    assert [progress.state for progress in runner.progress.values()] == ["done", "done"]
    assert runner.progress["slow"].overruns >= 1


def test_runner_stops_at_overall_timeout(create_step, tmp_path, monkeypatch):
    monkeypatch.setattr(step_runner, "MIN_REMAINING_TIME_S", 0.1)
    runner = StepRunner([create_step("blocking", "time.sleep(600)"), create_step("later", "")], tmp_path, "Test GPU")
    assert runner.run_steps(timeout_minutes=0.01)
    states = [(progress.state, progress.overruns) for progress in runner.progress.values()]
    assert states == [("unfinished", 0), ("waiting", 0)]


def test_markdown_conversion_tabulates_json_rows_and_keeps_truncated_lines():
    output = 'note\n{"table": "T", "ms": 1.5}\n{"table": "T", "ms": 2}\n{"x": 1}\n{"cut'
    expected = ["note", "T", "| ms  |\n| --- |\n| 1.5 |\n| 2   |", "| x |\n| - |\n| 1 |", '{"cut']
    assert convert_to_markdown(output) == expected


@pytest.mark.parametrize("is_dry_run", [False, True])
def test_step_commands_have_valid_arguments_and_overrides(monkeypatch, is_dry_run):
    monkeypatch.setattr(gpu, "_find_shanghaitech_parts", lambda directory: (directory / "A", directory / "B"))
    for step in gpu.create_steps(gpu.GpuRunConfig(Path("out"), Path("data"), is_dry_run)):
        for module, *arguments in step.commands:
            if module == "pytest":
                continue
            main_module = f"{module}.__main__" if module == "benchmarks.host" else module
            options, unrecognized_arguments = parse_command_arguments(monkeypatch, main_module, arguments)
            assert not unrecognized_arguments, module
            if hasattr(options, "overrides"):
                load_recipe(getattr(options, "config", None) or "paper", options.overrides)


@pytest.mark.skipif(bool(nvidia.get_gpu_name()), reason="this machine has a GPU")
def test_missing_gpu_error_suggests_dry_run(tmp_path):
    assert "--rehearse" in get_error_line(run_module("benchmarks.gpu", "-o", tmp_path))


def test_dry_run_datasets_satisfy_training_recipes(tmp_path):
    write_minimal_datasets(tmp_path, list(gpu.TRAINING_MINUTES), gpu.MODEL_LABELLED_DATASETS)
    label_directories([tmp_path / name for name in gpu.MODEL_LABELLED_DATASETS], "edge")
    for name in gpu.TRAINING_MINUTES:
        data_config = load_recipe(name).data
        assert load_mixture(tmp_path, data_config, cache_gb=0).samplers.keys() == data_config.sets.keys()
