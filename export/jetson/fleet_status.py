"""The release and health of each board of a fleet, read over SSH without root."""

import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from export.jetson.layout import CURRENT_LINK, MANIFEST_FILE, SERVICE_UNIT
from export.jetson.remote import SshClient
from runtime.benchmark.table import format_table
from runtime.common.cli import format_error
from runtime.common.errors import UserError
from runtime.common.release import SHORT_DIGEST_LENGTH

_MAX_CONCURRENT_QUERIES = 32
_MANIFEST_PATH = CURRENT_LINK / MANIFEST_FILE
# Each output line is NAME=value. The service reports its health to systemd as StatusText.
_STATUS_SCRIPT = f"""exec 2>&1
[ -e {_MANIFEST_PATH} ] || exit 0
printf 'Manifest=%s\\n' "$(tr -d '\\n' <{_MANIFEST_PATH})"
systemctl show {SERVICE_UNIT} --property=ActiveState,SubState,StatusText,NRestarts"""


@dataclass(frozen=True)
class BoardStatus:
    """The state of one board. A field is None if it is unknown.

    Attributes:
        host: The SSH destination.
        health: "ok", or else a description of what is failing.
        release: The installed release.
        model: The file name and shortened digest of the release's default model.
        restart_count: The number of automatic restarts of the service since it was last started.
    """

    host: str
    health: str
    release: str | None = None
    model: str | None = None
    restart_count: int | None = None

    @property
    def is_healthy(self) -> bool:
        return self.health == "ok"


def query_fleet_status(hosts: Iterable[str], ssh_config: Path | None = None) -> list[BoardStatus]:
    """Return the status of each of `hosts`, in order. The health of an unreachable board states the error."""
    clients = [SshClient(host, ssh_config) for host in hosts]
    with ThreadPoolExecutor(_MAX_CONCURRENT_QUERIES) as pool:
        return list(pool.map(_query_board_status, clients))


def format_status_table(statuses: Sequence[BoardStatus]) -> str:
    """Return a text table with a row for each of `statuses`, followed by the number of healthy boards."""
    rows = [
        {
            "Board": status.host,
            "Release": status.release,
            "Model": status.model,
            "Restarts": status.restart_count,
            "Health": status.health,
        }
        for status in statuses
    ]
    healthy_count = sum(status.is_healthy for status in statuses)
    return f"{format_table(rows)}\nHealthy boards: {healthy_count} of {len(statuses)}"


def parse_board_status(host: str, output_lines: Iterable[str]) -> BoardStatus:
    """Return the status of `host` from the `output_lines` of `_STATUS_SCRIPT`, ignoring any login banner."""
    properties = dict(line.split("=", 1) for line in output_lines if "=" in line)
    if "Manifest" not in properties:
        return BoardStatus(host, "l2hcount is not installed")
    try:
        # `BundleManifest` is not used, because the manifest of another release may have other keys.
        manifest = json.loads(properties["Manifest"])
        release = manifest["release"]
        model_name = manifest["model_name"] or Path(manifest["model"]).name
        model = f"{model_name} {manifest['model_digest'][:SHORT_DIGEST_LENGTH]}"
    except (ValueError, KeyError):
        return BoardStatus(host, f"{_MANIFEST_PATH} is corrupt; uninstall and deploy again")
    if properties["ActiveState"] == "active":
        health = properties["StatusText"] or "unknown: the service runs, but its release reports no health"
    else:
        health = f"not counting: the service is {properties['ActiveState']} ({properties['SubState']})"
    return BoardStatus(host, health, release, model, int(properties["NRestarts"]))


def _query_board_status(client: SshClient) -> BoardStatus:
    try:
        return parse_board_status(client.host, client.run_script(_STATUS_SCRIPT))
    except (UserError, OSError) as error:
        return BoardStatus(client.host, f"unknown: {format_error(error)}")
