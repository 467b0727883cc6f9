"""The state of a site: readings, totals, alarms and events. One thread modifies it, and others read snapshots."""
