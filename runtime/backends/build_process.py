"""Runs the engine builder in a child process, because a build takes minutes and a thread cannot be cancelled."""

import json
import subprocess
import tempfile
import threading
from pathlib import Path

from runtime.backends.model_file import ModelFile
from runtime.common.errors import ErrorMessage
from runtime.common.worker_process import start_worker

_BUILD_LOCK = threading.Lock()  # concurrent builds would distort each other's kernel timings, and may exhaust memory


class EngineBuildProcess:
    """One background run of `export.build_engine`. It starts after any earlier build of this process has ended."""

    def __init__(self, model: ModelFile, precision: str, max_side: int, for_cpu: bool) -> None:
        self._arguments = [f"--model={model.path.absolute()}", f"--{precision}", f"--max-side={max_side}"]
        if for_cpu:
            self._arguments.append("--cpu")
        self._process: subprocess.Popen[bytes] | None = None
        self._start_lock = threading.Lock()
        self._is_cancelled = False
        self._error_message: str | None = "the build was cancelled"
        self._thread = threading.Thread(target=self._run_build, name="engine build", daemon=True)
        self._thread.start()

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def wait_for_error(self) -> str | None:
        """Wait until the build ends, and return its error message, or None if it succeeded."""
        self._thread.join()
        return self._error_message

    def cancel(self) -> None:
        with self._start_lock:
            self._is_cancelled = True
        if self._process:
            self._process.kill()
            self._thread.join()

    def _run_build(self) -> None:
        try:
            with _BUILD_LOCK, tempfile.TemporaryDirectory() as directory:
                self._run_worker(Path(directory, "report.json"))
        except (OSError, ValueError) as error:
            self._error_message = f"the builder could not be run ({error})"

    def _run_worker(self, report_path: Path) -> None:
        with self._start_lock:
            if self._is_cancelled:
                return
            self._process = start_worker("export.build_engine", [*self._arguments, f"--report={report_path}"])
        exit_status = self._process.wait()
        if report_path.exists():
            self._error_message = json.loads(report_path.read_bytes())["error"]
        else:
            self._error_message = ErrorMessage(
                f"the builder ended with status {exit_status}, perhaps for lack of memory",
                "run python -m export.build_engine to see its messages",
            )
