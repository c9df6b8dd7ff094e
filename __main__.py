"""The entry for hosts that run this folder: `uv --project DIR run python __main__.py MODEL`."""

from mlx_driver.cli import main

main()
