"""The HTTP server for the live page, its API, and the health and metrics endpoints."""
