"""The result of checking one frame against its camera's reference view."""

from dataclasses import dataclass

from runtime.common.quality_flags import QualityFlag


@dataclass(frozen=True)
class ViewCheckResult:
    """States whether a frame can be counted, and whether its count is reliable."""

    obscured_reason: str | None = None
    """The cause and remedy if the frame must not be counted."""
    quality_flags: tuple[QualityFlag, ...] = ()
    """The reasons why the count may be too low, or may cover a different area."""
    can_accept_view: bool = False
    """Whether `ViewChecker.accept_view` would clear the fault."""

    @property
    def is_trusted(self) -> bool:
        """Whether the frame has no fault. Only the count of such a frame may clear an alarm."""
        return not self.obscured_reason and not self.quality_flags
