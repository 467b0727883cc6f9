"""Releases, each of which is an immutable directory with the code, the model and a virtual environment."""

import hashlib
import logging
import os
import platform
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

from export.jetson import account
from export.jetson.layout import (
    CACHE_DIRECTORY,
    CHECKSUMS_FILE,
    CURRENT_LINK,
    INSTALLER_FILE,
    PACKAGES_DIRECTORY,
    PREVIOUS_LINK,
    RELEASES_DIRECTORY,
    SITE_DIRECTORY,
    STATE_DIRECTORY,
    VENV_PYTHON,
    WHEELS_DIRECTORY,
    BundleManifest,
    get_installer_release,
)
from runtime.common.errors import UserError

log = logging.getLogger(__name__)

_COMPLETION_MARKER_FILE = ".complete"
_UNUSED_MODULES_PATTERN = r"/(sympy|mpmath|onnx/(backend|test|reference)|onnxruntime/(transformers|tools))/"
# Earlier releases define their history format in other modules.
_PRINT_HISTORY_FORMAT_CODE = """import contextlib, importlib
for name in ("runtime.storage.schema", "runtime.outputs.database", "runtime.outputs.history"):
    with contextlib.suppress(ModuleNotFoundError):
        print(importlib.import_module(name).FORMAT_VERSION)
        break
else:
    raise SystemExit("no module defines it")"""
_PRINT_HISTORY_PATH_CODE = """import pathlib, sys
from runtime.site.settings import load_site
history = load_site(pathlib.Path(sys.argv[1])).outputs.history
print(history.path.resolve() if history else "")"""


def list_bundle_files(bundle: Path) -> list[str]:
    """Return the paths in the checksum file of `bundle`.

    The directory may also contain files of an older bundle that was unpacked in the same location.
    """
    return [line.partition("  ")[2] for line in (bundle / CHECKSUMS_FILE).read_text(encoding="utf-8").splitlines()]


def copy_files(names: list[str], source_directory: Path, target_directory: Path) -> None:
    """Copy the relative paths `names` from `source_directory` to `target_directory`."""
    for name in names:
        (target_directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source_directory / name, target_directory / name)


def require_compatible_bundle(manifest: BundleManifest) -> None:
    """Raise a `UserError` if `manifest` is for another platform, or would replace a custom model by default."""
    python, machine = "{}.{}".format(*sys.version_info), platform.machine()
    if (python, machine) != (manifest.python, manifest.machine):
        raise UserError(
            f"this bundle is for JetPack {manifest.jetpack} (Python {manifest.python} on {manifest.machine}), and this "
            f"is Python {python} on {machine}",
            "build one with the board's --jetpack, or give --root for a file system",
        )
    if (
        not manifest.model_name
        and CURRENT_LINK.exists()
        and (current_model_name := BundleManifest.from_directory(CURRENT_LINK).model_name)
    ):
        raise UserError(
            f"this board counts with {current_model_name}, which the shipped model would replace",
            "give that file as --model, or runtime/models/edge.onnx to select the shipped model explicitly",
        )


def unpack_release(bundle: Path) -> Path:
    """Create the release directory for `bundle` unless it is already complete, and return its path."""
    release = RELEASES_DIRECTORY / BundleManifest.from_directory(bundle).release
    if not (release / _COMPLETION_MARKER_FILE).exists():
        log.info("unpacking release %s", release.name)
        shutil.rmtree(release, ignore_errors=True)
        names = list_bundle_files(bundle)
        copy_files(
            [name for name in names if Path(name).parts[0] not in (WHEELS_DIRECTORY, SITE_DIRECTORY)], bundle, release
        )
        (release / INSTALLER_FILE).chmod(0o755)
        _create_venv(release, [bundle / name for name in names if Path(name).parts[0] == WHEELS_DIRECTORY])
        os.sync()
        (release / _COMPLETION_MARKER_FILE).touch()
    return release


