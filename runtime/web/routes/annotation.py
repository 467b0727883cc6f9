"""The routes that annotate a camera's frames, report its count error and replace its model."""

import asyncio
import base64
import secrets
import tempfile
from datetime import datetime, timezone
from pathlib import Path

import cv2
from aiohttp import web
from pydantic import BaseModel, Field

from runtime.common.quality_flags import serialize_flags
from runtime.common.resize import downscale_frame, fit_inside
from runtime.config.values import NormalizedPoint
from runtime.counting.localization import find_heads
from runtime.pipeline.observation import PreviewFrame
from runtime.state.records import round_optional
from runtime.storage.annotations import AnnotationLimitError, AnnotationStore, PendingAnnotation
from runtime.storage.uploaded_models import delete_model_if_unused, store_model
from runtime.web.auth import get_request_origin
from runtime.web.camera_identity import compute_source_id, find_camera_name
from runtime.web.errors import HttpError
from runtime.web.rate_limiter import RateLimiter
from runtime.web.request_body import read_file_body, read_json_body
from runtime.web.routes.context import RouteContext

MAX_MODEL_BYTES = 64_000_000
_MAX_TRANSFERS_PER_MINUTE = 6
_MAX_FRAMES_PER_MINUTE = 60
_MAX_PENDING_ANNOTATIONS = 8
_MAX_HEADS_PER_FRAME = 30_000
_MAX_FRAME_SIZE_WH = (2560, 2560)
_JPEG_QUALITY = 95
_DOWNLOAD_CHUNK_BYTES = 2**20


class _SaveAnnotationRequest(BaseModel):
    id: str
    heads: list[NormalizedPoint] = Field(max_length=_MAX_HEADS_PER_FRAME)


