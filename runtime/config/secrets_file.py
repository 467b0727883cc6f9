"""Secrets files, which define a site file's `${NAME}` variables with one `NAME=value` assignment per line."""

import re
from collections.abc import Mapping
from pathlib import Path

from runtime.common.errors import UserError
from runtime.common.files import write_atomically

SECRETS_FILE_SUFFIX = ".secrets.env"

_ASSIGNMENT_PATTERN = re.compile(r"""(?:export\s+)?([A-Za-z_]\w*)\s*=\s*(?:"(.*)"|'(.*)'|([^\s"'].*)|)""", re.ASCII)


def get_secrets_path(site_path: Path) -> Path:
    """Return the path of the secrets file beside `site_path`: `north.secrets.env` for `north.yaml`."""
    return site_path.with_name(site_path.stem + SECRETS_FILE_SUFFIX)


def read_site_secrets(site_path: Path) -> dict[str, str]:
    """Return the variables in the secrets file beside `site_path`, or an empty dictionary if there is none."""
    path = get_secrets_path(site_path)
    return read_secrets(path) if path.exists() else {}


def read_secrets(path: Path) -> dict[str, str]:
    """Return the variables in the file at `path`.

    Values are literal, except that one pair of enclosing quotes is removed. Error messages never include a value.
    """
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text", "save it as UTF-8") from None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}", "check the path and its permissions") from None
    values = {}
    for line_number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        match = _ASSIGNMENT_PATTERN.fullmatch(line)
        if not match or "\0" in line:
            raise UserError(f"{path} line {line_number} is not NAME=value", "fix it, or comment it out with #")
        if re.search(r"\s#", match[4] or ""):
            raise UserError(
                f"{path} line {line_number} may end in a comment",
                "move the comment to its own line, or quote the value",
            )
        if match[1] in values:
            raise UserError(f"{path} line {line_number} sets {match[1]} a second time", "remove one of the assignments")
        values[match[1]] = match[2] or match[3] or match[4] or ""
    return values


def update_secrets(path: Path, changes: Mapping[str, str | None]) -> None:
    """Assign the variables in `changes`, or remove those whose value is None, and retain the file's other lines.

    The file is created if necessary, and is always left readable only by its owner.
    """
    assignments = [f'{name}="{value}"' for name, value in changes.items() if value is not None]
    if any(re.search(r"[\0\r\n\ud800-\udfff]", assignment) for assignment in assignments):
        raise UserError("a secret contains a line break or an invalid character", "enter it on one line")
    old_text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
    retained_lines = [
        line
        for line in (old_text.removesuffix("\n").split("\n") if old_text else ())
        if not (match := _ASSIGNMENT_PATTERN.fullmatch(line.strip())) or match[1] not in changes
    ]
    write_atomically(path, "".join(f"{line}\n" for line in (*retained_lines, *assignments)).encode(), is_private=True)
