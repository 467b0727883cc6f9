"""Errors that the user can correct, each with a cause and a remedy as separate fields."""

from collections.abc import Sequence

from runtime.common.privacy import redact_passwords


class ErrorMessage(str):
    """The text "cause; remedy", which retains both fields while it is passed around as a status reason."""

    cause: str
    remedy: str

    def __new__(cls, cause: str, remedy: str = "") -> "ErrorMessage":
        message = super().__new__(cls, f"{cause}; {remedy}" if remedy else cause)
        message.cause, message.remedy = cause, remedy
        return message

    @classmethod
    def from_text(cls, text: str) -> "ErrorMessage":
        """Return `text` if it has the fields already. Any other string is a cause with no remedy."""
        return text if isinstance(text, ErrorMessage) else cls(text)


class UserError(Exception):
    """Invalid input or a missing dependency. It reads "cause; remedy", on one line and without passwords.

    A single argument is a cause with no remedy, unless it is an `ErrorMessage`, which supplies both fields.
    """

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        message = ErrorMessage.from_text(cause) if remedy is None else ErrorMessage(cause, remedy)
        self.cause, self.remedy = sanitize_message(message.cause), sanitize_message(message.remedy)
        super().__init__(str(self.message))

    @property
    def message(self) -> ErrorMessage:
        return ErrorMessage(self.cause, self.remedy)


class SettingsError(UserError, ValueError):
    """An invalid setting. It is also a ValueError, so that a pydantic validator can raise it.

    `origin` names the file or operation, and `key_path` is the setting's location in it. Both precede `detail` in
    the cause. `page_remedy` replaces `remedy` on the web page, whose labels differ from the file's keys.
    """

    def __init__(
        self,
        detail: str,
        remedy: str = "",
        *,
        origin: str = "",
        key_path: Sequence[str] = (),
        page_remedy: str | None = None,
    ) -> None:
        super().__init__(": ".join(filter(None, (origin, ".".join(key_path), detail))), remedy)
        self.detail, self.origin, self.key_path = sanitize_message(detail), origin, tuple(key_path)
        self.page_remedy = page_remedy or self.remedy


def sanitize_message(text: str) -> str:
    """Return `text` on one line, with passwords redacted."""
    return redact_passwords(" ".join(line.strip() for line in text.splitlines()))
