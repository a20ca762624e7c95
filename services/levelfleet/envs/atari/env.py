"""Atari through ale-py's vector env. Frames come one at a time; whoever acts stacks them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ale_py import Action, ALEInterface, LoggerMode
from ale_py.vector_env import AtariVectorEnv

from levelfleet.core.levels import UNSEEDED
from levelfleet.envs.atari.spec import AtariSpec
from levelfleet.envs.base import BatchedEnv, KeyBindings, RawStep

MAX_FRAMES = 108_000
FRAMES_PER_SECOND = 60
_WHOLE_SCREEN: dict[str, Any] = {"grayscale": False, "img_height": 210, "img_width": 160}
_KEYS = {"UP": "up", "DOWN": "down", "LEFT": "left", "RIGHT": "right", "FIRE": "space"}

ALEInterface.setLoggerMode(LoggerMode.Error)


class AtariEnv(BatchedEnv):
    """An episode is a whole game. A lost life is only reported, and the score is not clipped."""

    spec: AtariSpec

    def _open(self, rng: np.random.Generator) -> None:
        self._lives, self._must_fire = np.zeros(self.slots, np.int32), np.zeros(self.slots, bool)
        spec, self._ended = self.spec, np.zeros(self.slots, bool)
        self.render_fps = FRAMES_PER_SECOND / spec.frame_skip
        self._env: Any = AtariVectorEnv(
            spec.game,
            self.slots,
            num_threads=min(self.cores, self.slots),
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
            **_WHOLE_SCREEN if self.renders else {},
        )
        self._first_seeds: np.ndarray | None = rng.integers(2**31 - 1, size=self.slots)
        self._fire = fire_action(spec, self._env.ale.get_action_set())

    def _reset(self, slots: list[int]) -> np.ndarray:
        seeds, unseeded = self.levels, self.levels == UNSEEDED  # ale-py reads -1 the same way
        if self._first_seeds is not None:
            seeds, self._first_seeds = np.where(unseeded, self._first_seeds, seeds), None
        # A finished game has restarted by itself. Seeding it again reloads the ROM, which is slow.
        due = np.zeros(self.slots, bool)
        due[slots], self._must_fire[slots] = ~(self._ended & unseeded)[slots], False
        if due.any():
            self._screens, info = self._env.reset(seed=seeds[due], options={"reset_mask": due})
            self._lives = np.where(due, info["lives"], self._lives)
        return self._screens[slots, 0, :, :, None]

    def _start_step(self, actions: np.ndarray) -> None:
        if self._fire is not None:
            actions = np.where(self._must_fire, self._fire, actions)
        self._env.send(actions.astype(np.int32))
        # ale-py always steps on threads of its own. Waiting keeps several envs to one core.
        self._received = self._env.recv() if self.cores == 1 else None

    def _step(self, actions: np.ndarray) -> RawStep:
        self._screens, rewards, terminated, truncated, info = self._received or self._env.recv()
        frames, ended = self._screens, terminated | truncated
        self._ended = ended
        if ended.any():
            frames = frames.copy()
            frames[ended] = info["final_obs"][ended]
        self._must_fire, self._lives = (info["lives"] < self._lives) & ~ended, info["lives"]
        life_lost = self._must_fire & self.spec.life_signal
        return RawStep(frames[:, 0, :, :, None], rewards, terminated, truncated, None, life_lost)

    def render(self) -> np.ndarray:
        return self._screens[0, 0].copy()

    def key_bindings(self) -> KeyBindings:
        return joystick_keys(self._env.ale.get_action_set())

    def _close(self) -> None:
        del self._env  # ale-py has no other way to end its threads


def fire_action(spec: AtariSpec, actions: Sequence[Action]) -> int | None:
    """What is played in place of the first action of each new life, if anything."""
    fires = spec.fire_on_life and Action.FIRE in actions
    return list(actions).index(Action.FIRE) if fires else None


def joystick_keys(actions: Sequence[Action]) -> KeyBindings:
    keys = (" ".join(key for word, key in _KEYS.items() if word in a.name) for a in actions)
    return {held: action for action, held in enumerate(keys)}, "arrows move, Space fires"
