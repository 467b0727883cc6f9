"""Export of checkpoints to model files, compilation of model files to engines, and deployment to Jetson boards."""

import runtime  # noqa: F401  (disables telemetry before any dependency is imported)
