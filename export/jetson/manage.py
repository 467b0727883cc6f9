"""Manage the l2hcount installation on this board."""

import argparse
import fcntl
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from export.jetson import account, activation, first_boot, releases, systemd, transaction
from export.jetson.activation import SwitchOptions
from export.jetson.board_secrets import read_board_secrets
from export.jetson.layout import (
    BOARD_COMMAND_PATH,
    CURRENT_LINK,
    DEMO_SITE_FILE,
    ENABLED_UNITS_DIRECTORY,
    FIRST_BOOT_UNIT,
    INSTALL_DIRECTORY,
    PACKAGES_DIRECTORY,
    PREVIOUS_LINK,
    RELEASE_ROOT,
    RELEASES_DIRECTORY,
    SERVICE_UNIT,
    SETTINGS_DIRECTORY,
    SITE_DIRECTORY,
    SITE_PATH,
    STATE_DIRECTORY,
    UNDO_LOG_PATH,
    UNITS_DIRECTORY,
    BundleManifest,
)
from runtime.common.cli import run_command
from runtime.common.errors import UserError

log = logging.getLogger(__name__)

_LOCK_PATH = Path("/run/l2hcount.lock")


class _LockHeldError(UserError):
    """Another installer process holds the installation lock."""


@contextmanager
def _acquire_install_lock() -> Iterator[None]:
    with _LOCK_PATH.open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _LockHeldError(
                "another installation is in progress on this board", "try again when it has finished"
            ) from None
        yield


@contextmanager
def _prepare_board_change(*retained_releases: Path) -> Iterator[None]:
    """Acquire the installation lock and recover any interrupted switch. On exit, prune the unused releases.

    `retained_releases` are not pruned even if their installation fails, so that a retry is fast.
    """
    with _acquire_install_lock():
        account.create_service_user()
        if UNDO_LOG_PATH.exists():
            systemd.stop_unit()  # The recovery may rename the history.
        if activation.recover_interrupted_switch() and CURRENT_LINK.exists() and systemd.is_running():
            with suppress(UserError):  # The pending change may fix the failure.
                systemd.restart_service()
        try:
            yield
        finally:
            releases.prune_releases(*retained_releases)


def install_bundle(bundle: Path, options: SwitchOptions) -> str:
    """Unpack `bundle` as a release, switch to it with `options`, and return a one-line summary."""
    manifest = BundleManifest.from_directory(bundle)
    releases.require_compatible_bundle(manifest)
    with _prepare_board_change(RELEASES_DIRECTORY / manifest.release):
        site = options.site or _select_bundled_site(bundle)
        return activation.switch_release(releases.unpack_release(bundle), replace(options, site=site))


def _select_bundled_site(bundle: Path) -> Path | None:
    """Return the site directory of `bundle` if the board has no site file or only the demo, or else None.

    The demo site's text can differ between releases, so the current release's copy also counts as the demo.
    """
    demo_paths = [root / PACKAGES_DIRECTORY / DEMO_SITE_FILE for root in (bundle, CURRENT_LINK)]
    demo_contents = [path.read_bytes() for path in demo_paths if path.exists()]
    bundled_site = bundle / SITE_DIRECTORY
    current_content = transaction.read_entry(SITE_PATH)
    if current_content in (None, *demo_contents):
        return bundled_site
    if (bundled_site / SITE_PATH.name).read_bytes() not in (current_content, *demo_contents):
        log.info("the board's site file is kept; --site %s replaces it with the bundle's", bundled_site)
    return None


def configure_board(options: SwitchOptions) -> str:
    """Apply `options` to the current release, and return a one-line summary."""
    with _prepare_board_change():
        return activation.switch_release(CURRENT_LINK.readlink(), options)


def roll_back_release() -> str:
    """Switch to the previous release, and return a one-line summary."""
    with _prepare_board_change():
        if not PREVIOUS_LINK.exists():
            raise UserError("there is no earlier release on this board", "install an older bundle instead")
        return activation.switch_release(PREVIOUS_LINK.readlink(), SwitchOptions())


