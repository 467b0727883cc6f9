"""Crowd movement: line crossings, speed and waiting time in zones, and crowd safety measures."""
