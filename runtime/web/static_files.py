"""The routes for the page's HTML, CSS, JavaScript and icon."""

from pathlib import Path

from aiohttp import web

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
STATIC_FILES = {
    "/": _STATIC_DIRECTORY / "index.html",
    **{f"/{path.name}": path for path in _STATIC_DIRECTORY.iterdir() if path.suffix in _CONTENT_TYPES},
}
"""The file that is served at each URL path."""


def register_static_routes(app: web.Application) -> None:
    app.add_routes([web.get(url_path, _serve_static_file) for url_path in STATIC_FILES])


async def _serve_static_file(request: web.Request) -> web.Response:
    path = STATIC_FILES[request.path]
    return web.Response(body=path.read_bytes(), content_type=_CONTENT_TYPES[path.suffix], charset="utf-8")
