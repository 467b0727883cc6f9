"""Outputs that append records to JSON Lines and CSV files."""

import os
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path

from runtime.common.errors import UserError
from runtime.config.flow import FLOW_MEASURES
from runtime.outputs.background_writer import quarantine_file
from runtime.outputs.base import Output
from runtime.state.records import Record, format_iso_time, round_optional
from runtime.storage.csv_format import format_csv

_REQUIRED_COLUMNS = ("time", "device", "camera", "frame", "place", "kind", "status", "count", "smoothed", "per_m2")
CSV_COLUMNS = (*_REQUIRED_COLUMNS, "position_s", "doubts", *FLOW_MEASURES, "doubt_codes", "uncertainty")
"""Add new columns at the end. An existing file retains its shorter header, unless flow values would be lost."""

_RECORD_PREFIX = '{"time"'
_MAX_FIRST_LINE_BYTES = 1000
_ZERO_CHECK_BYTES = 16


class _TextFileOutput(Output):
    """Appends records to `path`, in which `{date}` is replaced by each record's UTC date.

    The file is opened for each batch, so it may be moved at any time.
    """

    poll_interval_s = 0.5

    def __init__(self, name: str, path: Path) -> None:
        super().__init__(name)
        self._path_template = str(path)
        self._prepare_append(self._get_path(format_iso_time(time.time())), [])  # This validates an existing file.

    @abstractmethod
    def _format_records(self, path: Path, first_line: str, records: list[Record]) -> str:
        """Return the text to append to `path`, or raise `UserError` if its `first_line` indicates another format."""

    def convert_record(self, record: Record) -> Iterable[Record]:
        return (record,)

    def write_batch(self, batch: list[Record]) -> None:
        records_by_path: dict[Path, list[Record]] = {}
        for record in batch:
            records_by_path.setdefault(self._get_path(record.time), []).append(record)
        texts = {path: self._prepare_append(path, records) for path, records in records_by_path.items()}
        original_sizes: dict[Path, int] = {}
        try:
            for path, text in texts.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    original_sizes[path] = os.fstat(file.fileno()).st_size
                    file.write(text.encode(errors="backslashreplace"))
        except OSError:
            # Roll back, so that a full disk leaves no partial line and the retry writes no duplicates.
            for path, size in original_sizes.items():
                if path.is_file():
                    os.truncate(path, size)
            raise

    def _get_path(self, iso_time: str) -> Path:
        return Path(self._path_template.replace("{date}", iso_time[: len("YYYY-MM-DD")]))

    def _prepare_append(self, path: Path, records: list[Record]) -> str:
        """Return the text that appends `records` to `path`, recovering from the effects of a power failure.

        An unterminated last line is terminated. A file that starts or ends with zero bytes is quarantined.
        """
        if not path.is_file() or not path.stat().st_size:
            return self._format_records(path, "", records)
        with path.open("rb") as file:
            first_line = file.readline(_MAX_FIRST_LINE_BYTES)
            file.seek(-1, os.SEEK_END)
            last_byte = file.read()
        if any(first_line[:_ZERO_CHECK_BYTES]):
            text = self._format_records(path, first_line.decode("utf-8-sig", "replace").strip("\0\r\n "), records)
            if last_byte != b"\0":
                return text if last_byte == b"\n" else "\n" + text
        self.quarantine_messages.append(quarantine_file(path.resolve()))
        return self._format_records(path, "", records)


class JsonLinesOutput(_TextFileOutput):
    """Appends each record to a file as one line of JSON."""

    def __init__(self, path: Path) -> None:
        super().__init__("jsonl", path)

    def _format_records(self, path: Path, first_line: str, records: list[Record]) -> str:
        if not _RECORD_PREFIX.startswith(first_line[: len(_RECORD_PREFIX)]):
            raise UserError(
                f"outputs.jsonl: {path} is not a file of records, which starts with {_RECORD_PREFIX}",
                "move it, or specify another path",
            )
        return "".join(record.json_line for record in records)


class CsvOutput(_TextFileOutput):
    """Appends one CSV row to a file for each place in each record."""

    def __init__(self, path: Path) -> None:
        super().__init__("csv", path)

    def _format_records(self, path: Path, first_line: str, records: list[Record]) -> str:
        columns = tuple(first_line.split(",")) if first_line else CSV_COLUMNS
        if columns != CSV_COLUMNS[: max(len(columns), len(_REQUIRED_COLUMNS))]:
            raise UserError(
                f"outputs.csv: {path} has other columns than the expected {','.join(CSV_COLUMNS)}",
                "move it, or specify another path",
            )
        flow_keys = {key for record in records for reading in record.readings for key in reading.flow}
        if not flow_keys.issubset(columns):
            self.quarantine_messages.append(quarantine_file(path.resolve(), reason="outgrown"))
            return self._format_records(path, "", records)
        rows = [[row.get(column) for column in columns] for record in records for row in _iter_csv_rows(record)]
        return format_csv(rows if first_line else [columns, *rows])


def _iter_csv_rows(record: Record) -> Iterator[dict[str, object]]:
    for reading in record.readings:
        yield {
            "time": record.time,
            "device": record.device,
            "camera": record.camera,
            "frame": record.frame,
            "place": reading.place,
            "kind": reading.kind,
            "status": reading.status,
            **reading.serialize_counts(),
            **reading.serialize_flow(),
            "position_s": round_optional(record.position_s),
            "doubts": "; ".join(reading.doubts),
            "doubt_codes": " ".join(reading.doubt_codes),
        }
