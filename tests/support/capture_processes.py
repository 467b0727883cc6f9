"""Finds the capture processes of an application."""

from benchmarks.processes import list_child_pids


def list_capture_pids(application_pid):
    """Return the IDs of the grandchildren of `application_pid`, which its fork server has started."""
    return [pid for child_pid in list_child_pids(application_pid) for pid in list_child_pids(child_pid)]
