"""Ranking the tools of a catalog for a query, by words and by meaning."""
