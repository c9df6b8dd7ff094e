"""Checks of chat templates and JSON Schemas that need no model's weights."""
