"""Install, upgrade, reconfigure or inspect Jetson boards over SSH, and print the result for each board."""

import argparse
import getpass
import json
import os
import sys
import tarfile
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from export.bundle import make_bundle
from export.jetson.fleet_status import format_status_table, query_fleet_status
from export.jetson.layout import BOARD_COMMAND_PATH, BUNDLE_DIRECTORY, INSTALLER_FILE, SITE_DIRECTORY
from export.jetson.remote import SshClient
from runtime.common.cli import CommandParser, format_error, run_command
from runtime.common.errors import UserError
from runtime.config.secrets_file import read_secrets

if TYPE_CHECKING:
    from export.jetson.inventory import BoardConfig

_MAX_CONCURRENT_BOARDS = 8
_PASSWORD_VARIABLE = "L2HCOUNT_SUDO_PASSWORD"


@dataclass(frozen=True)
class DeployOptions:
    """The options that apply to every board. Without `bundle_path`, a bundle is built for each JetPack and model."""

    action: Literal["install", "configure", "rollback", "uninstall"] = "install"
    bundle_path: Path | None = None
    allow_cpu: bool = False
    overwrite_site: bool = False
    ssh_config: Path | None = None
    keep_going: bool = False

    @property
    def stops_at_failure(self) -> bool:
        """Whether a failure skips the remaining boards. A rollback or an uninstall must reach all that it can."""
        return self.action in ("install", "configure") and not self.keep_going


@dataclass(frozen=True)
class DeployResult:
    """The result for one board. `message` is the installer's summary line, the error, or why it was skipped."""

    host: str
    outcome: Literal["ok", "FAILED", "skipped"]
    message: str


def deploy_boards(boards: "dict[str, BoardConfig]", options: DeployOptions) -> Iterator[DeployResult]:
    """Deploy to `boards`, and yield their results in order.

    The input files of all boards are validated before the first connection. If `options.stops_at_failure`, the boards
    are changed one at a time, so that a faulty release reaches only one. Otherwise they are changed concurrently.
    """
    jobs = [_create_job(host, board, options) for host, board in boards.items()]
    if options.bundle_path:
        _validate_bundle(options.bundle_path)
    runner = _DeployJobRunner(options)
    if not options.stops_at_failure:
        with ThreadPoolExecutor(_MAX_CONCURRENT_BOARDS) as pool:
            yield from pool.map(runner.run_job, jobs)
        return
    for index, job in enumerate(jobs):
        result = runner.run_job(job)
        yield result
        if result.outcome == "FAILED":
            reason = f"unchanged, because {result.host} failed; fix that and rerun, or add --keep-going"
            yield from (DeployResult(skipped.client.host, "skipped", reason) for skipped in jobs[index + 1 :])
            return


@dataclass(frozen=True)
class _DeployJob:
    """The command to run as root on a board, and the files to upload to its working directory."""

    client: SshClient
    model_path: Path | None
    command: list[str]
    files: dict[str, bytes]


def _create_job(host: str, board: "BoardConfig", options: DeployOptions) -> _DeployJob:
    """Validate and read the input files of `board`, without connecting to `host`."""
    from export.jetson.bundle_contents import collect_site_files, resolve_bundle_model
    from runtime.backends.model_file import ModelFile

    client = SshClient(host, options.ssh_config)
    is_install = options.action == "install"
    command = (
        ["sh", f"{BUNDLE_DIRECTORY}/{INSTALLER_FILE}"] if is_install else [str(BOARD_COMMAND_PATH), options.action]
    )
    if options.action in ("rollback", "uninstall"):
        return _DeployJob(client, None, command, {})
    if not (is_install or board.site or board.secrets):
        raise UserError(f"--site-only has no file to upload to {host}", "give --site or --secrets")
    if options.bundle_path and board.model:
        raise UserError(
            f"--bundle contains its own model, but {host} is configured with the model {board.model}",
            "omit one of them",
        )
    creates_bundle = is_install and not options.bundle_path
    model_path = resolve_bundle_model(board.model, board.site, board.secrets) if creates_bundle else None
    if model_path:
        ModelFile.load(model_path)
    files = {}
    if board.site:
        files = collect_site_files(board.site, board.secrets)
        command.append(f"--site={SITE_DIRECTORY}")
    if board.secrets:
        read_secrets(board.secrets)
        files["secrets.env"] = board.secrets.read_bytes()
        command.append("--secrets=secrets.env")
    if is_install and options.allow_cpu:
        command.append("--allow-cpu")
    if options.overwrite_site:
        command.append("--overwrite-site")
    return _DeployJob(client, model_path, command, files)


def _validate_bundle(path: Path) -> None:
    try:
        with tarfile.open(path, "r:gz") as archive:
            archive.getmember(f"{BUNDLE_DIRECTORY}/{INSTALLER_FILE}")
    except (tarfile.TarError, EOFError, KeyError):
        raise UserError(
            f"--bundle {path} is corrupt or not a bundle", "create one with python -m export.bundle"
        ) from None


