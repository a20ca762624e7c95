"""One Procgen level that can be saved and rewound."""

import numpy as np

from levelfleet.envs.procgen.batch import MAX_STATE_BYTES
from levelfleet.envs.procgen.env import stock_env
from levelfleet.envs.procgen.spec import ProcgenSpec


class Simulator:
    """It calls Procgen's C interface itself, as gym3's copies would cost a third of a step.

    Once an episode has ended, only `restore` makes sense.
    """

    def __init__(self, spec: ProcgenSpec, level: int) -> None:
        self._env = env = stock_env(spec, level)
        self._library, self._handle = env._c_lib, env._c_env
        self._buffer = env._ffi.new(f"char[{MAX_STATE_BYTES}]")
        self._action, self._reward, self._first = env._ac["action"], env._rew, env._first
        self.max_length = spec.max_episode_steps or 2**31
        self.frame: np.ndarray = env._ob["rgb"][0]
        """A view, which the next step overwrites."""
        self.initial_state = b"" if spec.use_generated_assets else self.save()  # Procgen would die
        self.steps = 0
        """All that it has ever taken."""

    def close(self) -> None:
        self._env.close()

    def save(self) -> bytes:
        length = self._library.get_state(self._handle, 0, self._buffer, MAX_STATE_BYTES)
        return self._env._ffi.buffer(self._buffer, length)[:]

    def restore(self, state: bytes) -> None:
        self._library.set_state(self._handle, 0, state, len(state))

    def step(self, action: int) -> tuple[float, bool]:
        """The reward, and whether the game ended the episode."""
        self._action[0] = action
        self._library.libenv_act(self._handle)
        self._library.libenv_observe(self._handle)
        self.steps += 1
        return self._reward.item(), self._first.item()

    @property
    def completed(self) -> bool:
        """Whether the last step completed the level."""
        return bool(self._env._info["prev_level_complete"][0])
