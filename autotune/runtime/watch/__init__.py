"""Follows a job outside any search: the watcher, and the recording of `autotune record`."""
