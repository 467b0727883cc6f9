"""The state file that preserves each camera's reference view across restarts.

Without it, a camera that is covered when the site restarts would be counted as an empty scene.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

from pydantic import TypeAdapter

from runtime.common.files import write_atomically
from runtime.site.state_file import StateFile
from runtime.state.snapshot import VIEWS_WRITER_NAME

_VIEWS_ADAPTER = TypeAdapter(dict[str, str])


class ReferenceViewFile(StateFile):
    """Loads `saved_views` from `path`, and rewrites the file whenever the reference views change.

    Call `attach_source` before `start`.
    """

    poll_interval_s = 1.0

    def __init__(self, path: Path) -> None:
        super().__init__(VIEWS_WRITER_NAME, path)
        self.saved_views: Mapping[str, str] = self.read_content(path, _VIEWS_ADAPTER.validate_json) or {}
        self._last_written: tuple[Path, Mapping[str, str]] = (path, self.saved_views)

    def attach_source(self, get_views: Callable[[], Mapping[str, str]]) -> None:
        """Set the function that returns the serialized reference views to save."""
        self._get_views = get_views

    def write_pending(self) -> None:
        path, views = self.path, self._get_views()
        self.quarantine_invalid_file(path)
        if (path, views) != self._last_written:
            write_atomically(path, _VIEWS_ADAPTER.dump_json(dict(views)))
            self._last_written = (path, views)
