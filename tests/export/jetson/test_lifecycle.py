"""End-to-end deployment tests against a real sshd, sudo and systemd, with a simulated GPU and TensorRT."""

import json
import subprocess
import sys

import pytest

from calib.model_file import write_model
from export.deploy import main as deploy_main
from export.jetson.layout import MANIFEST_FILE
from runtime.backends.model_file import SHIPPED_MODEL, ModelFile
from tests.export.jetson.board import HOST, PYTHON_VERSION, SYSTEMD_MODULE_PATH, write_bundle
from tests.support.processes import wait_until

SECRET = "it's a \\ $ecret"
SITE_YAML_TEMPLATE = """device: {device}
precision: fp16
max_side: 256
cameras:
  hall: {{source: demo, loop: true, max_fps: 4, second_opinion: false}}
outputs:
  jsonl: counts.jsonl
  history: {{path: history.db, interval_s: 0.2}}
"""
STREAM_MODULE_PATH = "packages/runtime/stream.py"
STATE_DIRECTORY = "/var/lib/l2hcount"


@pytest.fixture
def run_deploy(board, monkeypatch, capsys):
    def run_deploy_command(*arguments, expected_status=0):
        monkeypatch.setattr(sys, "argv", ["deploy", "--ssh-config", str(board.ssh_config), *map(str, arguments)])
        exit_code, output = deploy_main(), capsys.readouterr().out
        assert exit_code == expected_status, output
        return output

    return run_deploy_command


@pytest.fixture
def create_bundle(bundle_files, tmp_path):
    site = {"site/site.yaml": SITE_YAML_TEMPLATE.format(device="from-the-bundle").encode()}
    return lambda release, overrides=None, **manifest: write_bundle(
        tmp_path / f"{release}.tar.gz", bundle_files | site, release, overrides, **manifest
    )


def write_site(directory, device, extra_yaml=""):
    (directory / f"{device}.yaml").write_text(SITE_YAML_TEMPLATE.format(device=device) + extra_yaml)
    return directory / f"{device}.yaml"


def test_deploy_upgrade_failed_upgrades_rollback_and_uninstall(board, run_deploy, create_bundle, bundle_files):
    assert f"{HOST}: ok: release one is counting" in run_deploy(HOST, "--bundle", create_bundle("one"))
    release, record = board.wait_for_record()
    assert (release, record["device"]) == ("one", "from-the-bundle")
    assert record["count"] > 0
    main_pid = board.get_service_property("MainPID")
    assert board.run_script(f"ps -o user= -p {main_pid}") == "l2hcount"
    assert "video" in board.run_script(f"ps -o supgrp:99= -p {main_pid}")
    assert "TensorRT 10.3.0, FP16" in board.run_script("journalctl -u l2hcount")
    board.run_script("/opt/l2hcount/current/venv/bin/python -I -c 'import small'")
    assert board.run_script("systemd-analyze verify /etc/systemd/system/l2hcount.service") == ""
    assert "no earlier release" in run_deploy(HOST, "--rollback", expected_status=1)

    assert "nothing was changed" in run_deploy(HOST, "--bundle", create_bundle("one"))
    counts = {kind: 2 * count + 5 for kind, count in json.loads(bundle_files[MANIFEST_FILE])["counts"].items()}
    assert "on the workstation" in run_deploy(
        HOST, "--bundle", create_bundle("miscounts", counts=counts), expected_status=1
    )
    assert board.get_service_property("MainPID") == main_pid

    delayed_crash_code = b"import os, threading; threading.Timer(1.5, os._exit, [3]).start()\nif __name__"
    overrides = {STREAM_MODULE_PATH: bundle_files[STREAM_MODULE_PATH].replace(b"if __name__", delayed_crash_code)}
    overrides[SYSTEMD_MODULE_PATH] = bundle_files[SYSTEMD_MODULE_PATH].replace(
        b"STARTUP_MONITORING_S = 0", b"STARTUP_MONITORING_S = 3"
    )
    output = run_deploy(HOST, "--bundle", create_bundle("crashes", overrides), expected_status=1)
    assert "FAILED: the service failed during startup" in output
    assert "release one is counting again" in output
    assert board.wait_for_record()[0] == "one"

    board.run_script(f"sed -i s/from-the-bundle/edited/ {STATE_DIRECTORY}/site.yaml")
    history = board.run_script("l2hcount-board run history history.db")
    assert "from-the-bundle" in history
    run_deploy(HOST, "--bundle", create_bundle("two"))
    release, record = board.wait_for_record()
    assert (release, record["device"]) == ("two", "edited")
    assert board.run_script("ls /opt/l2hcount/releases").split() == ["one", "two"]
    assert "release one is counting" in run_deploy(HOST, "--rollback")
    assert board.wait_for_record()[0] == "one"
    assert board.run_script("l2hcount-board run history history.db").startswith(history)

    run_deploy(HOST, "--uninstall")
    assert board.get_service_property("LoadState") == "not-found"
    assert (
        board.run_script("pgrep -u l2hcount; ls -d /opt/l2hcount /var/tmp/l2hcount.* 2>/dev/null", expected_status=None)
        == ""
    )
    assert {"history.db", "site.yaml"} <= set(board.run_script(f"ls {STATE_DIRECTORY}").split())


