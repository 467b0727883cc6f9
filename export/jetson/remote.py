"""Remote commands on a board through the system's ssh client, with the user's keys and configuration."""

import logging
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from export.jetson.layout import BOARD_COMMAND_PATH
from runtime.common import jetson_info
from runtime.common.errors import ErrorMessage, UserError

log = logging.getLogger(__name__)

# The first value of an option wins, so no configuration file can disable host key checking.
_SSH_OPTIONS = ("StrictHostKeyChecking=yes", "BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=20")
_SSH_ERROR_EXIT_CODE = 255
_SSH_ERRORS = {
    "HOST IDENTIFICATION HAS CHANGED": ErrorMessage(
        "its host key has changed", "if it was flashed again, run ssh-keygen -R HOST"
    ),
    "Host key verification failed": ErrorMessage(
        "its host key is not known", "run ssh {host} once and compare the fingerprint"
    ),
    "Permission denied (": ErrorMessage("it accepts none of your SSH keys", "run ssh-copy-id {host}"),
}
# Both scripts redirect stderr to stdout on the board, because ssh would interleave the two streams within lines.
_PROBE_SCRIPT = f"""exec 2>&1
cat /etc/nv_tegra_release
[ ! -e {BOARD_COMMAND_PATH} ] || echo l2hcount: installed
[ "$(id -u)" = 0 ] || sudo -n true || echo l2hcount: password"""
# Standard input is one line with the sudo password, followed by a tar archive. Neither appears in any command line.
_RUN_AS_ROOT_SCRIPT = """set -e
exec 2>&1
IFS= read -r password
directory=$(mktemp -d /var/tmp/l2hcount.XXXXXX)
trap 'rm -rf "$directory"' EXIT
trap 'exit 1' HUP INT TERM
cd "$directory"
tar -xmf -
[ ! -e bundle.tar.gz ] || tar -xzmf bundle.tar.gz
if [ "$(id -u)" = 0 ]; then "$@"; else printf '%s\\n' "$password" | sudo -S -p '' "$@"; fi"""


@dataclass(frozen=True)
class BoardInfo:
    """A board's JetPack major version, whether l2hcount is installed, and whether sudo requires a password."""

    jetpack: int | None
    is_installed: bool
    needs_password: bool


@dataclass(frozen=True)
class SshClient:
    """A runner of commands on `host`. `ssh_config` replaces the user's SSH configuration file."""

    host: str
    ssh_config: Path | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[^-\s]\S*", self.host):
            raise UserError(f"the host {self.host!r} is not an SSH destination", "write it as USER@HOST")

    def probe_board(self) -> BoardInfo:
        """Query the board's state without changing it."""
        lines = self.run_script(_PROBE_SCRIPT)
        jetpack = jetson_info.get_jetpack_version(jetson_info.parse_release("\n".join(lines)))
        return BoardInfo(jetpack, "l2hcount: installed" in lines, "l2hcount: password" in lines)

    def run_script(self, script: str) -> list[str]:
        """Run the shell `script` as the SSH user, and return its output lines."""
        return self._run_remote_command(["sh", "-c", script], b"", lambda line: None)

    def run_as_root(self, command: list[str], archive: bytes, password: str) -> str:
        """Extract the tar `archive` to a private temporary directory, and run `command` there as root.

        `password` is passed to sudo. Return the last line of the command's output.
        """
        arguments = ["sh", "-c", _RUN_AS_ROOT_SCRIPT, "sh", *command]
        return self._run_remote_command(
            arguments, f"{password}\n".encode() + archive, lambda line: log.info("[%s] %s", self.host, line)
        )[-1]

    def _run_remote_command(
        self, arguments: list[str], input_bytes: bytes, on_output_line: Callable[[str], None]
    ) -> list[str]:
        """Run `arguments` with `input_bytes` as standard input, and return the output lines."""
        ssh_command = ["ssh", "-T", *(f"-o{option}" for option in _SSH_OPTIONS)]
        ssh_command += ["-F", str(self.ssh_config)] if self.ssh_config else []
        lines = [""]  # The last line is then defined even if there is no output.
        with tempfile.TemporaryFile() as stdin:
            stdin.write(input_bytes)
            stdin.seek(0)
            command = [*ssh_command, "--", self.host, shlex.join(arguments)]
            with subprocess.Popen(
                command,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            ) as process:
                for line in filter(None, map(str.rstrip, process.stdout or ())):
                    lines.append(line)
                    on_output_line(line)
        if process.returncode:
            raise self._create_error(process.returncode, lines)
        return lines

    def _create_error(self, exit_code: int, lines: list[str]) -> UserError:
        """Return the error for a command that printed `lines` and ended with `exit_code`."""
        if exit_code == _SSH_ERROR_EXIT_CODE:
            for pattern, message in _SSH_ERRORS.items():
                if any(pattern in line for line in lines):
                    return UserError(message.cause, message.remedy.format(host=self.host))
            return UserError(lines[-1] or "ssh failed", f"check that ssh {self.host} works")
        if lines[-1].startswith("sudo: "):
            return UserError(lines[-1], "check the password, and that this user may use sudo")
        return UserError(lines[-1].removeprefix("error: ") or f"the command failed with exit code {exit_code}")
