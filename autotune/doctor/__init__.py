"""Checks what this machine can do, by doing it."""
