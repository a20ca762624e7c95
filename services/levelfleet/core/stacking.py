"""The one rule for frame stacks. It is ale-py's: oldest first, and blank before the episode."""

import numpy as np


def push(stacks: np.ndarray, newest: np.ndarray, first: np.ndarray, blank: int = 0) -> np.ndarray:
    """New stacks that end in `newest`. Entries may be frames, or numbers that stand for them."""
    pushed = np.concatenate([stacks[:, 1:], newest[:, None]], axis=1)
    pushed[first, :-1] = blank
    return pushed
