import json
import subprocess
import sys
import tarfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from calib.model_file import write_model
from export.bundle import make_bundle
from export.jetson import bundle_contents, manage, targets
from export.jetson.activation import SwitchOptions
from export.jetson.bundle_contents import _collect_package_files
from export.jetson.first_boot import stage_bundle
from export.jetson.layout import BUNDLE_DIRECTORY, MANIFEST_FILE, PACKAGES_DIRECTORY, BundleManifest
from export.jetson.targets import fetch_wheels
from export.jetson.validation import CHECK_FRAME_WH
from runtime import Counter, UserError, read_image
from runtime.backends.model_file import SHIPPED_MODEL, ModelFile
from tests.support.commands import get_error_line, run_module, run_python

MINIMAL_SITE_YAML = "cameras: {hall: {source: demo}}\n"


def extract_bundle(bundle):
    subprocess.run(["tar", "-xzf", bundle], cwd=bundle.parent, check=True)
    return bundle.parent / BUNDLE_DIRECTORY


@pytest.mark.parametrize("jetpack", [6, 7])
def test_pinned_wheels_satisfy_requirements_and_exclude_jetpack_packages(jetpack):
    target = targets.JETPACK_TARGETS[jetpack]
    pinned_lines = (line.split("==") for line in target.requirements_path.read_text().splitlines()[1:])
    pins = {canonicalize_name(name): version for name, version in pinned_lines}
    assert not [name for name in pins if name.startswith(("torch", "opencv", "numpy", "tensorrt"))]
    assert pins["cuda-bindings"].split(".")[0] == {6: "12", 7: "13"}[jetpack]
    marker_environment = {
        "platform_release": "5.15.148-tegra",
        "python_version": target.python,
        "platform_machine": "aarch64",
    }
    for requirement in map(Requirement, metadata.requires("l2hcount")):
        if not requirement.marker or any(
            requirement.marker.evaluate(marker_environment | {"extra": extra}) for extra in ("site", "build")
        ):
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_bundle_contains_site_model_certificates_and_reference_counts(bundle_files, tmp_path):
    info = ModelFile.load().info.model_copy(update={"training": "for this hall"})
    write_model(tmp_path / "hall.onnx", SHIPPED_MODEL.read_bytes(), info)
    (tmp_path / "tls").mkdir()
    (tmp_path / "tls/ca.pem").write_text("certificate")
    site = tmp_path / "hall é.yaml"
    site.write_text(
        MINIMAL_SITE_YAML + "model: hall.onnx\noutputs: {mqtt: {host: localhost, tls: true, ca_file: tls/ca.pem}}"
    )
    make_bundle(6, tmp_path / "hall.tar.gz", site_path=site)
    assert (tmp_path / "hall.tar.gz").stat().st_mode & 0o077 == 0
    with tarfile.open(tmp_path / "hall.tar.gz") as tar:
        assert not [name for name in tar.getnames() if name.endswith((".safetensors", ".pyc")) or "/train/" in name]
    bundle_directory = extract_bundle(tmp_path / "hall.tar.gz")
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=bundle_directory, check=True)
    assert (bundle_directory / "site/site.yaml").read_bytes() == site.read_bytes()
    assert (bundle_directory / "site/tls/ca.pem").read_text() == "certificate"
    manifest = BundleManifest.from_directory(bundle_directory)
    assert manifest.release != json.loads(bundle_files[MANIFEST_FILE])["release"]
    with Counter(bundle_directory / manifest.model, "fp32", size_wh=CHECK_FRAME_WH) as counter:
        assert (counter.info.training, bool(counter.info.calibration)) == ("for this hall", True)
        counts = {path.stem: counter.count(read_image(path)).count for path in (bundle_directory / "check").iterdir()}
    assert manifest.counts == pytest.approx(counts, abs=0.01)
    assert max(counts.values()) > 10

    import_installer_script = "import sys; sys.path.insert(0, sys.argv[1]); import export.jetson.manage"
    assert (
        run_python("-I", "-S", "-c", import_installer_script, bundle_directory / PACKAGES_DIRECTORY).stderr == ""
    )  # -S hides third-party packages.


def test_release_name_does_not_depend_on_site_file(bundle_files, tmp_path):
    (tmp_path / "site.yaml").write_text(MINIMAL_SITE_YAML)
    assert (
        bundle_contents.collect_bundle_files(6, None, tmp_path / "site.yaml")[MANIFEST_FILE]
        == bundle_files[MANIFEST_FILE]
    )


