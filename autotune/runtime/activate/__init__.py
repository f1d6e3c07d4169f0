"""Switches the allocator and the probe on when the job imports torch."""