def test_inventory_deploys_model_site_and_secrets(board, run_deploy, bundle_files, tmp_path):
    (tmp_path / "north.onnx").write_bytes(SHIPPED_MODEL.read_bytes())
    (tmp_path / "north.env").write_text(f"\ufeffCLIP=demo\r\nSTATION=north\r\nPASSWORD={SECRET}\r\n", encoding="utf-8")
    site = write_site(tmp_path, "${STATION}").rename(tmp_path / "north.yaml")
    site.write_text(site.read_text().replace("source: demo", "source: '${CLIP}'"))
    inventory = tmp_path / "boards.yaml"
    inventory.write_text(
        f"boards:\n  nobody@board:\n  {HOST}: {{site: north.yaml, model: north.onnx, secrets: north.env}}\n"
    )
    _, skipped = run_deploy("--inventory", inventory, expected_status=1).splitlines()
    assert skipped.startswith(f"{HOST}: skipped: unchanged, because nobody@board failed")
    assert "l2hcount is not installed" in run_deploy(HOST, "--status", expected_status=1)
    failed, passed = run_deploy("--inventory", inventory, "--keep-going", expected_status=1).splitlines()
    assert failed == "nobody@board: FAILED: it accepts none of your SSH keys; run ssh-copy-id nobody@board"
    assert passed.startswith(f"{HOST}: ok:")
    assert board.wait_for_record()[1]["device"] == "north"
    assert (
        f"PASSWORD={SECRET}\0" in board.run_script(f"cat /proc/{board.get_service_property('MainPID')}/environ") + "\0"
    )
    assert "ecret" not in board.run_script("journalctl; ps -efww; systemctl show l2hcount").replace("secrets.env", "")
    for private_path in ("/etc/l2hcount/secrets.env", f"{STATE_DIRECTORY}/site.yaml"):
        assert "Permission denied" in board.run_script(f"runuser -u jetson cat {private_path}", expected_status=1)

    wait_until(lambda: board.get_service_property("StatusText") == "ok")
    status_output = run_deploy("--inventory", inventory, "--status", "--json", expected_status=1)
    unreachable, healthy = map(json.loads, status_output.splitlines())
    assert unreachable["health"].startswith("unknown: it accepts none of your SSH keys")
    assert (healthy["health"], healthy["restart_count"]) == ("ok", 0)
    assert healthy["release"] == board.run_script("ls /opt/l2hcount/releases")
    assert healthy["model"].startswith("north.onnx ")
    assert "counts with north.onnx" in run_deploy(HOST, expected_status=1)

    report = board.run_script("l2hcount-board doctor", expected_status=None)
    for expected_text in ("fresh: FP16", "running, restarted 0 times", "delivers 768x576"):
        assert expected_text in report

    board.run_script(f"echo '# drawn on the board' >>{STATE_DIRECTORY}/site.yaml")
    assert "nothing was changed" in run_deploy("--inventory", inventory, HOST, "--site-only")
    site_only_arguments = HOST, "--site-only", "--site"
    assert "was edited on the board" in run_deploy(
        *site_only_arguments, write_site(tmp_path, "south"), expected_status=1
    )
    south = tmp_path / "south.yaml"
    south.write_text(south.read_text().replace("loop: true", "loop: true, model: own/hall.onnx"))
    write_model(
        tmp_path / "own/hall.onnx",
        SHIPPED_MODEL.read_bytes(),
        ModelFile.load().info.model_copy(update={"training": "x"}),
    )
    run_deploy(*site_only_arguments, south, "--overwrite-site")
    assert "hall.onnx: TensorRT" in board.run_script("journalctl -u l2hcount")
    assert ModelFile.load(tmp_path / "own/hall.onnx").digest[:16] in board.run_script(f"ls {STATE_DIRECTORY}/cache")
    assert board.wait_for_record()[1]["device"] == "south"
    assert "drawn on the board" in board.run_script(f"cat {STATE_DIRECTORY}/site-*.yaml")

    assert "unset variables: HOOK" in run_deploy(
        *site_only_arguments, write_site(tmp_path, "east", "  webhook: {url: '${HOOK}'}"), expected_status=1
    )
    west = write_site(tmp_path, "west")
    west.write_text(west.read_text().replace("demo", "'${PAGE_CLIP}'"))
    board.run_script(f"echo PAGE_CLIP=absent.mp4 >{STATE_DIRECTORY}/site.secrets.env")
    assert "${PAGE_CLIP} does not exist" in run_deploy(*site_only_arguments, west, expected_status=1)
    assert board.wait_for_record()[1]["device"] == "south"


