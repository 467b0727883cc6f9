"""The benchmark of the host's work around the network. Run it with `python -m benchmarks.host`."""
