"""The route that counts the people in an uploaded image."""

import asyncio
import io
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

from aiohttp import web

from runtime.common.images import read_image, read_image_size
from runtime.common.quality_flags import serialize_flags
from runtime.common.rounding import format_rounded_count
from runtime.counting.counter import Counter
from runtime.state.records import round_optional
from runtime.web.errors import HttpError
from runtime.web.rate_limiter import RateLimiter
from runtime.web.request_body import read_file_body
from runtime.web.routes.context import RouteContext

MAX_IMAGE_BYTES = 20_000_000
MAX_IMAGE_PIXELS = 25_000_000
MAX_IMAGES_PER_MINUTE = 60
MAX_CONCURRENT_IMAGES = 4
_THREAD_NICENESS = 10


class _UploadedImageBuffer(io.BytesIO):
    """An in-memory file that has a readable name in the image reader's error messages."""

    def __str__(self) -> str:
        return "the uploaded image"


class CountRoutes:
    """Handles /api/count with its own counter and thread, so that no camera's frame waits for an uploaded image."""

    def __init__(self, context: RouteContext) -> None:
        self._context = context
        self._rate_limiter = RateLimiter(MAX_IMAGES_PER_MINUTE, "images")
        self._request_semaphore = asyncio.Semaphore(MAX_CONCURRENT_IMAGES)
        self._executor = ThreadPoolExecutor(1, "uploaded images", initializer=_lower_thread_priority)
        self._counter: Counter | None = None
        self._counter_settings: tuple[Path, int | None] | None = None

    def register_routes(self, app: web.Application) -> None:
        app.add_routes([web.post("/api/count", self._handle_count_request)])
        app.on_cleanup.append(self._shut_down_executor)

    async def _handle_count_request(self, request: web.Request) -> web.Response:
        site = self._context.site
        connection_limiter = self._context.connection_limiter
        if self._request_semaphore.locked():
            raise HttpError(
                f"the limit of {MAX_CONCURRENT_IMAGES} concurrent images has been reached",
                "send them one at a time",
                status=429,
                retry_after_s=1,
            )
        self._rate_limiter.admit_request()
        async with self._request_semaphore:
            content = await read_file_body(request, MAX_IMAGE_BYTES, connection_limiter)
            model_path = site.get_model_path(self._context.base_directory)
            future = asyncio.wrap_future(self._executor.submit(self._count_image, content, model_path, site.max_side))
            return web.json_response(await connection_limiter.await_with_keepalive(request, future))

    def _count_image(self, content: bytes, model_path: Path, max_side_px: int | None) -> dict[str, Any]:
        width, height = read_image_size(cast(Path, _UploadedImageBuffer(content)))
        if width * height > MAX_IMAGE_PIXELS:
            raise HttpError(
                f"the image is {width}x{height}, which exceeds {MAX_IMAGE_PIXELS // 10**6} megapixels",
                "scale it down",
                status=413,
            )
        image = read_image(cast(Path, _UploadedImageBuffer(content)))
        result = self._load_counter(model_path, max_side_px).count(image)
        return {
            "count": round_optional(result.count),
            "interval": result.interval,
            "summary": format_rounded_count(result.count, result.interval),
            "heads": result.heads,
            **serialize_flags(result.quality_flags),
            "size": [width, height],
        }

    def _load_counter(self, model_path: Path, max_side_px: int | None) -> Counter:
        """Return the cached counter, replacing it if `model_path` or `max_side_px` has changed."""
        if self._counter is not None and self._counter_settings != (model_path, max_side_px):
            outdated_counter, self._counter = self._counter, None
            outdated_counter.close()
        if self._counter is None:
            self._counter = Counter(model_path, max_side=max_side_px, on_cpu=True, threads=1)
            self._counter_settings = (model_path, max_side_px)
        return self._counter

    async def _shut_down_executor(self, app: web.Application) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)


def _lower_thread_priority() -> None:
    if sys.platform == "linux":  # On other systems, the priority applies to the whole process.
        thread_id = threading.get_native_id()
        os.setpriority(os.PRIO_PROCESS, thread_id, max(_THREAD_NICENESS, os.getpriority(os.PRIO_PROCESS, thread_id)))
