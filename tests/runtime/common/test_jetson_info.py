"""Tests of `jetson_info` on a fake Jetson file system."""

import os

import pytest

from runtime.common import jetson_info

ORIN_FILES = {
    "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 38968081, BOARD: generic\n# KERNEL_VARIANT: oot\n",
    "sys/firmware/devicetree/base/model": "NVIDIA Jetson Orin Nano Developer Kit\0",
    "etc/nvpmodel.conf": "# < POWER_MODEL ID=9 NAME=example >\n< POWER_MODEL ID=0 NAME=15W >\n"
    "< POWER_MODEL ID=1 NAME=25W >\n< POWER_MODEL ID=2 NAME=MAXN_SUPER >\n< POWER_MODEL ID=3 NAME=7W >\n",
    "var/lib/nvpmodel/status": "pmode:0000",
    "sys/class/thermal/thermal_zone0/type": "gpu-thermal\n",
    "sys/class/thermal/thermal_zone0/temp": "47531\n",
    "sys/class/thermal/thermal_zone1/type": "cv0-thermal\n",
    "sys/class/thermal/thermal_zone1/temp": "-256000\n",
    "sys/class/hwmon/hwmon1/name": "ina3221\n",
    "sys/class/hwmon/hwmon1/in1_label": "VDD_IN\n",
    "sys/class/hwmon/hwmon1/in1_input": "5000\n",
    "sys/class/hwmon/hwmon1/curr1_input": "1200\n",
    "sys/class/hwmon/hwmon1/in2_label": "NC\n",
    "sys/class/hwmon/hwmon1/in2_input": "0\n",
    "sys/class/hwmon/hwmon1/curr2_input": "0\n",
}


def create_jetson_root(directory, overrides=None):
    for name, text in (ORIN_FILES | (overrides or {})).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def test_orin_name_release_modes_and_sensors_are_parsed(tmp_path):
    root = create_jetson_root(tmp_path)
    assert jetson_info.read_board_name(root) == "NVIDIA Jetson Orin Nano Developer Kit"
    assert jetson_info.read_linux_release(root) == (36, 4, 3)
    assert jetson_info.read_power_modes(root) == (0, {0: "15W", 1: "25W", 2: "MAXN_SUPER", 3: "7W"})
    assert jetson_info.read_sensors(root) == {"temperature_celsius": {"gpu": 47.531}, "power_watts": {"VDD_IN": 6.0}}


def test_negative_temperature_and_ina238_power_are_parsed(tmp_path):
    chip = "sys/class/hwmon/hwmon2"
    overrides = {
        "sys/class/thermal/thermal_zone0/temp": "-5500",
        f"{chip}/name": "ina238",
        f"{chip}/power1_input": "23400000",
    }
    readings = jetson_info.read_sensors(create_jetson_root(tmp_path, overrides))
    assert readings == {"temperature_celsius": {"gpu": -5.5}, "power_watts": {"VDD_IN": 6.0, "ina238": 23.4}}


def test_sensor_returning_eagain_is_omitted(tmp_path, monkeypatch):
    def read_or_block(descriptor, size, original_read=os.read):
        if (content := original_read(descriptor, size)) == b"47531\n":
            raise BlockingIOError
        return content

    monkeypatch.setattr(os, "read", read_or_block)
    assert jetson_info.read_sensors(create_jetson_root(tmp_path))["temperature_celsius"] == {}


def test_sensors_are_empty_without_tegra_release_file(tmp_path):
    (create_jetson_root(tmp_path) / "etc/nv_tegra_release").unlink()
    assert jetson_info.read_sensors(tmp_path) == {}


@pytest.mark.parametrize(("release", "expected_version"), [(32, 4), (35, 5), (36, 6), (38, 7), (39, 7)])
def test_jetpack_version_is_derived_from_linux_release(release, expected_version):
    assert (
        jetson_info.get_jetpack_version(jetson_info.parse_release(f"# R{release} (release), REVISION: 2.0, GCID: 1"))
        == expected_version
    )
