"""The search: record, screen, confirm, export. `pipeline.run_search` is the way in."""
