"""Reading and validation of request bodies."""

from typing import TypeVar

from aiohttp import web
from pydantic import BaseModel, ValidationError

from runtime.web.connections import ConnectionLimiter
from runtime.web.errors import HttpError

_BodyT = TypeVar("_BodyT", bound=BaseModel)
_TIMEOUT_RESET_INTERVAL_BYTES = 2**18


async def read_json_body(request: web.Request, schema: type[_BodyT]) -> _BodyT:
    """Parse the body of `request` as `schema`. Errors omit the received value, because it may be a password."""
    try:
        return schema.model_validate_json(await request.read())
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "the request body"
        raise HttpError(
            f"{location} is invalid ({first_error['msg']})", f"send JSON with {', '.join(schema.model_fields)}"
        ) from None


async def read_file_body(request: web.Request, max_bytes: int, connection_limiter: ConnectionLimiter) -> bytes:
    """Read an uploaded file of at most `max_bytes`. The connection's timeout is reset while data keeps arriving."""
    if request.content_type.startswith("multipart/"):
        raise HttpError(
            f"Content-Type {request.content_type} is not supported",
            "send the file itself as the body, as curl --data-binary does",
            status=415,
        )
    content = bytearray()
    async for chunk in request.content.iter_any():
        previous_interval_index = len(content) // _TIMEOUT_RESET_INTERVAL_BYTES
        content += chunk
        if len(content) // _TIMEOUT_RESET_INTERVAL_BYTES > previous_interval_index:
            connection_limiter.reset_timeout(request.protocol)
        if max(len(content), request.content_length or 0) > max_bytes:
            raise HttpError(f"the file exceeds the limit of {max_bytes // 10**6} MB", "send a smaller one", status=413)
    return bytes(content)
