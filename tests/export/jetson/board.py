"""A fake Jetson board with a real systemd and sshd, and bundles for it. Its changes go to a temporary overlay."""

import gzip
import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

import pytest

from export.jetson import bundle_contents, targets
from export.jetson.layout import BUNDLE_DIRECTORY, CHECKSUMS_FILE, MANIFEST_FILE
from tests import simulated_gpu
from tests.support.processes import find_free_port, require_program, wait_until

HOST, SUDO_PASSWORD = "jetson@board", "pa ss'$word"
PYTHON_VERSION = "{}.{}".format(*sys.version_info)
SYSTEMD_MODULE_PATH = "packages/export/jetson/systemd.py"


def patch_bundle_inputs(monkeypatch, directory):
    """Make bundles target this machine, with one small wheel and no startup monitoring delay."""
    wheel = directory / "small-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("small.py", "")
    monkeypatch.setitem(
        targets.JETPACK_TARGETS, 6, targets.JetPackTarget(PYTHON_VERSION, 35, directory, platform.machine())
    )
    monkeypatch.setattr(targets, "fetch_wheels", lambda target: [wheel])
    package_files = bundle_contents._collect_package_files()
    package_files[SYSTEMD_MODULE_PATH] = package_files[SYSTEMD_MODULE_PATH].replace(
        b"STARTUP_MONITORING_S = 15", b"STARTUP_MONITORING_S = 0"
    )
    monkeypatch.setattr(bundle_contents, "_collect_package_files", lambda: dict(package_files))


def write_bundle(path, files, release, overrides=None, **manifest):
    """Write `files` to `path` as a bundle named `release`, replacing the `overrides` files and `manifest` keys."""
    files = {name: content for name, content in files.items() if name != CHECKSUMS_FILE} | (overrides or {})
    files[MANIFEST_FILE] = json.dumps(json.loads(files[MANIFEST_FILE]) | manifest | {"release": release}).encode()
    files[CHECKSUMS_FILE] = bundle_contents._format_checksums(files)
    path.write_bytes(gzip.compress(bundle_contents.create_tar_archive(files, BUNDLE_DIRECTORY), compresslevel=0))
    return path


def _find_current_cgroup():
    mounts = [line.split()[1] for line in Path("/proc/mounts").read_text().splitlines() if " cgroup2 rw" in line]
    cgroup_path = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    return Path(mounts[0], cgroup_path) if mounts else pytest.skip("there is no writable cgroup2")


