"""The checks of `mlx-driver verify`. They see the driver only as a host does."""
