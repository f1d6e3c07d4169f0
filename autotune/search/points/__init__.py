"""The search over a job's own parameters, which comes before the search for its allocator."""
