"""The files that are sent to a board, assembled in memory."""

import hashlib
import io
import json
import logging
import tarfile
import tempfile
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from calib.stress_frames import VALIDATION_FRAME_INDICES, generate_stress_frames
from export.jetson import targets
from export.jetson.layout import (
    CHECK_FRAMES_DIRECTORY,
    CHECKSUMS_FILE,
    DEMO_SITE_FILE,
    INSTALLER_FILE,
    MANIFEST_FILE,
    PACKAGES_DIRECTORY,
    SITE_DIRECTORY,
    SITE_PATH,
    TEMPLATES_DIRECTORY,
    WHEELS_DIRECTORY,
    BundleManifest,
)
from export.jetson.licences import collect_licence_files
from export.jetson.validation import CHECK_FRAME_WH, count_check_frames, require_matching_model
from runtime.backends.model_file import SHIPPED_NAMES, ModelFile, resolve_model_path
from runtime.backends.onnx_runtime import OnnxRuntimeBackend
from runtime.common.errors import UserError
from runtime.common.images import write_image
from runtime.common.schema import read_yaml
from runtime.config.loading import validate_site
from runtime.config.secrets_file import SECRETS_FILE_SUFFIX, read_secrets, read_site_secrets
from runtime.config.site import SiteConfig

log = logging.getLogger(__name__)

FileContents = dict[str, bytes]
"""The content of each file, keyed by its relative POSIX path."""

_SOURCE_ROOT = TEMPLATES_DIRECTORY.parents[1]
_BOARD_PACKAGES = ("runtime", "calib", "export", "configs")
_ARCHIVE_MTIME_S = 86400  # tar warns about a future date, and a board's clock may not be set.


def collect_bundle_files(jetpack: int, model_path: Path | None, site_path: Path | None) -> FileContents:
    """Return every file of a bundle for the JetPack major version `jetpack`.

    `model_path` defaults to the site file's model, or else the shipped model. `site_path` defaults to the demo site.
    """
    model_path = resolve_bundle_model(model_path, site_path)
    model = ModelFile.load(model_path)
    model_name = model_path.name if model_path else None
    site_files = collect_site_files(site_path or _SOURCE_ROOT / DEMO_SITE_FILE)
    target = targets.JETPACK_TARGETS[jetpack]

    files = _collect_package_files()
    files[INSTALLER_FILE] = (TEMPLATES_DIRECTORY / INSTALLER_FILE).read_bytes()
    wheels = targets.fetch_wheels(target)
    files |= {f"{WHEELS_DIRECTORY}/{wheel.name}": wheel.read_bytes() for wheel in wheels}
    files |= collect_licence_files(wheels)

    # A shipped model is already among the package files, and is not stored twice.
    model_bytes = _read_calibrated_model(model)
    bundled_model_path = next((name for name, content in files.items() if content == model_bytes), "model.onnx")
    files[bundled_model_path] = model_bytes
    check_frames, reference_counts = _generate_check_frames(model)
    files |= check_frames

    release_digest = _compute_sha256(_format_checksums(files) + repr(model_name).encode())
    manifest = BundleManifest(
        release=f"{metadata.version('l2hcount')}-{release_digest[:12]}",
        jetpack=jetpack,
        python=target.python,
        machine=target.machine,
        model=bundled_model_path,
        model_name=model_name,
        model_digest=_compute_sha256(model_bytes),
        counts=reference_counts,
    )
    files |= site_files
    files[MANIFEST_FILE] = json.dumps(asdict(manifest), indent=2).encode()
    files[CHECKSUMS_FILE] = _format_checksums(files)
    return files


def resolve_bundle_model(
    model_path: Path | None, site_path: Path | None, secrets_path: Path | None = None
) -> Path | None:
    """Return `model_path` if it is set, or else the model that the site file names, or else None.

    If both name a model, their file names must match.
    """
    model_path = model_path and resolve_model_path(model_path)
    if site_path is None:
        return model_path
    site = _load_board_site(site_path, secrets_path)
    if model_path:
        require_matching_model(site, model_path.name)
        return model_path
    return site.get_model_path(site_path.parent) if site.model else None


