"""Data loading, network definitions, training objectives, the training loop and evaluation."""

import runtime  # noqa: F401  (disables telemetry before any dependency is imported)
