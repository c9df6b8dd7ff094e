"""`mlx-driver batch`: a result for each line of a file, in order."""

from mlx_driver.commands.batch.command import add_arguments, run

__all__ = ["add_arguments", "run"]
