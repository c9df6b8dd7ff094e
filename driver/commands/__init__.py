"""The subcommands of `mlx-driver`."""
