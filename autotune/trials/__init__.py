"""Runs the user's command under the probe, on Ray workers."""