class _DeployJobRunner:
    """A thread-safe runner of deploy jobs, which builds each bundle once and prompts for the sudo password once."""

    def __init__(self, options: DeployOptions) -> None:
        self._options = options
        self._lock = threading.Lock()
        self._bundles: dict[tuple[int, Path | None], bytes] = {}
        self._password = os.environ.get(_PASSWORD_VARIABLE)

    def run_job(self, job: _DeployJob) -> DeployResult:
        """Run `job`, and report a user or operating system error as a failed result."""
        try:
            return DeployResult(job.client.host, "ok", self._run_on_board(job))
        except (UserError, OSError) as error:
            return DeployResult(job.client.host, "FAILED", format_error(error))

    def _run_on_board(self, job: _DeployJob) -> str:
        from export.jetson.bundle_contents import create_tar_archive

        board_info = job.client.probe_board()
        password = self._get_sudo_password() if board_info.needs_password else ""
        files = dict(job.files)
        if self._options.action == "install":
            files["bundle.tar.gz"] = self._get_bundle(board_info.jetpack, job.model_path)
        elif not board_info.is_installed:
            raise UserError("l2hcount is not installed on the board", "run a full deploy first")
        return job.client.run_as_root(job.command, create_tar_archive(files), password)

    def _get_sudo_password(self) -> str:
        with self._lock:
            if self._password is None:
                if not sys.stdin.isatty():
                    raise UserError(
                        "sudo requires a password on the board", f"run this in a terminal, or set {_PASSWORD_VARIABLE}"
                    )
                self._password = getpass.getpass("sudo password on the boards: ")
            return self._password

    def _get_bundle(self, jetpack: int | None, model_path: Path | None) -> bytes:
        if self._options.bundle_path:
            return self._options.bundle_path.read_bytes()
        if jetpack not in (6, 7):
            cause = f"runs JetPack {jetpack}" if jetpack else "is not a Jetson (no /etc/nv_tegra_release)"
            raise UserError(f"the board {cause}", "l2hcount requires JetPack 6 or 7")
        with self._lock, tempfile.TemporaryDirectory() as directory:
            if (jetpack, model_path) not in self._bundles:
                bundle_path = Path(directory, "bundle.tar.gz")
                make_bundle(jetpack, bundle_path, model_path)
                self._bundles[jetpack, model_path] = bundle_path.read_bytes()
            return self._bundles[jetpack, model_path]


def _parse_arguments() -> argparse.Namespace:
    parser = CommandParser("export.deploy", __doc__, "jetson@north.local --site north.yaml --secrets north.env")
    parser.add_argument("hosts", nargs="*", metavar="USER@HOST", help="the boards; with --inventory, a subset of it")
    parser.add_argument("--inventory", type=Path, metavar="FILE", help="boards, each with its site, model and secrets")
    parser.add_model_option()
    parser.add_argument("--site", type=Path, metavar="FILE", help="site file (default: keep the board's)")
    parser.add_argument("--secrets", type=Path, metavar="FILE", help="NAME=value lines for the site file's ${NAME}s")
    actions = parser.add_mutually_exclusive_group()
    actions.add_argument("--bundle", type=Path, metavar="FILE", help="install this bundle (default: build one)")
    for flag, action, help_text in (
        ("--site-only", "configure", "upload only the site file and secrets"),
        ("--rollback", "rollback", "return to the previous release and its model"),
        ("--uninstall", "uninstall", "remove the service, but keep the site file and history"),
        ("--status", "status", "list each board's release, model and health, and change nothing"),
    ):
        actions.add_argument(flag, dest="action", action="store_const", const=action, default="install", help=help_text)
    parser.add_argument("--keep-going", action="store_true", help="deploy to 8 boards at a time, despite failures")
    parser.add_argument("--json", action="store_true", help="with --status, print a JSON line for each board")
    parser.add_argument("--overwrite-site", action="store_true", help="replace a site file that was edited on a board")
    parser.add_argument("--allow-cpu", action="store_true", help="accept a board whose GPU cannot be used")
    parser.add_argument("--ssh-config", type=Path, metavar="FILE", help="SSH configuration (default: ~/.ssh/config)")
    args = parser.parse_args()
    if not args.hosts and not args.inventory:
        parser.error("give USER@HOST or --inventory FILE")
    if args.action != "install" and (args.model or args.allow_cpu):
        parser.error("--model and --allow-cpu cannot be combined with --site-only, --rollback, --uninstall or --status")
    if args.json and args.action != "status":
        parser.error("--json requires --status")
    if args.action in ("rollback", "uninstall", "status") and (args.site or args.secrets):
        parser.error(f"--{args.action} keeps the board's site file and secrets; omit --site and --secrets")
    return args


def _resolve_boards(args: argparse.Namespace) -> "dict[str, BoardConfig]":
    """Return the selected boards. --site, --model and --secrets are defaults for keys that the inventory omits."""
    from export.jetson.inventory import BoardConfig, load_inventory

    inventory = load_inventory(args.inventory) if args.inventory else dict.fromkeys(args.hosts, BoardConfig())
    if unknown_hosts := [host for host in args.hosts if host not in inventory]:
        raise UserError(
            f"--inventory {args.inventory} has no board {unknown_hosts[0]}", f"it lists {', '.join(inventory)}"
        )
    return {
        host: BoardConfig(**{key: path or getattr(args, key) for key, path in inventory[host]})
        for host in args.hosts or inventory
    }


def _print_fleet_status(hosts: list[str], ssh_config: Path | None, as_json: bool) -> bool:
    """Print the status of each of `hosts`, and return whether all are healthy."""
    statuses = query_fleet_status(hosts, ssh_config)
    print("\n".join(json.dumps(asdict(status)) for status in statuses) if as_json else format_status_table(statuses))
    return all(status.is_healthy for status in statuses)


def main() -> int:
    args = _parse_arguments()
    boards = _resolve_boards(args)
    if args.action == "status":
        return 0 if _print_fleet_status(list(boards), args.ssh_config, args.json) else 1
    options = DeployOptions(
        args.action, args.bundle, args.allow_cpu, args.overwrite_site, args.ssh_config, args.keep_going
    )
    results = list(deploy_boards(boards, options))
    for result in results:
        print(f"{result.host}: {result.outcome}: {result.message}")
    return 0 if all(result.outcome == "ok" for result in results) else 1


if __name__ == "__main__":
    run_command(main)
