"""Sizes that recur, so that compiled steps and MLX's kernel plans are used again."""


def fine(size: int) -> int:
    """Exact up to 8, and then at most a quarter too large: padding costs real work."""
    step = max((1 << (size - 1).bit_length()) // 8, 1)
    return -(-size // step) * step


def coarse(size: int, least: int) -> int:
    """A power of two, for a dimension whose padding is cheap."""
    return max(1 << (size - 1).bit_length(), least)
