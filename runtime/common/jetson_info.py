"""Reads a Jetson's release, power mode and sensors from the file system under `root`.

On any other machine, the functions return None or an empty value.
"""

import os
import re
from pathlib import Path

_UNPOWERED_CELSIUS = -256  # the reading of a sensor in a powered-down part of the chip
_JETPACK_BY_MIN_LINUX_RELEASE = {38: 7, 36: 6, 34: 5, 0: 4}


def _read_text(path: Path) -> str:
    """Return the stripped content of `path`, or "" if it cannot be read.

    It uses `os.read`, because a powered-down sensor returns EAGAIN, which Python's buffered files do not raise.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 65536).decode(errors="replace").strip("\0 \n")
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def _read_milli_value(path: Path) -> float | None:
    """Return the integer in the sysfs file `path` divided by 1000, or None if it has no integer."""
    text = _read_text(path)
    return int(text) / 1000 if text.removeprefix("-").isdecimal() else None


def read_linux_release(root: Path = Path("/")) -> tuple[int, ...] | None:
    """Return the Jetson Linux release, such as (36, 4, 3)."""
    return parse_release(_read_text(root / "etc/nv_tegra_release"))


def parse_release(text: str) -> tuple[int, ...] | None:
    """Return the Jetson Linux release in `text`, which is the content of /etc/nv_tegra_release."""
    match = re.search(r"# R(\d+) .*?REVISION: (\d+(?:\.\d+)*)", text)
    return (int(match[1]), *map(int, match[2].split("."))) if match else None


def get_jetpack_version(release: tuple[int, ...] | None) -> int | None:
    """Return the major version of the JetPack that contains the Jetson Linux `release`."""
    if release is None:
        return None
    return next(version for min_release, version in _JETPACK_BY_MIN_LINUX_RELEASE.items() if release[0] >= min_release)


def read_board_name(root: Path = Path("/")) -> str:
    return _read_text(root / "sys/firmware/devicetree/base/model")


def read_video_device_name(device: str, root: Path = Path("/")) -> str:
    return _read_text(root / "sys/class/video4linux" / device / "name")


def read_power_modes(root: Path = Path("/")) -> tuple[int | None, dict[int, str]]:
    """Return the ID of the active nvpmodel power mode, and the name of each mode by ID."""
    config_text = _read_text(root / "etc/nvpmodel.conf")
    modes = re.findall(r"(?m)^\s*<\s*POWER_MODEL\s+ID=(\d+)\s+NAME=([^\s>]+)", config_text)
    active_match = re.search(r"pmode:(\d+)", _read_text(root / "var/lib/nvpmodel/status"))
    return int(active_match[1]) if active_match else None, {int(mode_id): name for mode_id, name in modes}


def read_sensors(root: Path = Path("/")) -> dict[str, dict[str, float]]:
    """Return the temperature of each thermal zone and the power of each supply rail, omitting unreadable sensors."""
    if read_linux_release(root) is None:
        return {}
    return {"temperature_celsius": _read_temperatures_celsius(root), "power_watts": _read_powers_watts(root)}


def _read_temperatures_celsius(root: Path) -> dict[str, float]:
    readings = {
        _read_text(zone_directory / "type").removesuffix("-thermal"): _read_milli_value(zone_directory / "temp")
        for zone_directory in sorted(root.glob("sys/class/thermal/thermal_zone*"))
    }
    return {zone: celsius for zone, celsius in readings.items() if celsius is not None and celsius > _UNPOWERED_CELSIUS}


def _read_powers_watts(root: Path) -> dict[str, float]:
    """Read the power monitors. An INA3221 reports mV and mA for three rails, and Thor's INA238 microwatts for one."""
    watts_by_rail = {}
    for chip_directory in sorted(root.glob("sys/class/hwmon/hwmon*")):
        chip_name = _read_text(chip_directory / "name")
        if chip_name == "ina238":
            milliwatts = _read_milli_value(chip_directory / "power1_input")
            if milliwatts is not None:
                watts_by_rail[_read_text(chip_directory / "label") or chip_name] = round(milliwatts / 1000, 3)
        elif chip_name == "ina3221":
            for channel in (1, 2, 3):
                rail = _read_text(chip_directory / f"in{channel}_label")
                volts = _read_milli_value(chip_directory / f"in{channel}_input")
                amperes = _read_milli_value(chip_directory / f"curr{channel}_input")
                if rail not in ("", "NC") and volts is not None and amperes is not None:
                    watts_by_rail[rail] = round(volts * amperes, 3)
    return watts_by_rail
