"""The routes of the HTTP API, grouped by purpose."""
