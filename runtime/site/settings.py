"""Loading of a site's settings, and their validation against the files that they refer to."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from runtime.common.errors import SettingsError, UserError
from runtime.common.images import is_image
from runtime.common.schema import read_yaml, validate_settings
from runtime.config.loading import validate_site
from runtime.config.secrets_file import get_secrets_path, read_site_secrets
from runtime.config.site import SiteConfig
from runtime.config.values import find_environment_variables
from runtime.config.variables import resolve_source
from runtime.pipeline.camera_pipeline import is_recording
from runtime.site.state_directory import ALARMS_FILE_NAME, SETTINGS_FILE_NAME, VIEWS_FILE_NAME, get_state_path
from runtime.sources.address import ENV_VARIABLE_PATTERN, Source, check_source_exists, parse_source

_MAX_LABEL_LENGTH = 190  # Leaves room for a numeric suffix within the length limit of a name.


def load_site(path: Path, allow_unset: bool = False) -> SiteConfig:
    """Read and validate the site file at `path`. No password, camera, model or server is required.

    If `allow_unset` is true, an unset variable is left unexpanded, for a site that will run on another machine.
    """
    return validate_site(read_yaml(path), path, read_site_secrets(path), allow_unset)


def create_site_from_sources(sources: list[str]) -> SiteConfig:
    """Return a site with one camera for each of `sources`, named after its source, and default settings."""
    numbered_cameras = {str(number): {"source": text} for number, text in enumerate(sources, 1)}
    site = validate_settings(SiteConfig, {"cameras": numbered_cameras}, "--camera")
    cameras: dict[str, object] = {}
    for (number, camera), text in zip(site.cameras.items(), sources, strict=True):
        source = parse_source(text)
        check_source_exists(source)
        label = source.label[-_MAX_LABEL_LENGTH:]
        name = "".join(character if character.isprintable() else "?" for character in label)
        cameras[f"{name} ({number})" if name in cameras else name] = camera
    return site.model_copy(update={"cameras": cameras})


def check_site(site: SiteConfig, path: Path | None) -> None:
    """Raise `UserError` for any error in `site` that is detectable without a camera, a secret or a server.

    `path` is the site file, against whose directory relative paths are resolved.
    """
    from runtime.backends.engine_cache import EngineFile, is_engine_file
    from runtime.backends.model_file import ModelFile
    from runtime.outputs.notify import check_targets

    check_paths(site, path)
    check_targets(site)
    base_directory = get_base_directory(path)
    for model_path in set(_list_model_paths(site, base_directory)):
        if is_engine_file(model_path):
            EngineFile.open(model_path)
        else:
            ModelFile.load(model_path)
    for source in _parse_known_sources(site, base_directory).values():
        if not source.is_live:
            check_source_exists(source)
    for tls_path in _list_tls_paths(site):
        if not (base_directory / tls_path).is_file():
            raise UserError(
                f"outputs.mqtt: there is no file {tls_path}", "give its path relative to the site file's directory"
            )


def check_paths(site: SiteConfig, path: Path | None, extra_output_paths: Iterable[Path] = ()) -> None:
    """Raise `UserError` if an output would overwrite another file in use, or a source lacks the required timestamps.

    Args:
        site: The settings to check.
        path: The site file, or None if there is none.
        extra_output_paths: Output files that are not named in `site`, such as heat map videos.
    """
    base_directory = get_base_directory(path)
    sources = _parse_known_sources(site, base_directory)
    reserved_paths = list(_iter_input_paths(site, path, sources.values()))
    output_paths = [base_directory / output_path for output_path in site.outputs.get_file_paths()]
    for output_path in (*output_paths, *extra_output_paths):
        for reserved_path, role in reserved_paths:
            if _is_same_file(output_path, reserved_path):
                raise UserError(f"{output_path} is {role}, and would be overwritten", "choose another output path")
        reserved_paths.append((output_path, "another output"))
    _check_source_timestamps(site, sources)


def get_base_directory(site_path: Path | None) -> Path:
    """Return the directory against which the site's relative paths are resolved."""
    return site_path.parent if site_path else Path()


def _check_source_timestamps(site: SiteConfig, sources: Mapping[str, Source]) -> None:
    """Reject tracking in still images, and a group or occupancy that mixes recordings with other sources."""
    for name, source in sources.items():
        if site.cameras[name].needs_tracking and not (source.is_live or is_recording(source, loop=False)):
            raise SettingsError(
                "still images have no timestamps, so lines and flow cannot be measured in them",
                "encode them as a video at their true frame rate",
                key_path=("cameras", name),
            )
    cameras_by_place = site.get_place_cameras()
    for place in (*site.groups, *site.occupancy):
        cameras = [name for name in cameras_by_place[place] if name in sources]
        recordings = [name for name in cameras if is_recording(sources[name], site.cameras[name].loop)]
        if recordings and len(recordings) < len(cameras):
            section = "groups" if place in site.groups else "occupancy"
            raise UserError(
                f"{section}.{place}: the recording {recordings[0]!r} has its own timestamps, and other members do not",
                "give it loop: true to play it like a camera, or remove it from the group",
            )


def _parse_known_sources(site: SiteConfig, base_directory: Path) -> dict[str, Source]:
    """Return the sources by camera name, omitting those whose type depends on an unset environment variable.

    A URL is a network source regardless of its variables, so a placeholder is substituted for them.
    """
    sources = {}
    for name, camera in site.cameras.items():
        text = camera.source.get_secret_value()
        if all(map(os.environ.get, find_environment_variables(camera.source))):
            sources[name] = resolve_source(camera.source, base_directory)
        elif "://" in text:
            sources[name] = parse_source(ENV_VARIABLE_PATTERN.sub("0", text), base_directory)
    return sources


def _list_model_paths(site: SiteConfig, base_directory: Path) -> list[Path]:
    return [site.get_model_path(base_directory, camera) for camera in (None, *site.cameras)]


def _list_tls_paths(site: SiteConfig) -> list[Path]:
    return site.outputs.mqtt.get_tls_paths() if site.outputs.mqtt else []


def _iter_input_paths(
    site: SiteConfig, site_path: Path | None, sources: Iterable[Source]
) -> Iterator[tuple[Path, str]]:
    """Yield each file that the site reads, with a description of its role for error messages."""
    base_directory = get_base_directory(site_path)
    if site_path:
        yield site_path, "the site file"
        yield get_secrets_path(site_path), "the site's secrets file"
        for name in (ALARMS_FILE_NAME, SETTINGS_FILE_NAME, VIEWS_FILE_NAME):
            yield get_state_path(site, site_path, name), "the site's state"
    for source in sources:
        if source.kind == "folder":
            yield from ((path, "being counted") for path in Path(source.target).iterdir() if is_image(path))
        elif source.kind != "network":
            yield Path(source.target), "being counted"
    for model_path in _list_model_paths(site, base_directory):
        yield model_path, "a model"
    for tls_path in _list_tls_paths(site):
        yield base_directory / tls_path, "a certificate or key"


def _is_same_file(output_path: Path, other_path: Path) -> bool:
    """Return whether the paths refer to one file after resolving links, with `{date}` matching any date.

    A character device is exempt, because several outputs can write to it.
    """
    with suppress(OSError):  # A missing or inaccessible file is compared by its path.
        return output_path.samefile(other_path) and not output_path.is_char_device()
    literal_parts = str(output_path.resolve()).split("{date}")
    pattern = r"(\d{4}-\d\d-\d\d|\{date\})".join(map(re.escape, literal_parts))
    return bool(re.fullmatch(pattern, str(other_path.resolve())))
