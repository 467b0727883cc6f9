"""Atomic file writes."""

import errno
import os
import secrets
from contextlib import suppress
from functools import partial
from pathlib import Path

# A write-only directory cannot be opened, and some network and FUSE file systems cannot flush a directory.
_SYNC_UNAVAILABLE_ERRORS = (errno.EACCES, errno.EINVAL, errno.ENOTSUP)
_PRIVATE_MODE = 0o600
_DEFAULT_MODE = 0o666  # The umask reduces it.


def write_atomically(path: Path, content: bytes, *, is_private: bool = False) -> None:
    """Replace `path` with `content` atomically and durably, and create any missing directories.

    If `is_private`, only the owner can read the file at any time. Otherwise an existing file's mode is preserved.
    """
    if path.exists() and not path.is_file():  # a device or a pipe must not be replaced; a directory raises OSError
        path.write_bytes(content)
        return
    path = path.resolve()
    missing_directories = [directory for directory in path.parents if not directory.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    preserves_mode = path.exists() and not is_private
    initial_mode = _PRIVATE_MODE if is_private or preserves_mode else _DEFAULT_MODE
    try:
        with open(temporary_path, "xb", opener=partial(os.open, mode=initial_mode)) as file:
            if preserves_mode:
                temporary_path.chmod(path.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary_path.unlink()
        raise
    for directory in (path.parent, *(created.parent for created in missing_directories)):
        sync_directory(directory)


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory`, so that a file that was created or renamed in it survives a power cut."""
    try:
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _SYNC_UNAVAILABLE_ERRORS:
            raise
