"""Computed prefixes between requests: in memory, in a managed folder and in cache files."""
