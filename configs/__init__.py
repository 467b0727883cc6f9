"""Training recipes and example site files."""
