"""Authorization of requests, security headers and JSON error responses.

No cookies are used, so a browser never adds the token to a request from another web site.
"""

import hmac
import logging
from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from runtime.common.cli import format_error
from runtime.common.errors import UserError
from runtime.config.outputs import is_loopback
from runtime.web.errors import HttpError

logger = logging.getLogger(__name__)

_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_READ_ONLY_POST_PATHS = {"/api/count"}
_EDIT_TOKEN_PATHS = {"/api/settings", "/api/checks", "/api/checks.zip"}


async def add_security_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_SECURITY_HEADERS)


def create_auth_middleware(token: str | None, view_token: str | None, public_paths: Collection[str]) -> Middleware:
    """Return a middleware that authorizes each request and converts errors to JSON responses.

    Args:
        token: The bearer token that grants every right. Without one, only same-origin requests to a loopback host
            name are allowed.
        view_token: The bearer token that grants read-only access.
        public_paths: The paths that need no token. They must reveal nothing about the site.
    """

    @web.middleware
    async def authorize_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        is_public = request.path in public_paths
        try:
            if not token:
                _require_loopback_host(request)
                if not is_public:
                    _require_same_origin(request)
            elif not is_public and not _has_bearer_token(request, token):
                _require_view_access(request, view_token)
            _require_identity_encoding(request)
            return await handler(request)
        except HttpError as error:
            headers = {"Retry-After": str(error.retry_after_s)} if error.retry_after_s else None
            return web.json_response({"error": str(error)} | error.details, status=error.status, headers=headers)
        except UserError as error:
            return web.json_response({"error": str(error)}, status=400)
        except web.HTTPClientError as error:
            return web.json_response({"error": error.reason.lower()}, status=error.status)
        except Exception as error:
            if not request.transport or request.writer.output_size:
                raise  # The client has disconnected, or has already received part of a response.
            return _create_failure_response(request, error)

    return authorize_request


def has_view_token(request: web.Request, view_token: str | None) -> bool:
    return view_token is not None and _has_bearer_token(request, view_token)


def get_request_origin(request: web.Request) -> str:
    """Return the origin of `request` for the audit trail, such as "page (192.0.2.5)".

    The address is the peer's. X-Forwarded-For is ignored, because any client can set it.
    """
    client = "page" if request.headers.get("X-Requested-With") == "page" else "API"
    return f"{client} ({request.remote})"


def _create_failure_response(request: web.Request, error: Exception) -> web.Response:
    """Return the JSON response for an `error` that no handler converted to a `UserError`."""
    if isinstance(error, OSError):
        user_error = UserError(format_error(error), "check the device's free disk space and file permissions")
        return web.json_response({"error": str(user_error)}, status=400)
    logger.error("%s %s failed", request.method, request.path, exc_info=error)
    return web.json_response({"error": f"internal error ({type(error).__name__}); see the device's log"}, status=500)


def _require_identity_encoding(request: web.Request) -> None:
    encoding = request.headers.get("Content-Encoding", "identity")
    if encoding.lower() != "identity":
        raise HttpError(f"Content-Encoding {encoding!r} is not supported", "send the body uncompressed", status=415)


def _has_bearer_token(request: web.Request, token: str) -> bool:
    authorization = request.headers.get("Authorization", "").encode(errors="replace")
    return hmac.compare_digest(authorization, f"Bearer {token}".encode())


def _require_view_access(request: web.Request, view_token: str | None) -> None:
    if not has_view_token(request, view_token):
        raise HttpError("the token is missing or invalid", "send the header Authorization: Bearer TOKEN", status=401)
    is_read_only = request.method in ("GET", "HEAD") or request.path in _READ_ONLY_POST_PATHS
    if not is_read_only or request.path in _EDIT_TOKEN_PATHS:
        raise HttpError(
            f"view_token does not allow {request.method} {request.path}", "use the token that may edit", status=403
        )


def _require_loopback_host(request: web.Request) -> None:
    """Prevent DNS rebinding, in which another web site resolves its own name to 127.0.0.1 to become same-origin."""
    host = request.host.lower()
    host_name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if not is_loopback(host_name):
        raise HttpError(
            f"Host {host_name!r} is not allowed without a token", "use localhost or 127.0.0.1, or set token", status=403
        )


def _require_same_origin(request: web.Request) -> None:
    expected_origin = f"http://{request.host.lower()}"
    origin = request.headers.get("Origin", expected_origin).lower()
    fetch_site = request.headers.get("Sec-Fetch-Site", "none")
    if origin != expected_origin or fetch_site not in ("same-origin", "none"):
        raise HttpError("cross-origin requests are not allowed", f"open the page at {expected_origin}", status=403)
