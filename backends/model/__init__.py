"""Models from mlx-lm and mlx-vlm: loading, probing and running them."""
