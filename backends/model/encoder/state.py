"""An encoder keeps nothing between passes, but for how far a job has come."""

from mlx_driver.backends.kv.state import State
from mlx_driver.backends.model.encoder.texts import Texts


class TextsState(State):
    def __init__(self, texts: Texts, length: int) -> None:
        super().__init__([], [], None, length)
        self.texts = texts
