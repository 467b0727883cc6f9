"""Rewrites validation errors with the page's labels in place of the site file's keys."""

import re

from runtime.common.errors import ErrorMessage, SettingsError
from runtime.config.editing import NOT_SAVED_ORIGIN
from runtime.web.settings_entries import MEASURE_LABELS

_SECTION_LABELS = {"cameras": "camera", "groups": "group", "alarms": "alarm"}
_OMITTED_LAST_KEYS = ("watch", "measure", "zones", "ignore", "lines")
_LABELS_BY_PHRASE = {
    "area_m2": "area",
    "camera_height_m": "camera height",
    "clear_below": '"Clear below"',
    "'above'": '"Raise above"',
    "hold_s": '"Seconds that it must last"',
    "window_s": '"Seconds over which the rise is taken"',
    "max_fps": '"Most counts a second"',
    "have its camera measure movement": 'set its camera\'s "Speed, waiting and jams" to "Measured"',
    "measure to count": 'measure to "People"',
    "density needs": '"People per m²" needs',
    **{f"measure {name!r}": f'measure "{label.capitalize()}"' for name, label in MEASURE_LABELS.items()},
    **{name: f'"{label.capitalize()}"' for name, label in MEASURE_LABELS.items() if "_" in name},
}
_PHRASE_PATTERN = re.compile(rf"(?<![\w'/])({'|'.join(map(re.escape, _LABELS_BY_PHRASE))})(?![\w'])")


def replace_keys_with_labels(message: str) -> str:
    """Return `message` with each key and measure name replaced by its label. Quoted place names are unchanged."""
    return _PHRASE_PATTERN.sub(lambda match: _LABELS_BY_PHRASE[match[0]], message)


def format_settings_error(error: SettingsError) -> str:
    """Format `error` for the page, unless it is an error in the saved file rather than in an edit."""
    if error.origin not in ("", NOT_SAVED_ORIGIN):
        return error.message
    keys = list(error.key_path)
    location = ".".join(keys)
    if len(keys) > 1 and keys[0] in _SECTION_LABELS:
        end_index = -1 if len(keys) > 2 and keys[-1] in _OMITTED_LAST_KEYS else None
        location = f"{_SECTION_LABELS[keys[0]]} {'.'.join(keys[1:end_index])}"
    cause = f"{location}: {error.detail}" if location else error.detail
    return ErrorMessage(replace_keys_with_labels(cause), replace_keys_with_labels(error.page_remedy))
