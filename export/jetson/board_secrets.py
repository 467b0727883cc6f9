"""The secrets that an installation gives to the board's service."""

from export.jetson.layout import SECRETS_PATH
from runtime.config.secrets_file import read_secrets


def read_board_secrets() -> dict[str, str]:
    """Return the variables in the board's installed secrets file, or an empty dictionary if there is none."""
    return read_secrets(SECRETS_PATH) if SECRETS_PATH.exists() else {}
