"""Counting one frame: resolution selection, prediction, quality checks and head localization."""
