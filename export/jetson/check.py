"""The check that a release counts correctly on this board.

The installer runs this module in the release's virtual environment, as the service user. An installer may belong to a
different release, so the module's name and command line must not change.
"""

import logging
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from export.jetson.layout import CHECK_FRAMES_DIRECTORY, RELEASE_ROOT, BundleManifest
from export.jetson.validation import (
    CHECK_FRAME_WH,
    count_check_frames,
    list_camera_models,
    require_matching_model,
    require_platform,
)
from runtime.backends.engine_cache import CPU_PLATFORM, get_cache_directory
from runtime.backends.model_file import ModelFile
from runtime.common.cli import run_command
from runtime.common.errors import UserError
from runtime.config.site import SiteConfig
from runtime.config.values import find_environment_variables
from runtime.counting.counter import Counter
from runtime.pipeline.counter_pool import resolve_precision
from runtime.site.settings import load_site

log = logging.getLogger(__name__)

# These exceed the builder's drift budgets, because they apply to each small frame and not to a mean over large frames.
_RELATIVE_TOLERANCES = {"fp32": 0.005, "fp16": 0.02, "int8": 0.1, "auto": 0.1}
_ABSOLUTE_TOLERANCE_PEOPLE = 1.0


@dataclass(frozen=True)
class _ModelCheck:
    """A model and its expected counts on the check frames. `reference_label` states where they were computed."""

    model_path: Path
    frames_directory: Path
    expected_counts: dict[str, float]
    reference_label: str

    def verify_counts(self, precision: str, max_side: int | None) -> None:
        """Count the frames in `precision`, and raise a `UserError` if a count is outside the tolerance.

        On a mismatch, the engines built by this call are deleted, so that the running service cannot load them.
        """
        existing_engines = set(get_cache_directory().glob("*.engine"))
        with Counter(self.model_path, precision, max_side and max(max_side, *CHECK_FRAME_WH)) as counter:
            counts = _count_at_native_resolution(counter, self.frames_directory)
            backend_name = counter.description
        model_name = self.model_path.name
        for kind, expected in self.expected_counts.items():
            tolerance = max(_ABSOLUTE_TOLERANCE_PEOPLE, _RELATIVE_TOLERANCES[precision] * expected)
            if abs(counts[kind] - expected) > tolerance:
                for engine_path in set(get_cache_directory().glob("*.engine")) - existing_engines:
                    engine_path.unlink()
                raise UserError(
                    f"the {kind} check frame counts {counts[kind]:.1f} here and {expected:.1f} {self.reference_label} "
                    f"({model_name}, {backend_name})",
                    "try a higher precision in the site file, and report this as a bug",
                )
        summary = ", ".join(f"{counts[kind]:.1f} for {expected:.1f}" for kind, expected in self.expected_counts.items())
        log.info("%s: counts match those %s (%s) with %s", model_name, self.reference_label, summary, backend_name)


def check_release(release: Path, site_path: Path, allow_cpu: bool, new_site: bool) -> None:
    """Validate the site file, build the engines that it requires, and compare their counts with reference counts.

    Args:
        release: The release directory.
        site_path: The site file that the release will run.
        allow_cpu: Whether to accept a board whose GPU cannot be used.
        new_site: Whether the site file is being replaced. Only a new site file must name the release's model, so that
            an existing one does not block a rollback or a change of model.
    """
    site = load_site(site_path)
    manifest = BundleManifest.from_directory(release)
    if new_site:
        require_matching_model(site, manifest.model_name)
    if unset_names := sorted(name for name in find_environment_variables(site) if not os.environ.get(name)):
        raise UserError(
            f"the site file uses unset variables: {', '.join(unset_names)}",
            "give NAME=value lines with --secrets FILE, such as the SITE.secrets.env that the page writes",
        )
    on_cpu = require_platform(allow_cpu) == CPU_PLATFORM
    frames_directory = release / CHECK_FRAMES_DIRECTORY
    release_check = _ModelCheck(release / manifest.model, frames_directory, manifest.counts, "on the workstation")
    _check_model(release_check, site, on_cpu)
    for model_path in list_camera_models(site, site_path.parent):
        with Counter(model_path, "fp32", on_cpu=True) as reference_counter:
            counts = _count_at_native_resolution(reference_counter, frames_directory)
        _check_model(_ModelCheck(model_path, frames_directory, counts, "in FP32 on the CPU"), site, on_cpu)


def _count_at_native_resolution(counter: Counter, directory: Path) -> dict[str, float]:
    """Count the check frames in `directory` without resizing them, as the workstation does."""
    return count_check_frames(lambda frame: counter.count(frame, counter.sizer(CHECK_FRAME_WH)).count, directory)


def _check_model(check: _ModelCheck, site: SiteConfig, on_cpu: bool) -> None:
    """Run `check` in the precision of `site`. For "auto" on a GPU, FP16 must pass and INT8 is optional."""
    model = ModelFile.load(check.model_path)
    if on_cpu or site.precision != "auto":
        check.verify_counts(resolve_precision(model, site.precision), site.max_side)
        return
    check.verify_counts("fp16", site.max_side)
    if not model.info.takes_int8:
        return
    # An INT8 failure is cached, because the build takes minutes.
    failure_path = get_cache_directory() / f"{RELEASE_ROOT.name}-{model.digest[:16]}-int8.refused"
    if not failure_path.exists():
        try:
            check.verify_counts("int8", site.max_side)
            return
        except UserError as error:
            failure_path.write_text(str(error))
    log.warning("counting in FP16, since INT8 was rejected: %s", failure_path.read_text())


def main() -> None:
    check_release(RELEASE_ROOT, Path(sys.argv[1]), "--allow-cpu" in sys.argv, "--new-site" in sys.argv)


if __name__ == "__main__":
    run_command(main)
