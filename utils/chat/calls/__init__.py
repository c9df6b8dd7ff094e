"""The description of a syntax for tool calls, and the reader that follows one."""