def _create_venv(release: Path, wheels: list[Path]) -> None:
    """Create the virtual environment of `release`, and extract `wheels` into it.

    A stock board has neither pip nor ensurepip, and the pinned wheels need no installation step besides extraction.
    """
    venv.create(release / "venv", system_site_packages=True, symlinks=True)
    site_packages = next(release.glob("venv/lib/python*/site-packages"))
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site_packages)
    (site_packages / "l2hcount.pth").write_text(f"{release / PACKAGES_DIRECTORY}\n")
    # The service cannot write here, so it would otherwise compile every module at every start.
    subprocess.run(
        [release / VENV_PYTHON, "-I", "-m", "compileall", "-qq", "-j0", "-x", _UNUSED_MODULES_PATTERN, release]
    )


def run_release_check(release: Path, site_path: Path, secrets: dict[str, str], flags: list[str]) -> None:
    """Run `export.jetson.check` of `release` on `site_path`, which also builds the engines."""
    if error_message := _run_and_get_error(release, ["-c", "import numpy, cv2"], {}):
        raise UserError(
            f"JetPack's numpy and OpenCV do not load ({error_message})",
            "sudo apt install nvidia-jetpack python3-numpy, and sudo pip uninstall any numpy or OpenCV wheel",
        )
    if error_message := _run_and_get_error(release, ["-m", "export.jetson.check", str(site_path), *flags], secrets):
        raise UserError(error_message.replace(f"{site_path.parent}/", ""))


def query_history_format(release: Path) -> int:
    """Return the history format that `release` writes, which is also the newest that it reads."""
    return int(_query_release(release, "history format", ["-c", _PRINT_HISTORY_FORMAT_CODE], {}))


def query_history_path(site_path: Path, secrets: dict[str, str]) -> Path | None:
    """Return the history file that `site_path` names, resolved in the state directory, or None if it names none."""
    arguments = ["-c", _PRINT_HISTORY_PATH_CODE, str(site_path)]
    path = _query_release(get_installer_release(), "history path", arguments, secrets)
    return Path(path) if path else None


def _query_release(release: Path, subject: str, arguments: list[str], secrets: dict[str, str]) -> str:
    """Return the output of the Python of `release`. The installer's Python lacks the runtime's dependencies."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with account.start_as_service_user(release, arguments, secrets, **pipes) as process:
        output, error_output = process.communicate()
    if process.returncode:
        last_line = error_output.strip().rpartition("\n")[2]
        raise UserError(f"release {release.name} cannot report its {subject} ({last_line})", "install a bundle again")
    return output.removesuffix("\n")


def _run_and_get_error(release: Path, arguments: list[str], secrets: dict[str, str]) -> str | None:
    """Run the Python of `release` with `arguments`, and log its output as it arrives.

    Return None on success, or else an error message taken from the last line of output.
    """
    popen_options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    last_line = ""
    with account.start_as_service_user(release, arguments, secrets, **popen_options) as process:
        for last_line in filter(None, map(str.rstrip, process.stdout or ())):
            if not last_line.startswith("error: "):
                log.info("%s", last_line)
    if process.returncode < 0:
        return f"the check was terminated by signal {-process.returncode}; the board may have run out of memory"
    return (last_line.removeprefix("error: ") or "the check failed") if process.returncode else None


def prune_releases(*retained_releases: Path) -> None:
    """Delete every release except the current one, the previous one and `retained_releases`.

    A cached engine is deleted too, unless its model belongs to a remaining release or is in the state directory.
    """
    remaining_releases = {
        release.resolve()
        for release in (CURRENT_LINK, PREVIOUS_LINK, *retained_releases)
        if (release / _COMPLETION_MARKER_FILE).exists()
    }
    for release in set(map(Path.resolve, RELEASES_DIRECTORY.glob("*"))) - remaining_releases:
        (release / _COMPLETION_MARKER_FILE).unlink(missing_ok=True)
        shutil.rmtree(release)
    model_digests = [BundleManifest.from_directory(release).model_digest for release in remaining_releases]
    with account.use_permissions_for(CACHE_DIRECTORY):
        for directory in (STATE_DIRECTORY, *(release / PACKAGES_DIRECTORY for release in remaining_releases)):
            model_paths = filter(Path.is_file, directory.rglob("*.onnx"))
            model_digests += [hashlib.sha256(path.read_bytes()).hexdigest() for path in model_paths]
        retained_prefixes = tuple(digest[:16] for digest in model_digests)
        for engine_path in CACHE_DIRECTORY.glob("*.engine"):
            if not engine_path.name.startswith(retained_prefixes):
                engine_path.unlink()
