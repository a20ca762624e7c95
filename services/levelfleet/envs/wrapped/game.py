"""The game as ordinary wrappers meet it: one slot, as a Gymnasium env that keeps its own score."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils.seeding import np_random

from levelfleet.code.names import CodeError
from levelfleet.core.actions import from_env
from levelfleet.core.levels import UNSEEDED
from levelfleet.envs.as_gymnasium import action_space, observation_space
from levelfleet.envs.base import BatchedEnv, Step
from levelfleet.envs.gym.chance import seed_globals
from levelfleet.envs.gym.checked import Checks
from levelfleet.envs.gym.env import is_completed
from levelfleet.envs.making import make_camera, make_env
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.registry import implementation

_MOST_STEPS_AFTER_THE_END = 10_000


def info_of(spec: EnvSpec, step: Step) -> dict[str, np.ndarray]:
    """What wrappers are told of a step, with a row for each slot."""
    levels = step.levels if step.reported_levels is None else step.reported_levels
    info = {"level": levels, "completed": step.completed, "life_lost": step.life_lost}
    if step.info is not None:
        info |= zip(spec.logged_info, step.info.T, strict=True)
    return info


class SlotEnv(gymnasium.Env[np.ndarray, Any]):
    """A batched simulator with one slot. It is opened by the first reset, as that can be slow."""

    def __init__(self, spec: EnvSpec, seed: int, renders: bool) -> None:
        self._spec, self._seed, self._renders = spec, seed, renders
        self.observation_space = observation_space(spec.spaces, spec.spaces.frame_shape)
        self.action_space = action_space(spec.spaces)
        self.level = UNSEEDED
        """The one that `reset` starts."""
        self.simulator: BatchedEnv | None = None
        self._camera: BatchedEnv | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        if self.simulator:
            self.simulator.start_episodes([0])
        else:
            self.simulator = make_env(self._spec, 1, lambda slot: self.level, self._seed)
        if self._renders:  # a camera's own frames may not be the game's, so it plays alongside
            if self._camera:
                self._camera.close()
            self._camera = make_camera(self._spec, self.level)
            self.metadata = {"render_fps": self._camera.render_fps}
        info = {} if self._spec.reports_levels else {"level": self.level}
        return self.simulator.frames[0].copy(), info

    def step(self, action: Any) -> Any:
        if not self.simulator:
            raise gymnasium.error.ResetNeeded("call reset() before the first step")
        actions = from_env(self.simulator.spaces, action, 1)
        self.simulator.send(actions)
        step = self.simulator.receive(starts_episodes=False)
        ended, truncated = step.ended.item(), step.truncated.item()
        if self._camera and not ended:
            self._camera.step(actions)
        info = {name: column.item() for name, column in info_of(self._spec, step).items()}
        frame = step.last_frames[0].copy()  # a wrapper may draw on it
        return frame, step.rewards.item(), ended and not truncated, truncated, info

    def render(self) -> Any:
        return self._camera.render() if self._camera else None

    def close(self) -> None:
        for env in filter(None, (self.simulator, self._camera)):
            env.close()


class Scorekeeper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Lies under users' wrappers. It plays the scheduled level, and notes what the game says.

    It has its own `np_random`, so what wrappers draw does not change the level.
    """

    np_random: Any = None

    def __init__(self, spec: EnvSpec, level: int, renders: bool = False) -> None:
        game = spec.without_wrappers()
        make = implementation(game.single_env) if game.single_env else None
        super().__init__(make(game, renders) if make else SlotEnv(game, level, renders))
        self._game, self._checks = game, Checks(game.id)
        self.schedule(level, level)

    def schedule(self, level: int, chance: int) -> None:
        """For the next episode. `chance` seeds what wrappers draw."""
        self._level, self._chance, self.np_random = level, chance, np_random(chance)[0]
        self._score = self._told = 0.0
        self._ending: Any = None
        self.was_reset = self._is_new = self._completed = self._life_lost = False

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if isinstance(self.env, SlotEnv):
            self.env.level = self._level
            result = self.env.reset(seed=None if self.was_reset else self._chance)
        else:
            seed_globals(self._level)
            result = self.env.reset(seed=self._level, options=options)
            if self._chance != self._level:
                seed_globals(self._chance)
        self.was_reset = self._is_new = True
        self._ending, self._steps_after_the_end = None, 0
        return self._checks.reset(result)

    def step(self, action: Any) -> Any:
        if self._ending:  # a careless frame skip must not earn more
            self._steps_after_the_end += 1
            if self._steps_after_the_end > _MOST_STEPS_AFTER_THE_END:
                raise CodeError("env.wrappers: the game has ended; pass on terminated or truncated")
            return self._ending
        observation, reward, terminated, truncated, info = self._checks.step(self.env.step(action))
        # Only now, as a wrapper may reset within the step that it reports as the last.
        self._score, self._is_new = reward + (0 if self._is_new else self._score), False
        if isinstance(self.env, SlotEnv):
            self._completed = info["completed"]
            self._life_lost |= info["life_lost"]
        else:
            self._completed = is_completed(self._game, reward, terminated, info)
        if terminated or truncated:
            self._ending = observation, 0.0, terminated, truncated, dict(info)
        return observation, reward, terminated, truncated, info

    def news(self) -> tuple[float, bool, bool, int]:
        """Since the last call: the reward, `completed`, `life_lost` and the level reported."""
        news = self._score - self._told, self._completed, self._life_lost, self._checks.level
        self._told, self._life_lost = self._score, False
        return news
