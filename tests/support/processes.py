"""External programs and loopback servers for tests. A test is skipped if its program is not installed."""

import getpass
import shutil
import subprocess

import pytest

from benchmarks.processes import ServerProcess, build_ffmpeg_command, find_free_port, wait_until

__all__ = ["ServerProcess", "create_mqtt_broker", "find_free_port", "require_program", "run_ffmpeg", "wait_until"]


def require_program(name):
    """Return the path of the executable `name`, or skip the test if it is not installed."""
    return shutil.which(name) or shutil.which(name, path="/usr/sbin") or pytest.skip(f"{name} is not installed")


def run_ffmpeg(*arguments):
    """Run ffmpeg with `arguments` and return the last one, which is the output path."""
    require_program("ffmpeg")
    subprocess.run(build_ffmpeg_command(*arguments), check=True)
    return arguments[-1]


def create_mqtt_broker(directory, extra_config=""):
    """Return an unstarted Mosquitto server that stores its data in `directory`.

    The first listener accepts anonymous clients, such as the test's own. `extra_config` is appended to the
    configuration file.
    """
    port = find_free_port()
    config_lines = [
        f"user {getpass.getuser()}",
        "per_listener_settings true",
        "persistence true",
        f"persistence_location {directory}/",
        f"listener {port} 127.0.0.1",
        "allow_anonymous true",
        extra_config,
    ]
    config_path = directory / "broker.conf"
    config_path.write_text("\n".join(config_lines))
    return ServerProcess([require_program("mosquitto"), "-c", str(config_path)], port)
