"""The interface through which the HTTP API changes a running site. All reads go through snapshots instead."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from runtime.common.types import ModelIdentity
from runtime.config.editing import SiteChanges
from runtime.config.site import SiteConfig
from runtime.outputs.base import Output


class SiteController(Protocol):
    """Applies changes to a running site.

    Each method blocks until its change has taken effect, so call it through `asyncio.to_thread`. The audit trail
    records each change with its `origin`.
    """

    @property
    def editable(self) -> bool:
        """Whether the site has a file that changes can be saved to."""

    @property
    def outputs(self) -> Sequence[Output]:
        """The running outputs."""

    def get_camera_models(self) -> Mapping[str, ModelIdentity]:
        """Return the model that counts each camera. This does not block."""

    def apply_overrides(self, site: SiteConfig, /) -> SiteConfig:
        """Return the saved settings `site` with the command-line options applied."""

    def edit(self, compute_changes: Callable[[SiteConfig], SiteChanges], /, origin: str) -> None:
        """Call `compute_changes` with the saved settings, then save and apply either all of its changes or none."""

    def accept_view(self, camera: str, origin: str) -> None:
        """Make the current view of `camera` its reference view."""

    def acknowledge_alarm(self, name: str, origin: str) -> None:
        """Acknowledge the alarm `name`, or raise `UserError` if it is not raised."""

    def set_occupancy_count(self, place: str, count: int, origin: str) -> None:
        """Restart the occupancy `place` with `count` people inside."""

    def record_action(self, state: str, description: str, origin: str) -> None:
        """Add an event with `state` to the audit trail."""
