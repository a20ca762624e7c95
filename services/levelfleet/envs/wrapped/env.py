"""Ordinary wrappers. Each slot has its own game and its own instance of each wrapper."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from levelfleet.code.names import CodeError
from levelfleet.core.levels import UNSEEDED
from levelfleet.envs.base import BatchedEnv, KeyBindings, RawStep
from levelfleet.envs.gym.env import GymEnv, GymGroup
from levelfleet.envs.wrapped.calling import title, wrap_all
from levelfleet.envs.wrapped.game import Scorekeeper, SlotEnv
from levelfleet.spec.envs import EnvSpec

UNDECLARED = "; a wrapper that changes observations must set its {}observation_space to match"


class WrappedGroup(GymGroup):
    """The seed of a reset holds two numbers: the level, and below it the wrappers' own seed."""

    def __init__(self, spec: EnvSpec, seeds: Sequence[int], renders: bool = False) -> None:
        self.keepers: list[Scorekeeper] = []
        super().__init__(spec, seeds, renders)

    @staticmethod
    def origin(spec: EnvSpec) -> str:
        return repr((spec.single_env and GymGroup.origin(spec), spec.wrappers))

    def _name(self) -> str:
        return title(self._spec)

    def _make(self, seed: int, renders: bool) -> Any:
        self.keepers.append(keeper := Scorekeeper(self._spec, seed, renders))
        return wrap_all(keeper, self._spec.wrappers or ())

    def shown(self) -> Any:
        return self.keepers[0].env

    def _start(self, slot: int, seed: int) -> Any:
        level, chance = divmod(seed, 2**31)
        self.keepers[slot].schedule(level, chance)
        observation = super()._start(slot, chance)
        if not self.keepers[slot].was_reset:
            raise CodeError(
                f"{self._name()}: a wrapper's reset must reset the env under it, which starts the "
                "next level; to cut the value target while the game goes on, set "
                "info['life_lost'] instead of terminated"
            )
        return observation

    def _outcome(self, raw: RawStep, infos: Sequence[Any]) -> RawStep:
        news = zip(*(keeper.news() for keeper in self.keepers), strict=True)
        rewards, completed, life_lost, levels = map(np.array, news, (float, bool, bool, np.int32))
        life_lost |= [bool(info.get("life_lost")) for info in infos]
        return raw._replace(
            completed=completed,
            life_lost=life_lost & ~(raw.terminated | raw.truncated),
            levels=levels if self._spec.reports_levels else None,
            game_rewards=rewards,
        )

    def _misfit(self, error: ValueError) -> Exception:
        return CodeError(f"{self._name()}: {error}{UNDECLARED.format('')}")


class WrappedEnv(GymEnv):
    group_class = WrappedGroup
    _group: Any
    _is_training = False

    def begin_rollout(self, rng: np.random.Generator, sequence: int) -> None:
        self._is_training = True

    def _seed(self, level: int) -> int:
        """Outside training the level seeds the wrappers too, so that a camera can follow."""
        if self.spec.single_env:
            level = super()._seed(level)
        is_drawn = self._is_training or level == UNSEEDED
        return level * 2**31 + (int(self._rng.integers(2**31)) if is_drawn else level)

    def key_bindings(self) -> KeyBindings:
        game = self._group.shown()
        if game.action_space != self._group.envs[0].action_space:
            return BatchedEnv.key_bindings(self)
        if isinstance(game, SlotEnv) and game.simulator:
            return game.simulator.key_bindings()
        return super().key_bindings()
