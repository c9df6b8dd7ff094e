"""The only code that imports MLX."""
