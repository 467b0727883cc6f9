"""Test scenes, line-crossing scoring and the detector baseline for `benchmarks.flow`."""
