"""The service's entry point, which streams the board's site with the release's model.

It fails instead of running on the CPU, unless the board was installed with --allow-cpu.
"""

import logging
import os

from export.jetson.board_secrets import read_board_secrets
from export.jetson.layout import ALLOW_CPU_PATH, RELEASE_ROOT, SITE_PATH, VENV_PYTHON, BundleManifest
from export.jetson.validation import has_model_mismatch, require_platform
from runtime.backends.selector import REQUIRE_GPU_VARIABLE
from runtime.common.cli import run_command
from runtime.common.release import RELEASE_VARIABLE
from runtime.site.settings import load_site

log = logging.getLogger(__name__)


def main() -> None:
    os.environ.update(read_board_secrets())
    site, manifest = load_site(SITE_PATH), BundleManifest.from_directory(RELEASE_ROOT)
    if has_model_mismatch(site, manifest.model_name):
        log.warning("the site file names %s, but the service uses the release's model", site.model)
    allow_cpu = ALLOW_CPU_PATH.exists()
    require_platform(allow_cpu)
    if not allow_cpu:
        os.environ[REQUIRE_GPU_VARIABLE] = "1"
    os.environ[RELEASE_VARIABLE] = manifest.release
    python = str(RELEASE_ROOT / VENV_PYTHON)
    options = [f"--config={SITE_PATH}", f"--model={RELEASE_ROOT / manifest.model}"]
    os.execv(python, [python, "-I", "-m", "runtime.stream", *options])


if __name__ == "__main__":
    run_command(main)
