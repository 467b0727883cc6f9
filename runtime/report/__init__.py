"""A printable HTML report on recordings, or on a time range of a site's history."""

from runtime.report.command import main

__all__ = ["main"]
