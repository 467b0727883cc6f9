"""A resumable runner for sequences of commands with time budgets."""

import json
import logging
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, TypeAdapter

from runtime.benchmark.table import TableRow, format_table
from runtime.common.files import write_atomically

logger = logging.getLogger(__name__)

REPOSITORY_ROOT = Path(__file__).parents[1]
MIN_REMAINING_TIME_S = 20  # No step is started when the run has less time left than this.


@dataclass(frozen=True)
class BenchmarkStep:
    """A named sequence of commands with a time budget.

    Attributes:
        name: The identifier in file names and in `--only`.
        title: The heading in results.md.
        budget_minutes: The timeout. It doubles after each expiry, because an interrupted TensorRT build restarts.
        commands: Each command is a module followed by its arguments. It prints Markdown or JSON rows.
        environment: Additional environment variables for the commands.
        skip_reason: Why the step cannot run on this machine, or None if it can.
    """

    name: str
    title: str
    budget_minutes: float
    commands: Sequence[Sequence[object]]
    environment: dict[str, str] = field(default_factory=dict)
    skip_reason: str | None = None


class StepProgress(BaseModel):
    """One step's entry in progress.json. `overruns` counts the expiries of the step's own budget."""

    state: Literal["waiting", "done", "failed", "unfinished"] = "waiting"
    commands_done: int = 0
    overruns: int = 0
    seconds: float = 0


_PROGRESS_ADAPTER = TypeAdapter(dict[str, StepProgress])


class StepRunner:
    """Runs `steps`, and stores progress.json, results.md and each command's output and log in `output_directory`."""

    def __init__(self, steps: Sequence[BenchmarkStep], output_directory: Path, heading: str) -> None:
        self._steps = steps
        self._output_directory = output_directory
        self._heading = heading
        self._progress_path = output_directory / "progress.json"
        self.results_path = output_directory / "results.md"
        self.progress = {step.name: StepProgress() for step in steps}
        if self._progress_path.exists():
            self.progress |= _PROGRESS_ADAPTER.validate_json(self._progress_path.read_bytes())
        self._save_progress()

    def run_steps(self, timeout_minutes: float, step_names: Sequence[str] = ()) -> bool:
        """Run the incomplete steps among `step_names` (default: all), and return False if any of them failed.

        A step that exceeds its budget moves to the end of the queue. The whole run stops after `timeout_minutes`.
        """
        deadline_s = time.monotonic() + 60 * timeout_minutes
        selected_steps = [step for step in self._steps if step.name in step_names or not step_names]
        queue = [step for step in selected_steps if not step.skip_reason and self.progress[step.name].state != "done"]
        has_failed = False
        while queue and deadline_s - time.monotonic() >= MIN_REMAINING_TIME_S:
            step = queue.pop(0)
            state = self._run_step(step, deadline_s)
            has_failed |= state == "failed"
            if state == "unfinished":
                queue.append(step)
        return not has_failed

    def _run_step(self, step: BenchmarkStep, run_deadline_s: float) -> str:
        """Run the remaining commands of `step`, and return its new state."""
        progress = self.progress[step.name]
        start_s = time.monotonic()
        step_deadline_s = start_s + 60 * step.budget_minutes * 2**progress.overruns
        deadline_s = min(run_deadline_s, step_deadline_s)
        logger.info("%s: %s, for up to %.1f min", step.name, step.title, (deadline_s - start_s) / 60)
        progress.state = "unfinished"
        try:
            while progress.commands_done < len(step.commands):
                self._run_command(step, progress.commands_done, deadline_s - time.monotonic())
                progress.commands_done += 1
                self._save_progress()
            progress.state = "done"
        except subprocess.TimeoutExpired:
            if step_deadline_s <= run_deadline_s:
                progress.overruns += 1
        except subprocess.CalledProcessError:
            progress.state = "failed"
        finally:
            progress.seconds += time.monotonic() - start_s
            self._save_progress()
        logger.info("%s: %s", step.name, self._describe_state(step))
        return progress.state

    def _run_command(self, step: BenchmarkStep, command_index: int, timeout_s: float) -> None:
        command = [sys.executable, "-u", "-m", *map(str, step.commands[command_index])]
        with (
            self._get_output_path(step, command_index).open("w") as output_file,
            self._get_log_path(step).open("a") as log_file,
        ):
            process = subprocess.Popen(
                command,
                cwd=REPOSITORY_ROOT,
                env=os.environ | step.environment,
                stdin=subprocess.DEVNULL,
                stdout=output_file,
                stderr=log_file,
                start_new_session=True,
            )
        try:
            if exit_code := process.wait(timeout_s):
                raise subprocess.CalledProcessError(exit_code, command)
        finally:
            # Kill the whole process group, because surviving builders and workers would hold GPU memory.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _get_output_path(self, step: BenchmarkStep, command_index: int) -> Path:
        return self._output_directory / f"{step.name}-{command_index + 1}.out"

    def _get_log_path(self, step: BenchmarkStep) -> Path:
        return self._output_directory / f"{step.name}.log"

    def _describe_state(self, step: BenchmarkStep) -> str:
        state = self.progress[step.name].state
        if state == "failed":
            return f"failed; see {self._get_log_path(step).name}"
        return f"skipped: {step.skip_reason}" if step.skip_reason and state != "done" else state

    def _save_progress(self) -> None:
        """Rewrite progress.json and results.md."""
        write_atomically(self._progress_path, _PROGRESS_ADAPTER.dump_json(self.progress, indent=1))
        summary_rows = [
            {"step": step.name, "state": self._describe_state(step), "minutes": self.progress[step.name].seconds / 60}
            for step in self._steps
        ]
        paragraphs = [f"# {self._heading}", format_table(summary_rows)]
        for step in self._steps:
            output_paths = [self._get_output_path(step, index) for index in range(len(step.commands))]
            if output_paths and output_paths[0].exists():
                paragraphs.append(f"## {step.title}")
            for command, output_path in zip(step.commands, output_paths, strict=True):
                if output_path.exists():
                    paragraphs.append(f"`python -m {shlex.join(map(str, command))}`")
                    paragraphs += convert_to_markdown(output_path.read_text())
        write_atomically(self.results_path, "\n\n".join(paragraphs).encode() + b"\n")


def convert_to_markdown(output: str) -> list[str]:
    """Convert a command's `output` into paragraphs. Consecutive JSON lines with the same `table` key form a table."""
    paragraphs = []
    for title, lines in groupby(output.splitlines(), _get_table_title):
        if title is None:
            paragraphs.append("\n".join(lines).strip())
        else:
            rows = [{key: value for key, value in json.loads(line).items() if key != "table"} for line in lines]
            paragraphs += [title, format_table(rows)]
    return [paragraph for paragraph in paragraphs if paragraph]


def _get_table_title(line: str) -> str | None:
    """Return the `table` value of a JSON row ("" if it has none), or None if `line` is not a complete JSON object."""
    if not line.startswith("{"):
        return None
    try:
        row: TableRow = json.loads(line)
    except ValueError:  # The command was killed while it was writing this line.
        return None
    return str(row.get("table", ""))
