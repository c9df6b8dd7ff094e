"""Model state per sequence, and its reuse between requests."""
