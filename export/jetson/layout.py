"""The file layout of a bundle and of an installed board."""

import json
from dataclasses import dataclass
from pathlib import Path

SERVICE_NAME = "l2hcount"  # This is also the name of the service's user and group.

# These paths are relative to a bundle. A release is a copy of a bundle with a virtual environment instead of wheels.
BUNDLE_DIRECTORY = "l2hcount-bundle"  # This is the bundle's top-level directory in its archive.
INSTALLER_FILE = "install.sh"
CHECKSUMS_FILE = "SHA256SUMS"
MANIFEST_FILE = "manifest.json"
PACKAGES_DIRECTORY = "packages"
WHEELS_DIRECTORY = "wheels"
CHECK_FRAMES_DIRECTORY = "check"
SITE_DIRECTORY = "site"
VENV_PYTHON = "venv/bin/python"
DEMO_SITE_FILE = "configs/site-demo.yaml"  # This path is relative to PACKAGES_DIRECTORY.

TEMPLATES_DIRECTORY = Path(__file__).resolve().parent
RELEASE_ROOT = TEMPLATES_DIRECTORY.parents[2]  # This is the bundle or release that contains the running code.

# These are absolute paths on a board.
INSTALL_DIRECTORY = Path("/opt/l2hcount")
RELEASES_DIRECTORY = INSTALL_DIRECTORY / "releases"
CURRENT_LINK = INSTALL_DIRECTORY / "current"
PREVIOUS_LINK = INSTALL_DIRECTORY / "previous"
UNDO_LOG_PATH = INSTALL_DIRECTORY / "undo.json"

# The service owns this directory, because the zone editor saves the site file and the history is stored next to it.
STATE_DIRECTORY = Path("/var/lib/l2hcount")
SITE_PATH = STATE_DIRECTORY / "site.yaml"
CACHE_DIRECTORY = STATE_DIRECTORY / "cache"
SITE_STATE_DIRECTORY = STATE_DIRECTORY / "state"

SETTINGS_DIRECTORY = Path("/etc/l2hcount")
SECRETS_PATH = SETTINGS_DIRECTORY / "secrets.env"
ALLOW_CPU_PATH = SETTINGS_DIRECTORY / "allow-cpu"
SITE_DIGEST_PATH = SETTINGS_DIRECTORY / "site.sha256"

BOARD_COMMAND_PATH = Path("/usr/local/bin/l2hcount-board")
UNITS_DIRECTORY = Path("/etc/systemd/system")
ENABLED_UNITS_DIRECTORY = UNITS_DIRECTORY / "multi-user.target.wants"
SERVICE_UNIT = "l2hcount.service"
FIRST_BOOT_UNIT = "l2hcount-first-boot.service"


@dataclass(frozen=True)
class BundleManifest:
    """The content of a bundle's manifest.json. The field names are its keys.

    Attributes:
        release: The package version, followed by a digest of every bundled file except the site's.
        jetpack: The JetPack major version.
        python: The Python version, as "major.minor".
        machine: The CPU architecture.
        model: The path of the model file, relative to the bundle.
        model_name: The model's file name on the workstation, or None if the default model was bundled.
        model_digest: The SHA-256 digest of the model file.
        counts: The FP32 count of each check frame on the workstation.
    """

    release: str
    jetpack: int
    python: str
    machine: str
    model: str
    model_name: str | None
    model_digest: str
    counts: dict[str, float]

    @classmethod
    def from_directory(cls, directory: Path) -> "BundleManifest":
        """Read the manifest of the bundle or release in `directory`."""
        return cls(**json.loads((directory / MANIFEST_FILE).read_bytes()))


def get_installer_release() -> Path:
    """Return the installed release that has the running code, which may itself be running from an unpacked bundle."""
    return RELEASES_DIRECTORY / BundleManifest.from_directory(RELEASE_ROOT).release
