"""`mlx-driver run`: the driver for a person at a terminal."""

from mlx_driver.commands.run.command import add_arguments, run

__all__ = ["add_arguments", "run"]
