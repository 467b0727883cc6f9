"""The error that a request handler raises to send an error response."""

from typing import Any

from runtime.common.errors import UserError


class HttpError(UserError):
    """A user error that is sent as a JSON response with the HTTP code `status`.

    A nonzero `retry_after_s` sets the Retry-After header. `details` are added to the response body beside `error`.
    """

    def __init__(
        self, cause: str, remedy: str | None = None, *, status: int = 400, retry_after_s: int = 0, **details: Any
    ) -> None:
        super().__init__(cause, remedy)
        self.status = status
        self.retry_after_s = retry_after_s
        self.details = details
