"""The site file's schema, its validation, and in-place editing. This package starts no camera, model or server."""
