"""The result, and the words for it."""
