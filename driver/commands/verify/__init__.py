"""The checks of `mlx-driver verify`. They see the driver only as a host does."""

from mlx_driver.commands.verify.command import add_arguments, run

__all__ = ["add_arguments", "run"]
