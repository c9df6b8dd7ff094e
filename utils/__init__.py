"""Wire types, prompts and text handling. Nothing here imports MLX."""
