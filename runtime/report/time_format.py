"""Time spans, and the formatting of times, durations and axis ticks for a report."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone, tzinfo

from runtime.storage.durations import DAY_S

_TICK_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)
_MAX_TICK_COUNT = 8
_MAX_DAYS_WITH_DAILY_TICKS = 100


@dataclass(frozen=True)
class TimeSpan:
    """The interval from `start_s` to `end_s`, in Unix seconds."""

    start_s: float
    end_s: float

    @classmethod
    def from_union(cls, spans: Iterable["TimeSpan"]) -> "TimeSpan":
        """Return the shortest span that contains all of `spans`."""
        spans = list(spans)
        return cls(min(span.start_s for span in spans), max(span.end_s for span in spans))

    @property
    def length_s(self) -> float:
        return self.end_s - self.start_s


def format_duration(seconds: float) -> str:
    """Return `seconds` in its two largest units, such as "1 min 30 s". A positive value is never shown as 0."""
    if 0 < seconds < 0.1:
        return "under 0.1 s"
    if seconds < 59.95:
        return f"{round(seconds, 1):g} s"
    minutes, remaining_s = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {remaining_s} s" if remaining_s else f"{minutes} min"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours < 24:
        return f"{hours} h {minutes} min" if minutes else f"{hours} h"
    days, hours = divmod(round(seconds / 3600), 24)
    return f"{days} d {hours} h" if hours else f"{days} d"


def format_position(seconds: float) -> str:
    """Return an offset of `seconds` into a recording as H:MM:SS."""
    minutes, remaining_s = divmod(math.floor(seconds + 1e-3), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{remaining_s:02}"


@dataclass(frozen=True)
class TimeFormatter:
    """Formats Unix times in `time_zone`, or as positions in the recordings if `time_zone` is None."""

    time_zone: tzinfo | None = timezone.utc

    def format_time(self, unix_s: float) -> str:
        """Return the date and time. A named zone adds its abbreviation, since daylight saving time repeats an hour."""
        if not self.time_zone:
            return format_position(unix_s)
        local_time = datetime.fromtimestamp(round(unix_s, 3), self.time_zone)
        abbreviation = "" if isinstance(self.time_zone, timezone) else f" {local_time:%Z}"
        return f"{local_time:%Y-%m-%d %H:%M:%S}{abbreviation}"

    def compute_ticks(self, span: TimeSpan) -> list[tuple[float, str]]:
        """Return the Unix time and the label of each tick of a time axis over `span`, at round local times."""
        step_s = next((step_s for step_s in _TICK_STEPS_S if span.length_s / step_s <= _MAX_TICK_COUNT), None)
        if self.time_zone and not step_s:
            return self._compute_date_ticks(span)
        step_s = step_s or DAY_S * math.ceil(span.length_s / DAY_S / _MAX_TICK_COUNT)
        utc_offset = datetime.fromtimestamp(span.start_s, self.time_zone or timezone.utc).utcoffset()
        offset_s = (utc_offset or timedelta()).seconds
        indices = range(math.ceil((span.start_s + offset_s) / step_s), int((span.end_s + offset_s) // step_s) + 1)
        times_s = [index * step_s - offset_s for index in indices]
        if not self.time_zone:
            return [(time_s, format_position(time_s)) for time_s in times_s]
        pattern = "%H:%M:%S" if step_s < 60 else "%H:%M" if span.length_s <= DAY_S else "%d %b %H:%M"
        return [(time_s, datetime.fromtimestamp(time_s, self.time_zone).strftime(pattern)) for time_s in times_s]

    def _compute_date_ticks(self, span: TimeSpan) -> list[tuple[float, str]]:
        """Return ticks at local midnight. For a long `span`, only the first days of months are candidates."""
        first_ordinal = datetime.fromtimestamp(span.start_s, self.time_zone).toordinal()
        last_ordinal = datetime.fromtimestamp(span.end_s, self.time_zone).toordinal()
        days = [date.fromordinal(ordinal) for ordinal in range(first_ordinal, last_ordinal + 1)]
        pattern = "%a %d %b"
        if len(days) > _MAX_DAYS_WITH_DAILY_TICKS:
            days = [day for day in days if day.day == 1]
            pattern = "%b %Y"
        midnights = [datetime(day.year, day.month, day.day, tzinfo=self.time_zone) for day in days]
        ticks = [(midnight.timestamp(), midnight.strftime(pattern)) for midnight in midnights]
        ticks = [(time_s, label) for time_s, label in ticks if time_s >= span.start_s]
        return ticks[:: math.ceil(len(ticks) / _MAX_TICK_COUNT)]
