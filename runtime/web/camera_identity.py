"""Identifies a camera by its source, so that a client can detect a changed source and follow a renamed camera."""

import hmac
import secrets

from runtime.config.cameras import CameraConfig
from runtime.config.site import SiteConfig
from runtime.web.errors import HttpError

_SOURCE_ID_KEY = secrets.token_bytes(32)
_SOURCE_ID_LENGTH = 16


def compute_source_id(camera: CameraConfig) -> str:
    """Return a digest of the source of `camera`. Its key is private to this process, so it reveals no password."""
    source = camera.source.get_secret_value().encode(errors="replace")
    return hmac.new(_SOURCE_ID_KEY, source, "sha256").hexdigest()[:_SOURCE_ID_LENGTH]


def find_camera_name(site: SiteConfig, previous_name: str, source_id: str) -> str:
    """Return the current name of the camera that a client read as `previous_name` with `source_id`."""
    names = [name for name, camera in site.cameras.items() if compute_source_id(camera) == source_id]
    if len(names) == 1:
        return names[0]
    if previous_name in site.cameras:
        return previous_name
    raise HttpError(f"the camera {previous_name} was renamed or removed elsewhere", "reload the page", status=409)
