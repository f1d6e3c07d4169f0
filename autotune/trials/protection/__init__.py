"""Keeps a trial from changing the files that were there before it."""

from autotune.trials.protection.shield import Shield, check, raise_shield

__all__ = ["Shield", "check", "raise_shield"]
