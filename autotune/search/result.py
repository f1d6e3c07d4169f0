"""The result of a search, under the name by which programs import it."""

from autotune.model.result import SearchResult

__all__ = ["SearchResult"]