class FakeBoard:
    """A board that runs in Linux namespaces on an overlay of this machine's file system, with a simulated GPU."""

    def __init__(self, directory, driver_directory):
        if (
            os.geteuid()
            or subprocess.run([require_program("unshare"), "--mount", "--pid", "--fork", "true"]).returncode
        ):
            pytest.skip("the fake board needs root and namespaces")
        if not subprocess.getoutput("/usr/bin/python3 -V").startswith(f"Python {PYTHON_VERSION}."):
            pytest.skip("the system's Python cannot load this environment's packages")
        sshd, _, _, _ = map(require_program, ("sshd", "systemctl", "sudo", "dbus-daemon"))
        self._cgroup, self._process = _find_current_cgroup() / f"l2hcount-test-{os.getpid()}", None
        self._overlay_directory, self.port = Path(tempfile.mkdtemp(dir="/dev/shm")), find_free_port()
        for key in ("host_key", "user_key"):
            subprocess.run(["ssh-keygen", "-qN", "", "-t", "ed25519", "-f", directory / key], check=True)
        self.known_hosts, self.ssh_config = directory / "known_hosts", directory / "ssh_config"
        self.known_hosts.write_text(f"[127.0.0.1]:{self.port} {(directory / 'host_key.pub').read_text()}")
        self.ssh_config.write_text(
            f"HostName 127.0.0.1\nPort {self.port}\nIdentityFile {directory}/user_key\nIdentitiesOnly yes\n"
            f"IdentityAgent none\nUserKnownHostsFile {self.known_hosts}\nGlobalKnownHostsFile /dev/null\n"
            "StrictHostKeyChecking no\n"  # export.deploy must override this option.
        )
        self._write_overlay_files(directory, driver_directory, sshd)

    def _write_overlay_files(self, directory, driver_directory, sshd):
        site_packages, unit_header = (
            f"usr/local/lib/python{PYTHON_VERSION}/dist-packages",
            "[Unit]\nDefaultDependencies=no\n",
        )
        journal_unit = "systemd-journald.service"
        files = {
            "etc/board/key": (directory / "host_key").read_bytes(),
            "etc/board/users": (directory / "user_key.pub").read_bytes(),
            "etc/board/sshd": f"ListenAddress 127.0.0.1:{self.port}\nHostKey /etc/board/key\nUsePAM no\n"
            "AuthorizedKeysFile /etc/board/users\nAllowUsers jetson\nPasswordAuthentication no\n",
            "etc/board-units/sshd.service": f"{unit_header}[Service]\nExecStart={sshd} -Def /etc/board/sshd\n",
            "etc/board-units/dbus.socket": f"{unit_header}[Socket]\nListenStream=/run/dbus/system_bus_socket\n",
            "etc/board-units/dbus.service": f"{unit_header}[Service]\nType=notify\n"
            "ExecStart=/usr/bin/dbus-daemon --system --address=systemd: --nofork --nopidfile\n",
            "etc/board-units/sysinit.target": f"{unit_header}Wants={journal_unit}\nAfter={journal_unit}\n",
            "etc/board-units/multi-user.target": f"{unit_header}"
            "Wants=sysinit.target sshd.service dbus.socket dbus.service\n",
            "usr/local/lib/libcuda.so.1": (driver_directory / "libcuda.so.1").read_bytes(),
            f"{site_packages}/tensorrt.py": (simulated_gpu.HERE / "modules/tensorrt.py").read_bytes(),
            f"{site_packages}/jetpack.pth": "/usr/local/lib/jetpack\n",
        }
        for name, content in files.items():
            path = self._overlay_directory / "upper" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        (self._overlay_directory / "upper/etc/board/key").chmod(0o600)

    def power_on(self):
        self._cgroup.mkdir()
        join_cgroup_script = (
            'echo $$ >"$0/cgroup.procs" && exec unshare --mount --pid --uts --ipc --cgroup --kill-child sh "$@"'
        )
        script = Path(__file__).with_name("boot.sh")
        self._process = subprocess.Popen(
            [
                "sh",
                "-c",
                join_cgroup_script,
                self._cgroup,
                script,
                self._overlay_directory,
                sysconfig.get_path("purelib"),
            ],
            env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "SUDO_PASSWORD": SUDO_PASSWORD},
            stdin=subprocess.DEVNULL,
        )
        ssh_command = ["ssh", "-F", self.ssh_config, HOST, "true"]
        wait_until(
            lambda: self._process.poll() is not None or not subprocess.run(ssh_command, capture_output=True).returncode
        )
        assert self._process.poll() is None, "the board did not boot"
        self._init_pid = int(Path(f"/proc/{self._process.pid}/task/{self._process.pid}/children").read_text())

    def cut_power(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None
            wait_until(lambda: "populated 0" in (self._cgroup / "cgroup.events").read_text())
            for cgroup_directory, _, _ in os.walk(self._cgroup, topdown=False):
                Path(cgroup_directory).rmdir()

    def close(self):
        self.cut_power()
        shutil.rmtree(self._overlay_directory)

    def start_script(self, script, **options):
        nsenter_command = ["nsenter", f"--target={self._init_pid}", "--all", "sh", "-c", script]
        return subprocess.Popen(
            nsenter_command, env={"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}, **options
        )

    def run_script(self, script, stdin=b"", expected_status=0):
        """Run `script` as root on the board, and return its output. An `expected_status` of None accepts any."""
        process = self.start_script(script, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        output = process.communicate(stdin)[0].decode().strip()
        assert expected_status in (None, process.returncode), output
        return output

    def unpack_bundle(self, bundle):
        """Extract `bundle` on the board, and return the shell command that installs it."""
        self.run_script("mkdir -p /media/stick && tar -xzf - -C /media/stick", bundle.read_bytes())
        return f"sh /media/stick/{BUNDLE_DIRECTORY}/install.sh"

    def get_service_property(self, name):
        return self.run_script(f"systemctl show --value --property={name} l2hcount")

    def wait_for_record(self):
        """Wait for a new record with the status ok, and return the running release's name and the record."""
        path = "/var/lib/l2hcount/counts.jsonl"
        line_count = int(self.run_script(f"cat {path} 2>/dev/null | wc -l"))
        grep_command = f"tail -n +{line_count + 1} {path} 2>/dev/null | grep -m 1 '\"ok\".*}}$'"
        line = wait_until(lambda: self.run_script(grep_command, expected_status=None), timeout_s=120)
        release = self.run_script(f"cut -z -f 1 /proc/{self.get_service_property('MainPID')}/cmdline").split("/")[4]
        return release, json.loads(line)