def collect_site_files(site_path: Path, secrets_path: Path | None = None) -> FileContents:
    """Return the site file, and the TLS files and per-camera models that it references by a relative path."""
    site = _load_board_site(site_path, secrets_path)
    tls_paths = site.outputs.mqtt.get_tls_paths() if site.outputs.mqtt else []
    model_paths = {camera.model for camera in site.cameras.values() if camera.model}
    custom_model_paths = [path for path in model_paths if str(path).lower() not in SHIPPED_NAMES]
    files = {f"{SITE_DIRECTORY}/{SITE_PATH.name}": site_path.read_bytes()}
    for path in (*tls_paths, *custom_model_paths):
        is_model = path in model_paths
        if ".." in path.parts or (path.root and is_model):
            raise UserError(
                f"{site_path} references {path}, which cannot be bundled",
                "move it into the site file's directory, and use a relative path",
            )
        if not path.root:
            local_path = site_path.parent / path
            content = _read_calibrated_model(ModelFile.load(local_path)) if is_model else local_path.read_bytes()
            files[f"{SITE_DIRECTORY}/{path.as_posix()}"] = content
    return files


def create_tar_archive(files: FileContents, root_directory: str = ".") -> bytes:
    """Return an uncompressed tar archive with `files` under `root_directory`."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in sorted(files.items()):
            member = tarfile.TarInfo(f"{root_directory}/{name}")
            member.size = len(content)
            member.mtime = _ARCHIVE_MTIME_S
            member.mode = _get_file_mode(name)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def _load_board_site(site_path: Path, secrets_path: Path | None) -> SiteConfig:
    """Load a site with the board's secrets file `secrets_path`, if any. The board may define other variables."""
    secrets = read_site_secrets(site_path) | (read_secrets(secrets_path) if secrets_path else {})
    return validate_site(read_yaml(site_path), site_path, secrets, allow_unset=True)


def _get_file_mode(name: str) -> int:
    if name.startswith(f"{SITE_DIRECTORY}/"):
        return 0o600  # A site's files may contain a password.
    return 0o755 if name == INSTALLER_FILE else 0o644


def _collect_package_files() -> FileContents:
    """Return the source packages that a board needs, minimal package metadata, and the project's licence files."""
    files = {
        f"{PACKAGES_DIRECTORY}/{path.relative_to(_SOURCE_ROOT).as_posix()}": path.read_bytes()
        for package in _BOARD_PACKAGES
        for path in (_SOURCE_ROOT / package).rglob("[!.]*")
        if path.is_file()
        and path.suffix not in (".pyc", ".safetensors")
        and not path.name.endswith(SECRETS_FILE_SUFFIX)
    }
    distribution = metadata.distribution("l2hcount")
    metadata_text = f"Metadata-Version: 2.1\nName: l2hcount\nVersion: {distribution.version}\n"
    files[f"{PACKAGES_DIRECTORY}/l2hcount-{distribution.version}.dist-info/METADATA"] = metadata_text.encode()
    for path in distribution.files or ():
        if path.name in ("LICENSE", "NOTICE"):
            files[path.name] = path.read_binary()
    return files


def _read_calibrated_model(model: ModelFile) -> bytes:
    """Return the file content of `model`, calibrated on the demo clip if it supports INT8 and has no ranges."""
    if model.info.precision != "fp32":
        raise UserError(
            f"the model {model.path} is in {model.info.precision.upper()}, expected FP32",
            "give the model that it was converted from",
        )
    if model.info.calibration or not model.info.takes_int8:
        return model.path.read_bytes()
    from calib.calibration import calibrate_model

    log.info("%s has no INT8 ranges, so it is calibrated on the demo clip; calib.collect adds your scenes", model.path)
    with tempfile.TemporaryDirectory() as directory:
        calibrated_path = Path(directory, "model.onnx")
        calibrate_model(model.path, [], calibrated_path)
        return calibrated_path.read_bytes()


def _generate_check_frames(model: ModelFile) -> tuple[FileContents, dict[str, float]]:
    """Return the check frames as PNG files, and the FP32 count of `model` on each.

    The frames are bundled because the board's OpenCV may decode the demo clip slightly differently.
    """
    with tempfile.TemporaryDirectory() as directory_name, OnnxRuntimeBackend(model.path) as backend:
        directory = Path(directory_name)
        for kind, (frame,) in generate_stress_frames(VALIDATION_FRAME_INDICES, 1, CHECK_FRAME_WH).items():
            write_image(directory / f"{kind}.png", frame)
        files = {f"{CHECK_FRAMES_DIRECTORY}/{path.name}": path.read_bytes() for path in directory.iterdir()}
        counts = count_check_frames(backend.predict_count, directory)
    return files, {kind: round(count, 3) for kind, count in counts.items()}


def _compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _format_checksums(files: FileContents) -> bytes:
    """Return the checksums of `files` in the format of `sha256sum`."""
    return "".join(f"{_compute_sha256(content)}  {name}\n" for name, content in sorted(files.items())).encode()
