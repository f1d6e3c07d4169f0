"""Follows the processes of a trial: their steps, memory and losses."""
