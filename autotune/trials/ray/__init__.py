"""Places trials on Ray workers."""