def uninstall_service(purge: bool) -> str:
    """Remove the service and its releases, and return a one-line summary. `purge` also removes its data and user."""
    systemd.stop_unit(FIRST_BOOT_UNIT)
    with _acquire_install_lock():
        systemd.stop_unit()
        for directory in (ENABLED_UNITS_DIRECTORY, UNITS_DIRECTORY):
            for unit in (SERVICE_UNIT, FIRST_BOOT_UNIT):
                (directory / unit).unlink(missing_ok=True)
        systemd.reload_units()
        data_directories = (STATE_DIRECTORY, SETTINGS_DIRECTORY) if purge else ()
        for directory in (*data_directories, INSTALL_DIRECTORY):
            if directory.exists():
                shutil.rmtree(directory)
        BOARD_COMMAND_PATH.unlink(missing_ok=True)
        if purge:
            account.remove_service_user()
            return "l2hcount was removed with its data"
    return f"l2hcount was removed; {STATE_DIRECTORY} and {SETTINGS_DIRECTORY} still contain the site's data"


def _run_launcher(launcher_arguments: list[str]) -> int:
    """Run the `l2hcount` command with `launcher_arguments` as the service user, and return its exit code."""
    if launcher_arguments and launcher_arguments[0].replace("-", "_").removeprefix("runtime.") == "add_camera":
        raise UserError(
            "add_camera needs an ONVIF library that a board does not have",
            "run it on a workstation that can reach the camera, and send the site file with export.deploy --site-only",
        )
    arguments = ["-c", "from runtime.launcher import main; main()", *launcher_arguments]
    return account.start_as_service_user(RELEASE_ROOT, arguments, read_board_secrets()).wait()


def _parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        BOARD_COMMAND_PATH.name, description=__doc__, epilog=f"example: sudo {BOARD_COMMAND_PATH.name} rollback"
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    install_parser = commands.add_parser("install", prog="sh install.sh", description="Install this bundle.")
    install_parser.add_argument(
        "--root", type=Path, metavar="DIR", help="stage it in this root file system, for flashing"
    )
    install_parser.add_argument("--allow-cpu", action="store_true", help="accept a board whose GPU cannot be used")
    for subparser in (install_parser, commands.add_parser("configure", help="change the site file or the secrets")):
        subparser.add_argument("--site", type=Path, metavar="FILE", help="replace the board's site file")
        subparser.add_argument(
            "--secrets", type=Path, metavar="FILE", help="NAME=value lines for the site file's ${NAME}s"
        )
        subparser.add_argument(
            "--overwrite-site", action="store_true", help="replace a site file that was edited on the board"
        )
    commands.add_parser("rollback", help="return to the previous release and its model")
    uninstall_parser = commands.add_parser("uninstall", help="remove the service and its releases")
    uninstall_parser.add_argument(
        "--purge", action="store_true", help="also remove site file, secrets, history and user"
    )
    commands.add_parser("doctor", help="check the board, the service and its cameras", add_help=False)
    run_parser = commands.add_parser("run", help="run an l2hcount command, such as history, as the service's user")
    run_parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="COMMAND ...")
    commands.add_parser("recover")  # The service runs this at startup if an undo log exists.
    args, extra_arguments = parser.parse_known_args()
    if extra_arguments and args.command != "doctor":
        parser.error(f"unrecognized arguments: {' '.join(extra_arguments)}")
    return args, extra_arguments


def main() -> int | None:
    args, extra_arguments = _parse_arguments()
    if os.geteuid():
        raise UserError("this command requires root", "run it again with sudo")
    os.umask(0o022)
    if args.command == "doctor":
        model = RELEASE_ROOT / BundleManifest.from_directory(RELEASE_ROOT).model
        return _run_launcher(["doctor", f"--config={SITE_PATH}", f"--model={model}", *extra_arguments])
    if args.command == "run":
        return _run_launcher(args.arguments)
    if args.command == "recover":
        with suppress(_LockHeldError), _acquire_install_lock():  # A running installer finishes its own switch.
            activation.recover_interrupted_switch()
    else:
        print(_run_change_command(args))
    return None


def _run_change_command(args: argparse.Namespace) -> str:
    if args.command == "rollback":
        return roll_back_release()
    if args.command == "uninstall":
        return uninstall_service(args.purge)
    options = SwitchOptions(args.site, args.secrets, getattr(args, "allow_cpu", None), args.overwrite_site)
    if args.command == "configure":
        return configure_board(options)
    if args.root:
        return first_boot.stage_bundle(RELEASE_ROOT, args.root, options)
    return install_bundle(RELEASE_ROOT, options)


if __name__ == "__main__":
    run_command(main)
