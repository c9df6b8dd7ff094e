"""Local language and vision models on MLX, served as JSON over stdio."""

__version__ = "0.1.0"
