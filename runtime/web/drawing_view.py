"""Adapts the edits of a drawing to a camera that someone else renamed or rotated while it was drawn."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from runtime.config.site import SiteConfig
from runtime.web.camera_identity import find_camera_name
from runtime.web.edits import EntryEdit
from runtime.web.errors import HttpError
from runtime.web.settings_entries import rotate_points

_POINT_LIST_FIELDS = ("polygon", "points", "picture")


class DrawingView(BaseModel):
    """The name, source and rotation of the camera on whose frame a client drew."""

    model_config = ConfigDict(extra="forbid")
    camera: str
    source_id: str
    rotate: Literal[0, 90, 180, 270]


def adapt_edits_to_view(
    site: SiteConfig, edits: Sequence[EntryEdit], view: DrawingView, allow_rotation: bool
) -> list[EntryEdit]:
    """Return `edits`, which were drawn in `view`, with the camera's current name and rotation in `site`.

    Raises:
        HttpError: The camera no longer exists, or its rotation has changed and `allow_rotation` is false.
    """
    camera_name = find_camera_name(site, view.camera, view.source_id)
    rotation_deg = site.cameras[camera_name].rotate - view.rotate
    if rotation_deg and not allow_rotation:
        raise HttpError(f"the image of {camera_name} was rotated elsewhere", status=409, clash="rotated")

    def adapt_edit(edit: EntryEdit) -> EntryEdit:
        if edit.camera == view.camera:
            names = {"camera": camera_name}
        elif edit.kind == "camera" and edit.was == edit.name == view.camera:
            names = {"was": camera_name, "name": camera_name}
        else:
            return edit
        values, seen = (_rotate_fields(fields, rotation_deg) for fields in (edit.values, edit.seen))
        return edit.model_copy(update={**names, "values": values, "seen": seen})

    return [adapt_edit(edit) for edit in edits]


def _rotate_fields(fields: Any, rotation_deg: int) -> Any:
    if not rotation_deg or not isinstance(fields, dict):
        return fields
    try:
        return {
            key: rotate_points(value, rotation_deg)
            if key in _POINT_LIST_FIELDS
            else _rotate_fields(value, rotation_deg)
            for key, value in fields.items()
        }
    except (TypeError, ValueError):
        raise HttpError("an edit has invalid points", "give a list of [x, y] pairs") from None
