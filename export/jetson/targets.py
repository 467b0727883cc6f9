"""The supported JetPack versions, and the download of their pinned wheels."""

import hashlib
import logging
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from export.jetson.layout import TEMPLATES_DIRECTORY
from runtime.backends.engine_cache import get_cache_directory
from runtime.common.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JetPackTarget:
    """The Python version, glibc 2.x minor version, pinned requirements and CPU architecture of one JetPack."""

    python: str
    glibc_minor: int
    requirements_path: Path
    machine: str = "aarch64"


JETPACK_TARGETS = {
    6: JetPackTarget("3.10", 35, TEMPLATES_DIRECTORY / "jetpack6.txt"),
    7: JetPackTarget("3.12", 39, TEMPLATES_DIRECTORY / "jetpack7.txt"),
}


def fetch_wheels(target: JetPackTarget) -> list[Path]:
    """Return the paths of the pinned wheels for `target`. They are cached, so only the first call downloads them."""
    requirements_digest = hashlib.sha256(target.requirements_path.read_bytes()).hexdigest()
    wheel_directory = get_cache_directory() / "wheels" / f"{target.requirements_path.stem}-{requirements_digest[:12]}"
    if not wheel_directory.exists():
        wheel_directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=wheel_directory.parent) as temporary_directory:
            _download_wheels(target, Path(temporary_directory, "wheels"))
            Path(temporary_directory, "wheels").rename(wheel_directory)
    return sorted(wheel_directory.glob("*.whl"))


def _download_wheels(target: JetPackTarget, wheel_directory: Path) -> None:
    """Download the pinned wheels for `target` into `wheel_directory`.

    Dependencies are not resolved, because pip would evaluate environment markers for this machine instead of the board.
    """
    log.info("fetching the %s wheels for Python %s", target.machine, target.python)
    platform_tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, target.glibc_minor + 1))]
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--implementation=cp"]
    command += [f"--python-version={target.python}", *(f"--platform={tag}_{target.machine}" for tag in platform_tags)]
    process = subprocess.run(
        [*command, f"--requirement={target.requirements_path}", f"--dest={wheel_directory}"],
        capture_output=True,
        text=True,
    )
    if process.returncode:
        cause = process.stderr.strip().rpartition("\n")[2]
        raise UserError(f"pip could not fetch the board's wheels ({cause})", "the first bundle needs pip and a network")
