"""Image health checks: frozen frames, and covered or changed camera views."""
