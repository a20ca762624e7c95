"""Atari through ale-py's vector env. Frames come one at a time; whoever acts stacks them."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from ale_py import ALEInterface, LoggerMode, roms
from ale_py.vector_env import AtariVectorEnv

from levelfleet.envs.base import UNSEEDED, BatchedEnv, Outcome
from levelfleet.spaces import Spaces
from levelfleet.spec.envs import AtariSpec

FRAME_SHAPE = (84, 84, 1)
MAX_FRAMES = 108_000

ALEInterface.setLoggerMode(LoggerMode.Error)


class AtariEnv(BatchedEnv):
    """An episode is a whole game. A lost life is only reported, and the score is not clipped."""

    _screen: ClassVar[dict[str, Any]] = {}

    def __init__(
        self, spec: AtariSpec, slots: int, next_level: Callable[[int], int], seed: int
    ) -> None:
        self._spec = spec
        self._lives = np.zeros(slots, np.int32)
        super().__init__(spec, slots, next_level, seed)

    def _open(self, rng: np.random.Generator) -> Spaces:
        spec = self._spec
        self._env: Any = AtariVectorEnv(
            spec.game,
            self.slots,
            num_threads=1,
            autoreset_mode="SameStep",
            stack_num=1,
            frameskip=spec.frame_skip,
            maxpool=spec.frame_skip > 1,
            noop_max=spec.noop_max,
            use_fire_reset=spec.fire_on_reset,
            repeat_action_probability=spec.sticky_actions,
            full_action_space=spec.full_action_space,
            max_num_frames_per_episode=MAX_FRAMES,
            reward_clipping=False,
            **self._screen,
        )
        self._first_seeds: np.ndarray | None = rng.integers(2**31 - 1, size=self.slots)
        return Spaces(FRAME_SHAPE, "uint8", len(self._env.ale.get_action_set()))

    def _begin(self, slots: np.ndarray, finished: np.ndarray) -> np.ndarray:
        seeds, unseeded = self.levels, self.levels == UNSEEDED  # ale-py reads -1 the same way
        if self._first_seeds is not None:
            seeds, self._first_seeds = np.where(unseeded, self._first_seeds, seeds), None
        # A finished game has restarted by itself. Seeding it again reloads the ROM, which is slow.
        slots = slots & ~(finished & unseeded)
        if slots.any():
            self._screens, info = self._env.reset(seed=seeds[slots], options={"reset_mask": slots})
            self._lives = np.where(slots, info["lives"], self._lives)
        return self._screens[:, 0, :, :, None]

    def _advance(self, actions: np.ndarray) -> Outcome:
        self._screens, rewards, terminated, timed_out, info = self._env.step(actions)
        frames, ended = self._screens.copy(), terminated | timed_out
        if ended.any():
            frames[ended] = info["final_obs"][ended]
        life_lost = (info["lives"] < self._lives) & ~ended & self._spec.life_signal
        self._lives = info["lives"]
        never = np.zeros(self.slots, bool)
        return Outcome(frames[:, 0, :, :, None], rewards, terminated, timed_out, never, life_lost)


class AtariCamera(AtariEnv):
    _screen: ClassVar[dict[str, Any]] = {"grayscale": False, "img_height": 210, "img_width": 160}
    frames_per_second: float

    def picture(self) -> np.ndarray:
        return self._screens[0, 0].copy()


def action_names(spec: AtariSpec) -> list[str]:
    console = ALEInterface()
    console.loadROM(str(roms.get_rom_path(spec.game)))
    full = spec.full_action_space
    return [
        a.name for a in (console.getLegalActionSet() if full else console.getMinimalActionSet())
    ]
