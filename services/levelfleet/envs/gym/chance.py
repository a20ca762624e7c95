"""Keeps code that draws from the global generators repeatable."""

import random
from collections.abc import Callable
from typing import TypeVar

import numpy as np

_T = TypeVar("_T")


class OwnChance:
    """Within `call`, `np.random` and `random` are generators that no one else draws from."""

    def __init__(self) -> None:
        self._bits, self._state = np.random.MT19937(0), random.getstate()

    def call(self, seed: int | None, work: Callable[[], _T]) -> _T:
        outer_bits, outer_state = np.random.get_bit_generator(), random.getstate()
        np.random.set_bit_generator(self._bits)
        try:
            if seed is None:
                random.setstate(self._state)
            else:
                seed_globals(seed)
            return work()
        finally:
            self._state = random.getstate()
            np.random.set_bit_generator(outer_bits)
            random.setstate(outer_state)


def seed_globals(seed: int) -> None:
    np.random.seed(seed)
    random.seed(seed)
