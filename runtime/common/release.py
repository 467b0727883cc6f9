"""The identity of the running release."""

import os
from importlib.metadata import version

RELEASE_VARIABLE = "L2HCOUNT_RELEASE"
"""The environment variable in which a board's service receives the name of its bundle's release."""
SHORT_DIGEST_LENGTH = 12
"""The number of hexadecimal digits with which a digest is displayed."""


def get_release() -> str:
    """Return the release of a board's service, such as "0.3.0-3f2a9c01b7de", or elsewhere the package's version."""
    return os.environ.get(RELEASE_VARIABLE) or version("l2hcount")
