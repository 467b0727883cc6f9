"""Staging of a bundle in a root file system before flashing, for installation at the board's first boot."""

import logging
import shutil
from pathlib import Path

from export.jetson.activation import SwitchOptions, read_site_files
from export.jetson.layout import (
    CHECKSUMS_FILE,
    ENABLED_UNITS_DIRECTORY,
    FIRST_BOOT_UNIT,
    INSTALL_DIRECTORY,
    TEMPLATES_DIRECTORY,
    UNITS_DIRECTORY,
    BundleManifest,
)
from export.jetson.releases import copy_files, list_bundle_files
from runtime.common.errors import UserError
from runtime.common.files import write_atomically
from runtime.config.secrets_file import read_secrets

log = logging.getLogger(__name__)

_STAGING_DIRECTORY = INSTALL_DIRECTORY / "first-boot"
_SETUP_WIZARD_TARGETS = ("nv-oem-config.target", "nv-oobe.target")  # These belong to JetPack 6 and JetPack 7.


def stage_bundle(bundle: Path, rootfs: Path, options: SwitchOptions) -> str:
    """Copy `bundle` and the files in `options` into `rootfs`, enable the first-boot unit, and return a summary."""
    manifest = BundleManifest.from_directory(bundle)
    _require_compatible_rootfs(rootfs, manifest)
    files: dict[Path, bytes] = {}
    installer_flags = ["--allow-cpu"] if options.allow_cpu else []
    if options.site:
        files |= {"given-site" / name: content for name, content in read_site_files(options.site).items()}
        installer_flags.append("--site=given-site")
    if options.secrets:
        read_secrets(options.secrets)
        files[Path("secrets.env")] = options.secrets.read_bytes()
        installer_flags.append("--secrets=secrets.env")
    staging_directory, units_directory, enabled_units_directory = (
        _resolve_in_rootfs(rootfs, path) for path in (_STAGING_DIRECTORY, UNITS_DIRECTORY, ENABLED_UNITS_DIRECTORY)
    )
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir(0o700, parents=True)
    copy_files([*list_bundle_files(bundle), CHECKSUMS_FILE], bundle, staging_directory)
    for name, content in files.items():
        write_atomically(staging_directory / name, content)
    unit_text = (TEMPLATES_DIRECTORY / FIRST_BOOT_UNIT).read_text().replace("@OPTIONS@", " ".join(installer_flags))
    write_atomically(units_directory / FIRST_BOOT_UNIT, unit_text.encode())
    enabled_units_directory.mkdir(exist_ok=True)
    (enabled_units_directory / FIRST_BOOT_UNIT).unlink(missing_ok=True)
    (enabled_units_directory / FIRST_BOOT_UNIT).symlink_to(UNITS_DIRECTORY / FIRST_BOOT_UNIT)
    return f"release {manifest.release} is staged in {rootfs}; the board installs it at its first boot"


def _require_compatible_rootfs(rootfs: Path, manifest: BundleManifest) -> None:
    if not (rootfs / "usr" / "bin" / f"python{manifest.python}").exists():
        raise UserError(
            f"{rootfs} has no usr/bin/python{manifest.python}, so it is not a JetPack {manifest.jetpack} root file "
            "system",
            "give Linux_for_Tegra/rootfs, or make the bundle with its --jetpack",
        )
    default_target = _resolve_in_rootfs(rootfs, UNITS_DIRECTORY) / "default.target"
    if default_target.is_symlink() and default_target.readlink().name in _SETUP_WIZARD_TARGETS:
        raise UserError(
            f"{rootfs} boots into NVIDIA's setup wizard ({default_target.readlink().name}), which waits for input "
            "before the installation can start",
            "run sudo Linux_for_Tegra/tools/l4t_create_default_user.sh first, and then repeat this command",
        )
    if not any(rootfs.glob("usr/lib/python3*/dist-packages/tensorrt")):
        log.warning(
            "%s has no TensorRT yet; the board retries every five minutes until nvidia-jetpack is installed", rootfs
        )


def _resolve_in_rootfs(rootfs: Path, path: Path) -> Path:
    """Return the location of the absolute `path` in `rootfs`, and reject a symlink that points outside it."""
    resolved = (rootfs / path.relative_to("/")).resolve()
    if not resolved.is_relative_to(rootfs.resolve()):
        raise UserError(
            f"{path} in {rootfs} is a symlink that points outside that directory", "make the symlink relative"
        )
    return resolved