@pytest.mark.parametrize(
    ("site", "options", "message"),
    [
        (MINIMAL_SITE_YAML, ["-o", "bundle.zip"], "must end in .tar.gz"),
        (MINIMAL_SITE_YAML, ["--model", "absent.onnx"], "no model file"),
        (MINIMAL_SITE_YAML + "model: a.onnx", ["--model", "b.onnx"], "names the model a.onnx"),
        ("cameras: {hall: {source: demo, model: absent.onnx}}", [], "no model file"),
        ("cameras: {hall: {source: demo, model: /models/hall.onnx}}", [], "cannot be bundled"),
        (MINIMAL_SITE_YAML + "camras: {}", [], "did you mean 'cameras'"),
        (
            MINIMAL_SITE_YAML + "outputs: {mqtt: {host: localhost, tls: true, ca_file: ../ca.pem}}",
            [],
            "cannot be bundled",
        ),
    ],
)
def test_invalid_input_is_rejected_before_download(tmp_path, site, options, message):
    (tmp_path / "site.yaml").write_text(site)
    arguments = "--jetpack=6", "--site=site.yaml", "-o", "bundle.tar.gz", *options
    assert message in get_error_line(
        run_module("export.bundle", *arguments, cwd=tmp_path, blocked_modules=("torch", "onnx"))
    )
    assert [path.name for path in tmp_path.iterdir()] == ["site.yaml"]


def test_failed_wheel_download_leaves_cache_empty(tmp_path, empty_cache_directory):
    (tmp_path / "pins.txt").write_text("--no-index\nl2hcount-absent==1\n")
    with pytest.raises(UserError, match="needs pip and a network"):
        fetch_wheels(targets.JetPackTarget("{}.{}".format(*sys.version_info), 17, tmp_path / "pins.txt"))
    assert not list(empty_cache_directory.glob("wheels/*"))


def test_site_files_include_camera_model(tmp_path):
    camera_model_path = tmp_path / "models" / "gate.onnx"
    write_model(
        camera_model_path,
        SHIPPED_MODEL.read_bytes(),
        ModelFile.load().info.model_copy(update={"training": "for the gate"}),
    )
    (site := tmp_path / "site.yaml").write_text(
        "cameras: {a: {source: 0, model: models/gate.onnx}, b: {source: 1, model: edge}}"
    )
    assert bundle_contents.collect_site_files(site) == {
        "site/site.yaml": site.read_bytes(),
        "site/models/gate.onnx": camera_model_path.read_bytes(),
    }


def test_secrets_file_is_not_bundled_and_variables_may_be_unset(tmp_path, monkeypatch):
    (tmp_path / "configs").mkdir()
    site = tmp_path / "configs/north.yaml"
    site.write_text("device: ${UNSET_STATION}\ncameras: {hall: {source: 'rtsp://u:${PASSWORD}@localhost/'}}")
    (tmp_path / "configs/north.secrets.env").write_text("PASSWORD=hunter2")
    monkeypatch.setattr(bundle_contents, "_SOURCE_ROOT", tmp_path)
    files = bundle_contents.collect_site_files(site) | _collect_package_files()
    assert {"site/site.yaml", "packages/configs/north.yaml"} <= files.keys()
    assert not [name for name, content in files.items() if b"hunter2" in content]


@pytest.mark.parametrize("wizard_target", ["/lib/systemd/system/nv-oem-config.target", "nv-oobe.target"])
def test_rootfs_that_boots_into_setup_wizard_is_rejected(bundle_files, tmp_path, wizard_target):
    (tmp_path / MANIFEST_FILE).write_bytes(bundle_files[MANIFEST_FILE])
    rootfs = tmp_path / "rootfs"
    for directory in ("usr/bin", "etc/systemd/system"):
        (rootfs / directory).mkdir(parents=True)
    (rootfs / f"usr/bin/python{BundleManifest.from_directory(tmp_path).python}").touch()
    (rootfs / "etc/systemd/system/default.target").symlink_to(wizard_target)
    with pytest.raises(UserError, match=r"setup wizard.*l4t_create_default_user\.sh"):
        stage_bundle(tmp_path, rootfs, SwitchOptions())
    assert not (rootfs / "opt").exists()


def test_add_camera_on_board_names_the_workstation():
    with pytest.raises(UserError, match="run it on a workstation"):
        manage._run_launcher(["add-camera", "localhost"])
