"""The health of a site, which /health and the service manager both report."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from runtime.state.snapshot import SiteSnapshot


@dataclass(frozen=True)
class HealthReport:
    """The state of each part of a site. The field names are the JSON keys of /health."""

    status: Literal["ok", "degraded", "stalled"]
    device: str
    cameras: dict[str, str]
    lines: dict[str, str]
    """The reason why each failing line misses crossings."""
    uncertainty: dict[str, str]
    outputs: dict[str, str]
    """The error message of each output, or "ok"."""
    site_file: str

    @classmethod
    def from_snapshot(cls, snapshot: SiteSnapshot, storage_errors: Mapping[str, str] | None = None) -> "HealthReport":
        """Return the health of `snapshot`. Each of `storage_errors` is reported as a failing output."""
        cameras: dict[str, str] = {name: snapshot.readings[name].status for name in snapshot.cameras}
        outputs = {name: output.error_message or "ok" for name, output in snapshot.outputs.items()}
        outputs |= storage_errors or {}
        line_errors = snapshot.get_line_errors()
        is_healthy = {*cameras.values(), *outputs.values()} == {"ok"} and not line_errors
        return cls(
            status="ok" if is_healthy else "stalled" if snapshot.is_stalled else "degraded",
            device=snapshot.site.device,
            cameras=cameras,
            lines=line_errors,
            uncertainty={
                place: reading.uncertainty.label for place, reading in snapshot.readings.items() if reading.uncertainty
            },
            outputs=outputs,
            site_file=snapshot.site_file_error or "ok",
        )

    def format_summary(self) -> str:
        """Return one line that is "ok", or else names each failing part. It omits the error messages."""
        problems = [f"camera {name} is {status}" for name, status in self.cameras.items() if status != "ok"]
        problems += [f"line {name} is not counted" for name in self.lines]
        problems += [f"output {name} is failing" for name, status in self.outputs.items() if status != "ok"]
        if self.site_file != "ok":
            problems.append("the saved site file is invalid")
        return " ".join("; ".join(problems).split()) or "ok"
