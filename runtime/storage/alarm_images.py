"""The SQLite file that stores the heat maps and frames captured around each raised alarm."""

import json
import sqlite3
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime.storage.durations import DAY_S

MAX_TOTAL_BYTES = 200_000_000

_SETUP_STATEMENTS = (
    "PRAGMA auto_vacuum = FULL",
    "PRAGMA secure_delete = ON",
    """CREATE TABLE IF NOT EXISTS pictures
       (alarm TEXT, raised TEXT, camera TEXT, unix_s REAL, kept_s REAL, bytes INTEGER, heat TEXT, jpeg TEXT)""",
)
_DELETE_EXPIRED_JPEGS = "UPDATE pictures SET jpeg = NULL, bytes = length(heat) WHERE kept_s <= ? AND jpeg IS NOT NULL"
_DELETE_OLDEST_OVER_LIMIT = """
    DELETE FROM pictures WHERE rowid IN (
        SELECT id FROM (SELECT rowid AS id, sum(bytes) OVER (ORDER BY rowid DESC) AS total FROM pictures)
        WHERE total > ?
    )"""

_database_lock = threading.Lock()


class CorruptAlarmImagesError(sqlite3.DatabaseError):
    """Raised when the file is not a valid database of alarm images."""


@dataclass(frozen=True)
class CameraCapture:
    """One camera's encoded heat map and frame at the time `unix_s`.

    Attributes:
        heat_map_fields: The JSON fields that describe the heat map, the frame's size and the watched outlines.
        jpeg: The frame as a base64-encoded JPEG, or None if frames are not stored.
    """

    camera: str
    unix_s: float
    heat_map_fields: dict[str, Any]
    jpeg: str | None


@dataclass(frozen=True)
class AlarmImage:
    """A capture that belongs to the `alarm` that was raised at the ISO 8601 time `raised_time`."""

    alarm: str
    raised_time: str
    capture: CameraCapture


def read_alarm_images(
    path: Path, alarm: str, raised_time: str, current_alarms: Collection[str] = ()
) -> list[CameraCapture]:
    """Return the captures of the `alarm` that was raised at `raised_time`, ordered by camera and time.

    A renamed alarm's captures have its former name, which is the only one at that time outside `current_alarms`.
    """
    if not path.exists():
        return []
    query = "SELECT camera, unix_s, heat, jpeg FROM pictures WHERE alarm = ? AND raised = ? ORDER BY camera, unix_s"
    with _open_database(path) as database:
        names = {name for (name,) in database.execute("SELECT alarm FROM pictures WHERE raised = ?", (raised_time,))}
        former_names = names - set(current_alarms)
        stored_name = former_names.pop() if alarm not in names and len(former_names) == 1 else alarm
        rows = database.execute(query, (stored_name, raised_time)).fetchall()
    return [CameraCapture(camera, unix_s, json.loads(heat_json), jpeg) for camera, unix_s, heat_json, jpeg in rows]


def write_alarm_images(
    path: Path, images: Iterable[AlarmImage], retention_days: float, jpeg_retention_days: float, trusted_now_s: float
) -> None:
    """Insert `images`, then delete expired data and the oldest rows that exceed `MAX_TOTAL_BYTES`.

    Args:
        path: The database file, which is created if it does not exist.
        images: The images to insert. Pass none to apply only the retention limits.
        retention_days: The age at which a row is deleted.
        jpeg_retention_days: The age at which a row's frame is deleted. 0 deletes every frame.
        trusted_now_s: The Unix time from which ages are measured, or -inf if the clock is not trusted yet.
    """
    now_s = time.time()
    jpeg_cutoff_s = trusted_now_s - jpeg_retention_days * DAY_S if jpeg_retention_days else float("inf")
    with _open_database(path) as database:
        for image in images:
            capture = image.capture
            heat_json = json.dumps(capture.heat_map_fields)
            size_bytes = len(heat_json) + len(capture.jpeg or "")
            key = (image.alarm, image.raised_time, capture.camera, capture.unix_s)
            row = (*key, now_s, size_bytes, heat_json, capture.jpeg)
            database.execute("INSERT INTO pictures VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
        database.execute(_DELETE_EXPIRED_JPEGS, (jpeg_cutoff_s,))
        database.execute("DELETE FROM pictures WHERE kept_s < ?", (trusted_now_s - retention_days * DAY_S,))
        database.execute(_DELETE_OLDEST_OVER_LIMIT, (MAX_TOTAL_BYTES,))


@contextmanager
def _open_database(path: Path) -> Iterator[sqlite3.Connection]:
    """Open `path` for one transaction. A new file is readable only by its owner."""
    if not path.exists():
        path.touch(0o600)
    try:
        with _database_lock, closing(sqlite3.connect(path)) as database, database:
            for statement in _SETUP_STATEMENTS:
                database.execute(statement)
            yield database
    except sqlite3.DatabaseError as error:
        if type(error) is sqlite3.DatabaseError:  # Only SQLITE_CORRUPT and SQLITE_NOTADB have no subclass.
            raise CorruptAlarmImagesError(str(error)) from None
        raise
