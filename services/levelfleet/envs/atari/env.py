"""Atari through ale-py's vector env. Frames come one at a time; whoever acts stacks them."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from ale_py import Action, ALEInterface, LoggerMode, roms
from ale_py.vector_env import AtariVectorEnv

from levelfleet.core.levels import UNSEEDED
from levelfleet.core.spaces import Spaces
from levelfleet.envs.atari.spec import AtariSpec
from levelfleet.envs.base import BatchedEnv, Outcome

FRAME_SHAPE = (84, 84, 1)
MAX_FRAMES = 108_000

ALEInterface.setLoggerMode(LoggerMode.Error)


class AtariEnv(BatchedEnv):
    """An episode is a whole game. A lost life is only reported, and the score is not clipped."""

    _screen: ClassVar[dict[str, Any]] = {}
    _spec: AtariSpec

    def _open(self, rng: np.random.Generator) -> Spaces:
        self._lives, self._must_fire = np.zeros(self.slots, np.int32), np.zeros(self.slots, bool)
        spec = self._spec
        self._env: Any = AtariVectorEnv(
            spec.game,
            self.slots,
            num_threads=min(self._cores, self.slots),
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
        actions = self._env.ale.get_action_set()
        self._fire = fire_action(spec, actions)
        return Spaces(FRAME_SHAPE, "uint8", len(actions))

    def _begin(self, slots: list[int], finished: np.ndarray) -> np.ndarray:
        seeds, unseeded = self.levels, self.levels == UNSEEDED  # ale-py reads -1 the same way
        if self._first_seeds is not None:
            seeds, self._first_seeds = np.where(unseeded, self._first_seeds, seeds), None
        # A finished game has restarted by itself. Seeding it again reloads the ROM, which is slow.
        due = np.zeros(self.slots, bool)
        due[slots], self._must_fire[slots] = ~(finished & unseeded)[slots], False
        if due.any():
            self._screens, info = self._env.reset(seed=seeds[due], options={"reset_mask": due})
            self._lives = np.where(due, info["lives"], self._lives)
        return self._screens[slots, 0, :, :, None]

    def _send(self, actions: np.ndarray) -> None:
        if self._fire is not None:
            actions = np.where(self._must_fire, self._fire, actions)
        self._env.send(actions.astype(np.int32))
        # ale-py always steps on threads of its own. Waiting keeps several envs to one core.
        self._received = self._env.recv() if self._cores == 1 else None

    def _receive(self) -> Outcome:
        self._screens, rewards, terminated, timed_out, info = self._received or self._env.recv()
        frames, ended = self._screens, terminated | timed_out
        if ended.any():
            frames = frames.copy()
            frames[ended] = info["final_obs"][ended]
        self._must_fire, self._lives = (info["lives"] < self._lives) & ~ended, info["lives"]
        life_lost = self._must_fire & self._spec.life_signal
        never = np.zeros(self.slots, bool)
        return Outcome(frames[:, 0, :, :, None], rewards, terminated, timed_out, never, life_lost)

    def _close(self) -> None:
        del self._env  # ale-py has no other way to end its threads


class AtariCamera(AtariEnv):
    _screen: ClassVar[dict[str, Any]] = {"grayscale": False, "img_height": 210, "img_width": 160}
    frames_per_second: float

    def picture(self) -> np.ndarray:
        return self._screens[0, 0].copy()


def fire_action(spec: AtariSpec, actions: Sequence[Action]) -> int | None:
    """What is played in place of the first action of each new life, if anything."""
    return (
        list(actions).index(Action.FIRE) if spec.fire_on_life and Action.FIRE in actions else None
    )


def action_names(spec: AtariSpec) -> list[str]:
    console = ALEInterface()
    console.loadROM(str(roms.get_rom_path(spec.game)))
    full = spec.full_action_space
    return [
        a.name for a in (console.getLegalActionSet() if full else console.getMinimalActionSet())
    ]
