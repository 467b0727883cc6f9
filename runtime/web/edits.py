"""Converts a client's edits to changes of the site file, merged with whatever others have saved in the meantime."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from runtime.common.errors import UserError
from runtime.config.editing import RenameKey, SiteChanges
from runtime.config.site import SiteConfig, format_place
from runtime.config.values import EntryName
from runtime.web.camera_identity import compute_source_id
from runtime.web.error_labels import replace_keys_with_labels
from runtime.web.errors import HttpError
from runtime.web.settings_entries import ENTRY_KINDS, EntryKind, get_entries, rotate_camera_geometry
from runtime.web.source_validation import DEMO_SOURCE, build_camera_source

_CREDENTIAL_FIELDS = ("user", "password")
_OPTION_FIELDS = {"max_fps", "rotate"}
"""The camera fields of the API that also have a command-line option."""


class EntryEdit(BaseModel):
    """One edit of a settings entry, in the format of PATCH /api/settings.

    Attributes:
        kind: A key of `ENTRY_KINDS`.
        camera: The camera that contains the entry, for a zone, mask or line.
        was: The entry's current name, or None to add an entry.
        name: The entry's new name, or None to remove it.
        values: The fields to set.
        seen: The values that the client last read, which are used to detect concurrent changes. A camera's
            source is redacted, so its `source_id` is given instead.
    """

    model_config = ConfigDict(extra="forbid")
    kind: str
    camera: str | None = None
    was: str | None = None
    name: str | None = None
    values: dict[str, Any] = {}
    seen: dict[str, Any] = {}


class EditPlan:
    """The changes that apply `edits` to `saved_site`, including updates to the references to renamed places.

    The constructor raises `HttpError` for an invalid or conflicting edit. It also rejects the removal of a place
    that a group, occupancy or alarm refers to, unless `remove_dependents` is true, and a change of a value that
    `apply_overrides` would replace with a command-line option.
    """

    def __init__(
        self,
        saved_site: SiteConfig,
        edits: Sequence[EntryEdit],
        apply_overrides: Callable[[SiteConfig], SiteConfig],
        remove_dependents: bool = False,
    ) -> None:
        edits_by_index = _merge_replacements(saved_site, edits)
        self._saved_site = saved_site
        self._edits = list(edits_by_index.values())
        self._apply_overrides = apply_overrides
        self._changes: dict[tuple[Any, ...], Any] = {}
        # This maps the old name of each renamed place to its new name, and each removed place to None.
        self._new_place_names: dict[str, str | None] = {}
        for index, edit in edits_by_index.items():
            try:
                self._add_edit(edit)
            except HttpError as error:
                error.details["edit"] = index
                raise
        side_effects = list(self._update_place_references())
        if side_effects and not remove_dependents:
            raise HttpError(
                f"a removed place is in use: {', '.join(side_effects)}",
                "set with_uses to true to accept this",
                status=409,
                uses=side_effects,
            )
        self._update_notified_alarms()

    @property
    def changes(self) -> SiteChanges:
        return self._changes

    @property
    def renamed_places(self) -> dict[str, str]:
        """The new name of each renamed place, by its old name."""
        return {old_name: new_name for old_name, new_name in self._new_place_names.items() if new_name}

    def _add_edit(self, edit: EntryEdit) -> None:
        kind = self._validate_target(edit)
        section_path = ("cameras", edit.camera, kind.section_key) if kind.is_in_camera else (kind.section_key,)
        saved_entries = get_entries(self._saved_site, kind, edit.camera)
        if edit.was is not None and edit.was not in saved_entries:
            if edit.name is None:
                return  # The entry to remove no longer exists.
            raise HttpError(f"{edit.was} was renamed or removed elsewhere", status=409, clash="gone")
        saved_values = saved_entries[edit.was] if edit.was is not None else {}
        changed_values = {
            field: value for field, value in edit.values.items() if field not in edit.seen or edit.seen[field] != value
        }
        if edit.kind == "camera" and edit.was is not None:
            self._check_camera_edit(edit, changed_values)
        _check_for_conflict(edit, saved_values, changed_values)
        if edit.name is not None and edit.name != edit.was:
            self._validate_new_name(edit, saved_entries)
        if edit.was is not None and edit.name != edit.was:
            self._changes[(*section_path, RenameKey(edit.was))] = edit.name
            self._record_new_place_names(edit, kind)
        if edit.name is not None:
            self._set_values((*section_path, edit.name), edit, _validate_values(kind, saved_values, changed_values))

    def _validate_target(self, edit: EntryEdit) -> EntryKind:
        """Check the `kind`, `camera`, `was` and `name` that identify the entry of `edit`, and return its kind."""
        kind = ENTRY_KINDS.get(edit.kind)
        if not kind:
            raise HttpError(f"kind {edit.kind!r} is unknown", f"use one of {', '.join(ENTRY_KINDS)}", field="kind")
        if kind.is_in_camera != (edit.camera is not None):
            raise HttpError(
                f"camera is {edit.camera!r} in an edit of kind {edit.kind}",
                "give camera for a zone, mask or line, and omit it for any other kind",
            )
        if edit.was is None and edit.name is None:
            raise HttpError("an edit has neither was nor name", "give at least one of them")
        if edit.camera is None:
            return kind
        if edit.camera not in self._saved_site.cameras:
            raise HttpError(f"the camera {edit.camera} was renamed or removed elsewhere", status=409)
        if any(other.kind == "camera" and other.was == edit.camera != other.name for other in self._edits):
            raise HttpError(
                f"camera {edit.camera} is renamed or removed in the same request as an edit of its {edit.kind}",
                "send these edits in separate requests",
            )
        return kind

    def _check_camera_edit(self, edit: EntryEdit, changed_values: dict[str, Any]) -> None:
        """Raise `HttpError` if `edit` would discard a source that it has not seen, or change an overridden field."""
        assert edit.was is not None
        camera = self._saved_site.cameras[edit.was]
        source_id = compute_source_id(camera)
        if ("source" in changed_values or edit.name is None) and edit.seen.get("source_id", source_id) != source_id:
            raise HttpError(f"the address or login of {edit.was} was changed elsewhere", status=409, clash="changed")
        # A field is overridden if an option replaces the marker value.
        marker = object()
        probe_camera = camera.model_copy(update=dict.fromkeys(changed_values.keys() & _OPTION_FIELDS, marker))
        probe_site = self._apply_overrides(self._saved_site.model_copy(update={"cameras": {edit.was: probe_camera}}))
        for field in sorted(changed_values.keys() & _OPTION_FIELDS):
            value = getattr(probe_site.cameras[edit.was], field)
            if value is not marker:
                raise HttpError(
                    f"the option --{field.replace('_', '-')} {value:g} overrides this value",
                    "restart without that option to change it",
                    status=409,
                    field=field,
                )

    def _validate_new_name(self, edit: EntryEdit, saved_entries: dict[str, Any]) -> None:
        try:
            TypeAdapter(EntryName).validate_python(edit.name)
        except ValidationError as error:
            raise HttpError(_get_validation_message(error), field="name") from None
        section_edits = [other for other in self._edits if (other.kind, other.camera) == (edit.kind, edit.camera)]
        unedited_names = saved_entries.keys() - {other.was for other in section_edits}
        final_names = [*unedited_names, *(other.name for other in section_edits)]
        if final_names.count(edit.name) > 1:
            raise HttpError(
                f"the {edit.kind} name {edit.name} is already in use", "choose another name", status=409, field="name"
            )

    def _record_new_place_names(self, edit: EntryEdit, kind: EntryKind) -> None:
        """Record the places that `edit` renames or removes, including the zones and lines of a camera."""
        assert edit.was is not None
        if edit.kind == "camera" and edit.name is None and len(self._saved_site.cameras) == 1:
            raise HttpError(f"{edit.was} is the only camera, and a site needs a camera", "add another first")
        if not kind.is_place:
            return
        if edit.camera:
            new_place = edit.name and format_place(edit.camera, edit.name)
            self._new_place_names[format_place(edit.camera, edit.was)] = new_place
            return
        self._new_place_names[edit.was] = edit.name
        if edit.kind == "camera":
            nested_kinds = [other for other in ENTRY_KINDS.values() if other.is_in_camera and other.is_place]
            for nested_kind in nested_kinds:
                for name in get_entries(self._saved_site, nested_kind, edit.was):
                    self._new_place_names[format_place(edit.was, name)] = edit.name and format_place(edit.name, name)

    def _set_values(self, entry_path: tuple[Any, ...], edit: EntryEdit, values: dict[str, Any]) -> None:
        if edit.kind == "camera" and values.get("source") == DEMO_SOURCE:
            values = values | {"loop": True}  # The site would otherwise end with the clip.
        if edit.kind == "group":
            if values:
                self._changes[entry_path] = values["members"]
        elif edit.was is None:
            self._changes[entry_path] = {field: value for field, value in values.items() if value is not None}
        else:
            if "rotate" in values:
                geometry = rotate_camera_geometry(self._saved_site.cameras[edit.was], int(values["rotate"] or 0))
                self._changes |= {(*entry_path, *key_path): value for key_path, value in geometry.items()}
            self._changes |= {(*entry_path, field): value for field, value in values.items()}

    def _update_place_references(self) -> Iterator[str]:
        """Update the groups, occupancies and alarms that refer to a renamed or removed place.

        Yields:
            A description of each side effect of a removal.
        """
        for name, members in self._saved_site.groups.items():
            yield from self._update_members("group", "groups", name, members)
        for name, occupancy in self._saved_site.occupancy.items():
            yield from self._update_members("occupancy", "occupancy", name, occupancy.lines, ("lines",))
        for name, alarm in self._saved_site.alarms.items():
            new_name = self._changes.get(("alarms", RenameKey(name)), name)
            if alarm.watch not in self._new_place_names or new_name is None:
                continue
            if self._is_field_edited("alarm", name, "watch"):
                continue
            if new_place := self._new_place_names[alarm.watch]:
                self._changes["alarms", new_name, "watch"] = new_place
            else:
                self._changes["alarms", RenameKey(name)] = None
                yield f"the alarm {name} would be removed"

    def _update_members(
        self, kind_name: str, section_key: str, name: str, members: list[str], members_path: tuple[str, ...] = ()
    ) -> Iterator[str]:
        """Update the `members` of the group or occupancy `name`, which its entry stores at `members_path`."""
        new_name = self._changes.get((section_key, RenameKey(name)), name)
        new_members = [place for member in members if (place := self._new_place_names.get(member, member))]
        if new_members == members or new_name is None or self._is_field_edited(kind_name, name, "members"):
            return
        if not new_members:
            self._changes[section_key, RenameKey(name)] = None
            self._new_place_names[name] = None
            yield f"the {kind_name} {name} would be removed"
            return
        self._changes[(section_key, new_name, *members_path)] = new_members
        if removed_members := [member for member in members if not self._new_place_names.get(member, member)]:
            yield f"the {kind_name} {name} would lose {', '.join(removed_members)}"

    def _update_notified_alarms(self) -> None:
        """Update the notification targets that select a renamed or removed alarm."""
        for target_name, target in self._saved_site.outputs.notify.items():
            names = target.alarms or []
            new_names = [self._changes.get(("alarms", RenameKey(name)), name) for name in names]
            if new_names != names:
                # An empty list is saved as such, because a target without the key receives every alarm.
                self._changes["outputs", "notify", target_name, "alarms"] = [name for name in new_names if name]

    def _is_field_edited(self, kind_name: str, name: str, field: str) -> bool:
        entry_edits = [edit for edit in self._edits if (edit.kind, edit.was) == (kind_name, name)]
        return any(field in edit.values and edit.values[field] != edit.seen.get(field) for edit in entry_edits)


def _merge_replacements(saved_site: SiteConfig, edits: Sequence[EntryEdit]) -> dict[int, EntryEdit]:
    """Return `edits` by index, with the removal and addition of a shape of one name merged into a change of it.

    A redrawn zone or line thereby keeps its alarms, group memberships, history and comments.
    """
    merged_edits = dict(enumerate(edits))
    removal_indices = {
        (edit.kind, edit.camera, edit.was): index for index, edit in enumerate(edits) if edit.name is None and edit.was
    }
    for index, edit in enumerate(edits):
        kind = ENTRY_KINDS.get(edit.kind)
        key = (edit.kind, edit.camera, edit.name or "")
        if edit.was or key not in removal_indices or not kind or not kind.is_in_camera:
            continue
        if edit.camera in saved_site.cameras and edit.name in get_entries(saved_site, kind, edit.camera):
            removal = merged_edits.pop(removal_indices.pop(key))
            values = dict.fromkeys(kind.fields) | edit.values
            merged_edits[index] = removal.model_copy(update={"name": edit.name, "values": values})
    return merged_edits


def _check_for_conflict(edit: EntryEdit, saved_values: dict[str, Any], changed_values: dict[str, Any]) -> None:
    """Raise `HttpError` if a field that `edit` changes or removes has been given another value concurrently."""
    affected_fields = saved_values.keys() if edit.name is None else changed_values.keys()
    for field in edit.seen.keys() & saved_values.keys() & affected_fields:
        base_value = edit.seen[field]
        if saved_values[field] not in (base_value, changed_values.get(field, base_value)):
            raise HttpError(f"{edit.was} was changed elsewhere", status=409, clash="changed")


def _validate_values(kind: EntryKind, saved_values: dict[str, Any], changed_values: dict[str, Any]) -> dict[str, Any]:
    """Return `changed_values` as they are to be saved, with `user` and `password` merged into `source`.

    An `HttpError` names the invalid `field` in its details, so that the page can show the message there.
    """
    values = dict(changed_values)
    credentials = [str(values.pop(field, None) or "") for field in _CREDENTIAL_FIELDS] if "source" in values else []
    if unknown_fields := values.keys() - set(kind.fields):
        field = min(unknown_fields)
        remedy = "give it with a source" if field in _CREDENTIAL_FIELDS else f"use one of {', '.join(kind.fields)}"
        raise HttpError(f"the field {field} cannot be set", remedy, field=field)
    if "source" in values:
        try:
            values["source"] = build_camera_source(str(values["source"]), *credentials)
        except UserError as error:
            raise HttpError(error.message, field="source") from None
    # The saved source is redacted and may not parse, so a valid placeholder replaces it for validation.
    placeholder = {"source": "0"} if "source" in saved_values else {}
    try:
        kind.schema.model_validate(saved_values | placeholder | values)
    except ValidationError as error:
        raise HttpError(_get_validation_message(error), field=next(iter(error.errors()[0]["loc"]), None)) from None
    return values


def _get_validation_message(error: ValidationError) -> str:
    return replace_keys_with_labels(error.errors()[0]["msg"].removeprefix("Value error, "))
