"""The type of the `time_zone` settings, and the machine's time zone, which is their default."""

import os
from datetime import datetime, timedelta, timezone, tzinfo
from pathlib import Path
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator

from runtime.common.errors import SettingsError

_LOCAL_TIME_PATH = Path("/etc/localtime")


def _parse_time_zone(value: Any) -> ZoneInfo:
    if time_zone := find_time_zone(str(value)):
        return time_zone
    raise SettingsError(f"expected a time zone name such as Europe/Paris or UTC, got {value!r}")


TimeZoneSetting = Annotated[ZoneInfo, BeforeValidator(_parse_time_zone)]


class _UnnamedLocalTimeZone(tzinfo):
    """The C library's local time, for a machine that defines it by a POSIX rule or by a copied file."""

    def utcoffset(self, time: datetime | None) -> timedelta | None:
        return time.replace(tzinfo=None).astimezone().utcoffset() if time else None

    def tzname(self, time: datetime | None) -> str | None:
        return time.replace(tzinfo=None).astimezone().tzname() if time else None

    def dst(self, time: datetime | None) -> None:
        return None

    def fromutc(self, time: datetime) -> datetime:
        return datetime.fromtimestamp(time.replace(tzinfo=timezone.utc).timestamp()).replace(tzinfo=self)

    def __str__(self) -> str:
        return "local time"


def get_machine_time_zone() -> tzinfo:
    """Return the time zone that `$TZ` or /etc/localtime defines. Its `str` is the IANA name, if it has one."""
    definition = os.environ.get("TZ", str(_LOCAL_TIME_PATH.resolve()) if _LOCAL_TIME_PATH.exists() else "")
    name = definition.removeprefix(":").rpartition("zoneinfo/")[2] or "UTC"
    return find_time_zone(name) or _UnnamedLocalTimeZone()


def find_time_zone(name: str) -> ZoneInfo | None:
    """Return the time zone whose IANA name is `name`, or None if there is none."""
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        return None
