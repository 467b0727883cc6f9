"""The durations on which the history is based. A site with no history imports them without loading SQLite."""

QUARTER_HOUR_S = 900
HOUR_S = 3600
DAY_S = 86400
GAP_TOLERANCE_S = 0.05
"""The longest time between two rows that is not a gap."""
MAX_ROW_OVERHANG_S = 60
"""A row's crossings are attributed to its start. They are uncertain if more than this lies in a later period."""
