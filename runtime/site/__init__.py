"""Execution of a site: loading its file, assembling its components, and reloading them while it runs."""
