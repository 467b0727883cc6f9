"""Commands that reproduce the measurements in the documentation."""

import runtime  # noqa: F401  (disables telemetry before any dependency is imported)
