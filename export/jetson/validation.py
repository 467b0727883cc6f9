"""Validation of the site file, the model and the platform, shared by bundling, installation and the service."""

from collections.abc import Callable
from pathlib import Path

from export.jetson.layout import STATE_DIRECTORY
from runtime.backends.engine_cache import CPU_PLATFORM, EnginePlatform
from runtime.backends.model_file import resolve_model_path
from runtime.backends.selector import detect_platform
from runtime.common.errors import ErrorMessage, UserError
from runtime.common.images import list_images, read_image
from runtime.common.types import Frame
from runtime.config.site import SiteConfig

CHECK_FRAME_WH = (256, 192)


def count_check_frames(predict_count: Callable[[Frame], float], directory: Path) -> dict[str, float]:
    """Return the result of `predict_count` for each image in `directory`, keyed by the file's stem."""
    return {path.stem: predict_count(read_image(path)) for path in list_images(directory)}


def has_model_mismatch(site: SiteConfig, model_name: str | None) -> bool:
    """Return whether `site` names a model file other than `model_name`. None denotes the shipped model."""
    return site.model is not None and site.get_model_path(Path()).name != (model_name or resolve_model_path(None).name)


def list_camera_models(site: SiteConfig, base_directory: Path) -> list[Path]:
    """Return the sorted paths of the per-camera models in `site`.

    A path that does not exist in `base_directory` is resolved in the state directory, where an earlier deploy put it.
    """
    paths = set()
    for name, camera in site.cameras.items():
        if camera.model:
            path = site.get_model_path(base_directory, name)
            paths.add(path if path.exists() else site.get_model_path(STATE_DIRECTORY, name))
    return sorted(paths)


def require_matching_model(site: SiteConfig, model_name: str | None) -> None:
    """Raise a `UserError` if `site` names a model file other than the release's `model_name`."""
    if has_model_mismatch(site, model_name):
        raise UserError(
            f"the site file names the model {site.get_model_path(Path()).name}, but the release has "
            f"{model_name or 'the shipped model'}",
            "deploy that model, or remove the model key from the site file",
        )


def require_platform(allow_cpu: bool) -> EnginePlatform:
    """Return this machine's inference platform. If that is the CPU, raise a `UserError` unless `allow_cpu` is set."""
    platform, reason = detect_platform()
    if platform == CPU_PLATFORM and not allow_cpu:
        raise UserError(
            f"this board cannot count on its GPU: {ErrorMessage.from_text(reason).cause}",
            "install TensorRT and CUDA with sudo apt install nvidia-jetpack, or accept the much slower CPU by "
            "installing with --allow-cpu",
        )
    return platform
