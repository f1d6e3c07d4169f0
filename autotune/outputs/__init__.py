"""What a search gives its readers. No output judges."""