def test_interrupted_upgrade_keeps_previous_release_running(board, create_bundle):
    board.run_script(board.unpack_bundle(create_bundle("old")))
    main_pid = board.get_service_property("MainPID")
    blocking_code = b"open('/tmp/reached', 'w'); import time; time.sleep(600)"

    def start_blocked_installer(release, module):
        board.run_script("rm -f /tmp/reached")
        installer = board.start_script(
            board.unpack_bundle(create_bundle(release, {module: blocking_code})), stderr=subprocess.DEVNULL
        )
        wait_until(lambda: board.run_script("test -e /tmp/reached && echo yes", expected_status=None), timeout_s=120)
        return installer

    installer = start_blocked_installer("killed", "packages/export/jetson/check.py")
    assert "in progress" in board.run_script("l2hcount-board rollback", expected_status=1)
    board.run_script("kill -9 $(pgrep -f 'export[.]jetson[.](manage|check)')")
    installer.wait()
    assert board.get_service_property("MainPID") == main_pid

    installer = start_blocked_installer("cut-off", STREAM_MODULE_PATH)
    assert board.run_script("readlink /opt/l2hcount/current").endswith("cut-off")
    board.cut_power()
    installer.wait()
    board.power_on()
    assert board.wait_for_record()[0] == "old"


def test_first_boot_installs_and_watchdog_survives_engine_rebuild(board, create_bundle):
    install_command = board.unpack_bundle(create_bundle("flashed"))
    assert "not a JetPack 6 root" in board.run_script(f"{install_command} --root /media", expected_status=1)
    board.run_script(
        f"mkdir -p /rootfs/usr/bin && touch /rootfs/usr/bin/python{PYTHON_VERSION} && {install_command} --root /rootfs"
    )
    assert board.run_script("ls /opt/l2hcount", expected_status=2)
    board.run_script("cp -a /rootfs/opt /rootfs/etc / && rm -r /media/stick")
    assert board.run_script("systemd-analyze verify /etc/systemd/system/l2hcount-first-boot.service") == ""
    board.cut_power()
    board.power_on()
    assert board.wait_for_record()[0] == "flashed"
    wait_until(
        lambda: "first-boot" not in board.run_script("ls /opt/l2hcount /etc/systemd/system/multi-user.target.wants")
    )

    upgrade_drop_in = b"[Service]\nEnvironment=SIMULATED_TENSORRT=11.4.0 SIMULATED_HOLD=/tmp/hold\n"
    board.run_script(
        "cd /etc/systemd/system; mkdir l2hcount.service.d; cat >l2hcount.service.d/upgraded.conf", upgrade_drop_in
    )
    board.run_script("touch /tmp/hold && systemctl daemon-reload && systemctl restart l2hcount")
    watchdog_timestamps = set()
    wait_until(
        lambda: (
            watchdog_timestamps.add(board.get_service_property("WatchdogTimestampMonotonic"))
            or len(watchdog_timestamps) > 2
        )
    )
    assert "is being built" in board.run_script("journalctl -u l2hcount")
    board.run_script("rm /tmp/hold")
    wait_until(lambda: "now counting with TensorRT 11.4.0" in board.run_script("journalctl -u l2hcount"), timeout_s=120)
    assert board.get_service_property("NRestarts") == "0"

    board.run_script("rm /usr/local/lib/libcuda.so.1 && ! systemctl restart l2hcount")
    wait_until(lambda: "cannot count on its GPU" in board.run_script("journalctl -u l2hcount"))
    board.run_script("l2hcount-board uninstall --purge")
    assert (
        board.run_script(
            f"getent passwd l2hcount; ls -d {STATE_DIRECTORY} /etc/l2hcount 2>/dev/null", expected_status=None
        )
        == ""
    )


def test_rejected_install_leaves_no_service(board, run_deploy, create_bundle, monkeypatch, tmp_path):
    bundle_path, known_hosts_text = create_bundle("one"), board.known_hosts.read_text()
    board.known_hosts.write_text("")
    assert "host key is not known" in run_deploy(HOST, "--bundle", bundle_path, expected_status=1)
    board.known_hosts.write_text(f"{known_hosts_text.split()[0]} {(tmp_path / 'user_key.pub').read_text()}")
    assert "host key has changed" in run_deploy(HOST, "--bundle", bundle_path, expected_status=1)
    board.known_hosts.write_text(known_hosts_text)
    assert "not installed on the board" in run_deploy(HOST, "--rollback", expected_status=1)
    assert "is for JetPack 7" in run_deploy(
        HOST, "--bundle", create_bundle("seven", jetpack=7, python="3.99"), expected_status=1
    )
    monkeypatch.delenv("L2HCOUNT_SUDO_PASSWORD")
    assert "sudo requires a password" in run_deploy(HOST, "--bundle", bundle_path, expected_status=1)

    install_command = board.unpack_bundle(bundle_path)
    assert "with sudo" in board.run_script(
        f"chmod -R a+r /media/stick; runuser -u jetson {install_command}", expected_status=1
    )
    board.run_script("rm /usr/local/lib/libcuda.so.1")
    assert "cannot count on its GPU" in board.run_script(install_command, expected_status=1)
    board.run_script("truncate -s 9 /media/stick/*/wheels/*")
    assert "the bundle is corrupt" in board.run_script(install_command, expected_status=1)
    assert board.run_script("ls /opt/l2hcount") == "releases"
    assert board.get_service_property("LoadState") == "not-found"
