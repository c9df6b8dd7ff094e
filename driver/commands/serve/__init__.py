"""`mlx-driver serve`: OpenAI's and Anthropic's APIs, translated to the Python client's calls."""

from mlx_driver.commands.serve.command import add_arguments, run

__all__ = ["add_arguments", "run"]
