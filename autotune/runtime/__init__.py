"""Code that runs inside the user's process. It imports the standard library and torch only."""
