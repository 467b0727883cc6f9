"""The routes that read and change the site's settings."""

import asyncio

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field

from runtime.common.errors import SettingsError
from runtime.config.editing import SiteChanges
from runtime.config.ground import GroundConfig
from runtime.config.site import SiteConfig
from runtime.config.values import Polygon
from runtime.state.records import round_optional
from runtime.storage.annotations import AnnotationStore
from runtime.storage.uploaded_models import delete_model_if_unused
from runtime.web.auth import get_request_origin
from runtime.web.drawing_view import DrawingView, adapt_edits_to_view
from runtime.web.edits import EditPlan, EntryEdit
from runtime.web.error_labels import format_settings_error
from runtime.web.errors import HttpError
from runtime.web.rate_limiter import RateLimiter
from runtime.web.request_body import read_json_body
from runtime.web.routes.context import RouteContext
from runtime.web.settings_entries import serialize_settings

MAX_CHANGES_PER_MINUTE = 120
_MAX_EDITS_PER_REQUEST = 400
_MAX_POLYGON_COUNT = 64


class _EditSettingsRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")
    edits: list[EntryEdit] = Field(max_length=_MAX_EDITS_PER_REQUEST)
    view: DrawingView | None = None
    with_uses: bool = False
    with_rotation: bool = False


class _ComputeAreasRequest(BaseModel):
    ground: GroundConfig
    zones: list[Polygon] = Field(max_length=_MAX_POLYGON_COUNT)
    masks: list[Polygon] = Field([], max_length=_MAX_POLYGON_COUNT)


class SettingsRoutes:
    """Handles /api/settings and /api/areas."""

    def __init__(self, context: RouteContext) -> None:
        self._context = context
        self._rate_limiter = RateLimiter(MAX_CHANGES_PER_MINUTE, "changes")

    def register_routes(self, app: web.Application) -> None:
        app.add_routes(
            [
                web.get("/api/settings", self._get_settings, allow_head=False),
                web.patch("/api/settings", self._edit_settings),
                web.post("/api/areas", self._compute_areas),
            ]
        )

    async def _get_settings(self, request: web.Request) -> web.Response:
        return web.json_response(serialize_settings(self._context.site))

    async def _edit_settings(self, request: web.Request) -> web.Response:
        """Save and apply the requested edits, then update the stored data of renamed and removed entries."""
        self._rate_limiter.admit_request()
        context = self._context
        body = await read_json_body(request, _EditSettingsRequest)
        previous_model_paths = [camera.model for camera in context.site.cameras.values()]
        renamed_places: dict[str, str] = {}

        def compute_changes(saved_site: SiteConfig) -> SiteChanges:
            apply_overrides = context.controller.apply_overrides
            edits = body.edits
            if body.view:
                edits = adapt_edits_to_view(apply_overrides(saved_site), edits, body.view, body.with_rotation)
            plan = EditPlan(saved_site, edits, apply_overrides, remove_dependents=body.with_uses)
            renamed_places.update(plan.renamed_places)
            return plan.changes

        try:
            save_task = asyncio.to_thread(context.controller.edit, compute_changes, get_request_origin(request))
            await context.connection_limiter.await_with_keepalive(request, save_task)
        except SettingsError as error:
            raise HttpError(format_settings_error(error)) from None
        for model_path in previous_model_paths:
            delete_model_if_unused(context.base_directory, context.site, model_path)
        for edit in body.edits:
            if edit.kind == "camera" and edit.was and edit.name and edit.was != edit.name:
                destination = AnnotationStore(context.base_directory, edit.name)
                AnnotationStore(context.base_directory, edit.was).move_frames_to(destination)
        context.recent_buffer.rename_places(renamed_places)
        return web.json_response({})

    async def _compute_areas(self, request: web.Request) -> web.Response:
        """Return the floor area of each zone of an unsaved drawing, or null for one that reaches the horizon."""
        body = await read_json_body(request, _ComputeAreasRequest)
        areas_m2 = await asyncio.to_thread(
            lambda: [body.ground.compute_area_m2(zone, body.masks) for zone in body.zones]
        )
        return web.json_response({"areas_m2": [round_optional(area_m2) for area_m2 in areas_m2]})
