from typing import Any

import gymnasium
import numpy as np

_MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])


class Homing(gymnasium.Env):
    """Walk from a random corner of a grid to its centre, within 20 steps."""

    def __init__(self, size: int = 7) -> None:
        self._reach = size // 2
        self.observation_space = gymnasium.spaces.Box(-1, 1, (2,))
        self.action_space = gymnasium.spaces.Discrete(len(_MOVES))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._place, self._steps = self.np_random.choice([-self._reach, self._reach], 2), 0
        return self._view(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self._place = (self._place + _MOVES[action]).clip(-self._reach, self._reach)
        self._steps += 1
        distance = int(np.abs(self._place).sum())
        info = {"distance": distance, "is_success": not distance}
        return self._view(), float(not distance), not distance, self._steps == 20, info

    def _view(self) -> np.ndarray:
        return (self._place / self._reach).astype(np.float32)
