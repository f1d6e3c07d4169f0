"""Says where a job's memory goes, and whether an allocator can help."""

from autotune.diagnosis.analysis import diagnose
from autotune.diagnosis.records import Answer, Brief, Diagnosis, Finding

__all__ = ["Answer", "Brief", "Diagnosis", "Finding", "diagnose"]
