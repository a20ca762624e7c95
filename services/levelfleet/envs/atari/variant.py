"""Atari with a game mode or difficulty, which ale-py's vector env cannot set.

One emulator per slot, preprocessed as the vector env does it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ale_py import Action, ALEInterface, roms

from levelfleet.core.levels import UNSEEDED
from levelfleet.envs.atari.env import FRAMES_PER_SECOND, MAX_FRAMES, fire_action, joystick_keys
from levelfleet.envs.atari.games import FRAME_SHAPE
from levelfleet.envs.atari.spec import AtariSpec
from levelfleet.envs.base import KeyBindings, RawStep
from levelfleet.envs.processes.groups import GroupedEnv, SlotGroup
from levelfleet.envs.processes.pool import open_group


def variants_of(game: str) -> dict[str, list[int]]:
    ale = ALEInterface()
    ale.loadROM(str(roms.get_rom_path(game)))
    return {"mode": ale.getAvailableModes(), "difficulty": ale.getAvailableDifficulties()}


def _area_weights(source: int, target: int) -> np.ndarray:
    """How many of a target pixel's `source` parts each source pixel covers, along one axis.

    Whole numbers add up exactly in any order, so frames do not depend on BLAS or its threads.
    """
    edges, pixels = source * np.arange(target + 1)[:, None], target * np.arange(source)
    overlap = np.minimum(edges[1:], pixels + target) - np.maximum(edges[:-1], pixels)
    return overlap.clip(min=0).astype(np.float32)


class _Console:
    def __init__(self, spec: AtariSpec, seed: int) -> None:
        self._spec = spec
        self.ale: Any = ALEInterface()
        self.ale.setFloat("repeat_action_probability", spec.sticky_actions)
        self.ale.setInt("max_num_frames_per_episode", MAX_FRAMES)
        self.seed(seed)
        full = spec.full_action_space
        self.actions = self.ale.getLegalActionSet() if full else self.ale.getMinimalActionSet()
        self._fire = fire_action(spec, self.actions)
        height, width = self.ale.getScreenDims()
        self._rows = _area_weights(height, FRAME_SHAPE[0])
        self._columns = _area_weights(width, FRAME_SHAPE[1]).T

    def seed(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self.ale.setInt("random_seed", seed)
        self.ale.loadROM(str(roms.get_rom_path(self._spec.game)))
        if self._spec.mode is not None:
            self.ale.setMode(self._spec.mode)
        if self._spec.difficulty is not None:
            self.ale.setDifficulty(self._spec.difficulty)

    def reset(self) -> np.ndarray:
        self.ale.reset_game()
        if self._spec.fire_on_reset and Action.FIRE in self.actions:
            self.ale.act(Action.FIRE)
        for _ in range(self._rng.integers(self._spec.noop_max + 1)):
            self.ale.act(Action.NOOP)
            if self.ale.game_over():
                self.ale.reset_game()
        self._lives = self.ale.lives()
        return self._shrink(self.ale.getScreenGrayscale())

    def step(self, action: int) -> tuple[Any, ...]:
        """Its row of a `RawStep`."""
        if self._fire is not None and self.ale.lives() < self._lives:
            action = self._fire
        reward, screens, self._lives = 0.0, [], self.ale.lives()
        for left in reversed(range(self._spec.frame_skip)):
            reward += self.ale.act(self.actions[action])
            if left < 2 or self.ale.game_over():
                screens.append(self.ale.getScreenGrayscale())
            if self.ale.game_over():
                break
        frame, truncated = self._shrink(np.maximum.reduce(screens)), self.ale.game_truncated()
        terminated = self.ale.game_over(with_truncation=False)
        life_lost = self.ale.lives() < self._lives and not (terminated or truncated)
        return frame, reward, terminated, truncated, False, life_lost and self._spec.life_signal

    def _shrink(self, screen: np.ndarray) -> np.ndarray:
        return np.rint(self._rows @ screen @ self._columns / screen.size).astype(np.uint8)[
            ..., None
        ]


class ConsoleGroup(SlotGroup):
    def __init__(self, spec: AtariSpec, seeds: Sequence[int]) -> None:
        self.consoles = [_Console(spec, seed) for seed in seeds]

    def reset(self, slots: Sequence[int], seeds: Sequence[int]) -> np.ndarray:
        for slot, seed in zip(slots, seeds, strict=True):
            if seed != UNSEEDED:
                self.consoles[slot].seed(seed)
        return np.array([self.consoles[slot].reset() for slot in slots])

    def step(self, actions: np.ndarray) -> RawStep:
        steps = map(_Console.step, self.consoles, actions)
        return RawStep(*map(np.array, zip(*steps, strict=True)))

    def close(self) -> None:
        self.consoles.clear()


class AtariVariantEnv(GroupedEnv):
    """Videos and `play` give it one core, so its consoles are then in this process."""

    spec: AtariSpec
    _group: Any

    def _open(self, rng: np.random.Generator) -> None:
        seeds = rng.integers(2**31 - 1, size=self.slots).tolist()
        self._group = open_group(ConsoleGroup, self.spec, seeds, self.cores)
        self.render_fps = FRAMES_PER_SECOND / self.spec.frame_skip

    def render(self) -> np.ndarray:
        return self._group.consoles[0].ale.getScreenRGB()

    def key_bindings(self) -> KeyBindings:
        return joystick_keys(self._group.consoles[0].actions)
