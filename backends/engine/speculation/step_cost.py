"""Learns what further tokens add to a step's time, from the steps that run anyway.

The cost is not linear. A few tokens are nearly free while a step waits on memory, and on a GPU the
first draft token costs the overlap with the next step. So each range of tokens has its own share.
"""

import math

import numpy as np

PRIOR_SHARE, LEAST_SHARE = 0.1, 0.01
_STARTS = np.array([0, 1, 3, 6, 10])  # Of the ranges. The last has no end.
_WIDTHS = np.diff(_STARTS, append=1 << 30)
_NOISE = 0.1**2  # The variance of one timing's logarithm.
_DRIFT = 0.04  # How far each figure may move in a step, relative to itself.
_RELAXING = 0.004


class StepCost:
    """A Kalman filter over the logarithm of a plain step's time, and each range's share of it."""

    def __init__(self) -> None:
        self._guess = np.array([0.0, *[PRIOR_SHARE] * len(_STARTS)])
        self._doubt = np.zeros((len(self._guess),) * 2)
        self._doubt[1:, 1:] = 0.1**2 * (1 + np.eye(len(_STARTS)))  # Shares tend to be alike.
        self._batch: object = None

    @property
    def plain_seconds(self) -> float:
        return math.exp(self._guess[0])

    def shares(self, extra: int, count: int) -> list[float]:
        """What each of `count` more tokens adds to a step that has `extra` already."""
        ranges = _STARTS.searchsorted(np.arange(extra, extra + count), "right")
        shares: list[float] = self._guess[ranges].tolist()
        return shares

    def record(self, batch: object, extra: int, seconds: float) -> None:
        """A step of `batch` took `seconds`, with `extra` tokens beyond one for each sequence."""
        guess = self._guess
        doubt = self._doubt + np.diag(np.square(_DRIFT * np.array([0.5, *guess[1:]])))
        if batch != self._batch:
            self._batch, doubt[0, 0] = batch, doubt[0, 0] + 100
        counts = np.clip(extra - _STARTS, 0, _WIDTHS)
        ratio = 1 + counts @ guess[1:]
        slope = np.concatenate([[1], counts / ratio])
        error = math.log(seconds / ratio) - guess[0]
        # What is far from all expectation is more likely a busy machine than a lesson on shares.
        doubt[0, 0] += max(error**2 / 4 - slope @ doubt @ slope - _NOISE, 0) * 4
        spread = doubt @ slope
        gain = spread / (slope @ spread + _NOISE)
        guess += gain * error
        self._doubt = doubt - np.outer(gain, spread)
        # A share that is too high must not end drafting, and measuring, for good.
        guess[1:] -= _RELAXING * (counts == 0) * np.maximum(guess[1:] - PRIOR_SHARE, 0)
        guess[1:] = np.maximum(guess[1:], LEAST_SHARE)
