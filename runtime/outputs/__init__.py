"""Destinations of records and events. Each output has its own thread, and is imported only if a site uses it."""
