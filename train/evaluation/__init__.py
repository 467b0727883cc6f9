"""Evaluation of a model on labelled images, and calibration of its count intervals."""
