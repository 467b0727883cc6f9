"""The training loop, its run directory, adaptation and experiment tables."""
