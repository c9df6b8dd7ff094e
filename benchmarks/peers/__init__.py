"""The programs under test, each behind its own interface."""
