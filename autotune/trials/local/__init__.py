"""Runs one trial on this machine."""