class AnnotationRoutes:
    """Handles /api/freeze, /api/checks, /api/checks.zip and /api/model."""

    def __init__(self, context: RouteContext) -> None:
        self._context = context
        self._pending_annotations: dict[str, PendingAnnotation] = {}
        self._frame_rate_limiter = RateLimiter(_MAX_FRAMES_PER_MINUTE, "frames")
        self._transfer_rate_limiter = RateLimiter(_MAX_TRANSFERS_PER_MINUTE, "model uploads and frame downloads")
        self._upload_lock = asyncio.Lock()

    def register_routes(self, app: web.Application) -> None:
        app.add_routes(
            [
                web.post("/api/freeze", self._freeze_frame),
                web.post("/api/checks", self._save_annotation),
                web.get("/api/checks", self._get_error_summary, allow_head=False),
                web.delete("/api/checks", self._delete_annotations),
                web.get("/api/checks.zip", self._download_annotations, allow_head=False),
                web.put("/api/model", self._upload_model),
                web.delete("/api/model", self._reset_model),
            ]
        )

    async def _freeze_frame(self, request: web.Request) -> web.Response:
        """Return the camera's latest frame with its detected heads, and retain the frame for annotation."""
        camera = self._parse_camera(request)
        snapshot = self._context.snapshot_provider()
        preview = snapshot.cameras[camera].preview_frame
        if not self._context.config.pictures:
            raise HttpError("outputs.web.pictures is false", "set it to true to check a camera")
        if not preview or not preview.result or snapshot.readings[camera].count is None:
            raise HttpError(f"camera {camera} has no current count", "try again when it is counting", status=409)
        self._frame_rate_limiter.admit_request()
        jpeg, size_wh, heads = await asyncio.to_thread(_encode_frame_with_heads, preview)
        annotation = PendingAnnotation(
            camera=camera,
            camera_config=snapshot.site.cameras[camera],
            model_name=self._get_model_name(camera),
            capture_time=datetime.now(timezone.utc),
            jpeg=jpeg,
            size_wh=size_wh,
            count=preview.result.count,
        )
        return web.json_response(
            {
                "id": self._add_pending_annotation(annotation),
                "interval": preview.result.interval,
                **serialize_flags(snapshot.readings[camera].quality_flags),
                "size": size_wh,
                "jpeg": base64.b64encode(jpeg).decode(),
                "count": round_optional(annotation.count),
                "heads": heads,
            }
        )

    async def _save_annotation(self, request: web.Request) -> web.Response:
        self._frame_rate_limiter.admit_request()
        body = await read_json_body(request, _SaveAnnotationRequest)
        annotation = self._pending_annotations.get(body.id)
        if not annotation:
            raise HttpError("the frame's id is unknown or has expired", "freeze a new frame", status=404)
        camera = find_camera_name(self._context.site, annotation.camera, compute_source_id(annotation.camera_config))
        try:
            await asyncio.to_thread(self._get_store(camera).add_frame, annotation, body.heads)
        except AnnotationLimitError as error:
            raise HttpError(error.message, status=409) from None
        return web.json_response({"camera": camera})

    async def _get_error_summary(self, request: web.Request) -> web.Response:
        camera = self._parse_camera(request)
        model_name = self._get_model_name(camera)
        has_own_model = self._context.site.cameras[camera].model is not None
        summary = await asyncio.to_thread(self._get_store(camera).summarize_errors, model_name)
        return web.json_response(summary | {"model": model_name, "own_model": has_own_model})

    async def _delete_annotations(self, request: web.Request) -> web.Response:
        """Delete the camera's frame with the id `frame`, or all its frames if that parameter is absent."""
        camera, frame_id = self._parse_camera(request), request.query.get("frame")
        await asyncio.to_thread(self._delete_frames, camera, frame_id, get_request_origin(request))
        return web.json_response({})

    async def _download_annotations(self, request: web.Request) -> web.StreamResponse:
        camera = self._parse_camera(request)
        store = self._get_store(camera)
        connection_limiter = self._context.connection_limiter
        self._transfer_rate_limiter.admit_request()
        if not await asyncio.to_thread(store.count_frames):
            raise HttpError(f"camera {camera} has no checked frames", "check one first", status=404)
        response = web.StreamResponse(headers={"Content-Type": "application/zip"})
        with tempfile.TemporaryFile() as archive:
            await connection_limiter.await_with_keepalive(request, asyncio.to_thread(store.write_zip, archive))
            archive.seek(0)
            await response.prepare(request)
            while chunk := archive.read(_DOWNLOAD_CHUNK_BYTES):
                connection_limiter.reset_timeout(request.protocol)
                await response.write(chunk)
        return response

    async def _upload_model(self, request: web.Request) -> web.Response:
        camera = self._parse_camera(request)
        connection_limiter = self._context.connection_limiter
        if self._upload_lock.locked():
            raise HttpError(
                "another model upload is in progress", "try again when it has finished", status=429, retry_after_s=5
            )
        self._transfer_rate_limiter.admit_request()
        async with self._upload_lock:
            content = await read_file_body(request, MAX_MODEL_BYTES, connection_limiter)
            install_task = asyncio.to_thread(self._install_model, camera, content, get_request_origin(request))
            await connection_limiter.await_with_keepalive(request, install_task)
        return web.json_response({})

    async def _reset_model(self, request: web.Request) -> web.Response:
        camera = self._parse_camera(request)
        reset_task = asyncio.to_thread(self._set_camera_model, camera, None, get_request_origin(request))
        await self._context.connection_limiter.await_with_keepalive(request, reset_task)
        return web.json_response({})

    def _parse_camera(self, request: web.Request) -> str:
        """Return the `camera` query parameter, after checking that the camera and a site file exist."""
        if not self._context.controller.editable:
            raise HttpError("checked frames and uploaded models require a site file", "start with --config")
        camera = request.query.get("camera", "")
        self._context.site.require_camera(camera)
        return camera

    def _get_store(self, camera: str) -> AnnotationStore:
        return AnnotationStore(self._context.base_directory, camera)

    def _get_model_name(self, camera: str) -> str:
        return self._context.site.get_model_path(self._context.base_directory, camera).name

    def _add_pending_annotation(self, annotation: PendingAnnotation) -> str:
        """Retain `annotation` and return its new id. The oldest is discarded at `_MAX_PENDING_ANNOTATIONS`."""
        if len(self._pending_annotations) >= _MAX_PENDING_ANNOTATIONS:
            del self._pending_annotations[next(iter(self._pending_annotations))]
        annotation_id = secrets.token_hex(8)
        self._pending_annotations[annotation_id] = annotation
        return annotation_id

    def _delete_frames(self, camera: str, frame_id: str | None, origin: str) -> None:
        """Delete the frame `frame_id` of `camera`, or all its frames for None, and record that in the audit trail."""
        store = self._get_store(camera)
        frame_count = store.count_frames()
        if frame_id is None:
            store.delete_frames()
        else:
            store.delete_frame(frame_id)
        if deleted_count := frame_count - store.count_frames():
            verb = "was" if deleted_count == 1 else "were"
            description = f"{deleted_count} of the checked frames of {camera} {verb} deleted"
            self._context.controller.record_action("frames deleted", description, origin)

    def _install_model(self, camera: str, content: bytes, origin: str) -> None:
        self._set_camera_model(camera, store_model(self._context.base_directory, content), origin)

    def _set_camera_model(self, camera: str, model_path: Path | None, origin: str) -> None:
        """Assign `model_path` to `camera`, or the site's model if it is None, and delete any unused upload."""
        context = self._context
        previous_path = context.site.cameras[camera].model
        setting = model_path.as_posix() if model_path else None
        try:
            context.controller.edit(lambda saved_site: {("cameras", camera, "model"): setting}, origin)
        finally:
            for path in (previous_path, model_path):
                delete_model_if_unused(context.base_directory, context.site, path)


def _encode_frame_with_heads(preview: PreviewFrame) -> tuple[bytes, tuple[int, int], list[list[float]]]:
    """Return the frame of `preview` as a JPEG, its size in pixels, and its heads as fractions of that size."""
    assert preview.result
    frame = preview.captured_frame.frame
    size_wh = fit_inside(frame.shape[1::-1], _MAX_FRAME_SIZE_WH)
    _, jpeg = cv2.imencode(".jpg", downscale_frame(frame, size_wh), [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
    heads = find_heads(preview.result.density, preview.result.extent_wh, size_wh).astype(float) / size_wh
    return jpeg.tobytes(), size_wh, heads.clip(0, 1).round(5).tolist()
