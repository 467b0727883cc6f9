"""Post-training quantization: frame selection, activation ranges, reduced-precision graphs and count drift."""

import runtime  # noqa: F401  (disables telemetry before any dependency is imported)
