"""Persistent data: the history database, its rollups and export, and uploaded models."""
