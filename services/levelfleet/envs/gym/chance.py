"""Keeps code that draws from the global generators repeatable."""

import random
from collections.abc import Callable
from typing import TypeVar

import numpy as np

_T = TypeVar("_T")


class OwnChance:
    """Within `call`, `np.random` and `random` are generators that no one else draws from."""

    def __init__(self, python: bool = True) -> None:
        """Without `python`, it leaves `random` alone, whose state is slow to swap."""
        self._bits, self._state = np.random.MT19937(0), random.getstate() if python else None

    def call(self, seed: int | None, work: Callable[[], _T]) -> _T:
        outer_bits, outer_state = np.random.get_bit_generator(), self._state and random.getstate()
        np.random.set_bit_generator(self._bits)
        try:
            if self._state:
                random.setstate(self._state)
            if seed is not None:
                (seed_globals if self._state else np.random.seed)(seed)
            return work()
        finally:
            np.random.set_bit_generator(outer_bits)
            if outer_state:
                self._state = random.getstate()
                random.setstate(outer_state)


def seed_globals(seed: int) -> None:
    np.random.seed(seed)
    random.seed(seed)
