"""The base class of the files in a site's state directory."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from runtime.outputs.background_writer import BackgroundWriter, quarantine_file

ContentT = TypeVar("ContentT")


class StateFile(BackgroundWriter):
    """A file that is read at the start and rewritten in the background. No file system error stops the site.

    `path` may be reassigned at any time.
    """

    def __init__(self, name: str, path: Path) -> None:
        super().__init__(name)
        self.path = path
        self._quarantine_reasons: dict[Path, str] = {}

    def read_content(self, path: Path, parse: Callable[[bytes], ContentT]) -> ContentT | None:
        """Return the parsed file, or None if it is missing, is unreadable or makes `parse` raise `ValueError`."""
        try:
            return parse(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError:
            self._quarantine_reasons[path] = "unreadable"
        except ValueError:
            self._quarantine_reasons[path] = "damaged"
        return None

    def quarantine_invalid_file(self, path: Path) -> None:
        """Rename `path` if `read_content` rejected it. Call this before each write, so that it is never overwritten."""
        if path in self._quarantine_reasons and path.exists():
            self.quarantine_messages.append(quarantine_file(path, reason=self._quarantine_reasons[path]))
        self._quarantine_reasons.pop(path, None)
