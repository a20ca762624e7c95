"""Our envs behind Gymnasium's interface."""

from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from levelfleet.code.running import running
from levelfleet.core.actions import from_env
from levelfleet.core.errors import BadInput
from levelfleet.core.levels import LevelSet
from levelfleet.core.masks import MASK_KEY, frames_in, masks_in, observation_key
from levelfleet.core.spaces import Spaces
from levelfleet.core.stacking import push
from levelfleet.envs.base import BatchedEnv
from levelfleet.envs.making import draw_level, make_camera, make_env
from levelfleet.spec import registry
from levelfleet.spec.envs import EnvSpec, env_family, resolve_env
from levelfleet.spec.reading import plain
from levelfleet.spec.values import as_list, blame


def gymnasium_env(env: str, render_mode: str | None = None, **fields: Any) -> "GymnasiumEnv":
    """`env` is an id such as procgen/maze, and `fields` are those of a spec's `env` section."""
    if wrappers := fields.get("wrappers"):
        fields["wrappers"] = list(map(_named, as_list(wrappers)))
    with running(None):
        return GymnasiumEnv(resolve_env(plain(fields) | {"id": env}), render_mode)


def _named(wrapper: Any) -> Any:
    """A class or a function may stand for its name."""
    if isinstance(wrapper, dict):
        return {_named(k): _named(v) if k == "name" else v for k, v in wrapper.items()}
    is_named = hasattr(wrapper, "__qualname__")
    return f"{wrapper.__module__}:{wrapper.__qualname__}" if is_named else wrapper


def register_gymnasium_envs() -> None:
    """Lets `gymnasium.make` take ids such as levelfleet/maze-v0, for games that it lacks."""
    for family in registry.names("env_families"):
        for game in env_family(family).games():
            if gymnasium.registry.keys().isdisjoint((game, name := f"levelfleet/{game}-v0")):
                options = {"env": f"{family}/{game}"}
                gymnasium.register(name, f"{__name__}:gymnasium_env", kwargs=options)


def observation_space(spaces: Spaces, shape: tuple[int, ...]) -> Box:
    is_bytes = spaces.frame_dtype == "uint8"
    return Box(0, 255, shape, np.uint8) if is_bytes else Box(-np.inf, np.inf, shape, np.float32)


def beside_mask(spaces: Spaces, key: str, frames: Box) -> Dict:
    return Dict({key: frames, MASK_KEY: MultiBinary(spaces.actions)})


def action_space(spaces: Spaces) -> gymnasium.Space[Any]:
    """In the env's own shape and type. Several choices of any kind make a MultiDiscrete."""
    dtype: Any = np.dtype(spaces.own_dtype)
    if spaces.bounds:
        low, high = np.reshape(spaces.bounds, (2, *spaces.own_shape)).astype(dtype)
        return Box(low, high, spaces.own_shape, dtype)
    if not spaces.choices:
        return Discrete(spaces.actions, start=spaces.first_action)
    sizes, firsts = (np.reshape(each, spaces.own_shape) for each in (spaces.choices, spaces.firsts))
    if dtype.kind == "b" or not spaces.own_shape or max(spaces.choices) > np.iinfo(dtype).max:
        # A MultiDiscrete cannot hold these.
        return Box(np.array(firsts, dtype), np.array(firsts + sizes - 1, dtype), dtype=dtype)
    return MultiDiscrete(sizes, dtype, start=firsts)


def flat_action_space(spaces: Spaces) -> gymnasium.Space[Any]:
    """That of our own actions, which RLlib's distributions draw."""
    flat = {"action_shape": None, "action_dtype": "", "first_choices": (0,) * len(spaces.choices)}
    return action_space(replace(spaces, first_action=0, **flat))  # type: ignore[arg-type]


class GymnasiumEnv(gymnasium.Env[Any, Any]):
    """Observations are as `Policy.act` takes them. `reset(options={"level": 7})` picks a level."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    def __init__(self, spec: EnvSpec, render_mode: str | None = None) -> None:
        if render_mode not in (None, "rgb_array"):
            raise BadInput(f"render_mode must be rgb_array or None, not {render_mode!r}")
        self._spec, self.render_mode, spaces = spec, render_mode, spec.spaces
        self._stack = np.zeros((1, spec.frame_stack, *spaces.packed_shape), spaces.frame_dtype)
        self._spaces, frames = spaces, observation_space(spaces, self._frames(spaces).shape)
        self._key = observation_key(spaces) if spaces.mask == "observation" else None
        self.observation_space = beside_mask(spaces, self._key, frames) if self._key else frames
        if spaces.mask:  # sb3-contrib looks for this method
            self.action_masks = lambda: masks_in(spaces, self._stack[0, -1])
        self.action_space = action_space(spaces)
        self._env: BatchedEnv | None = None
        self._camera: BatchedEnv | None = None
        self._picture: np.ndarray | None = None
        self._wanted: list[int] = []
        self._has_ended = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if "level" in (options := options or {}):
            with blame("level"):
                self._wanted = [LevelSet.parse([options["level"]])[0]]
        # After an ending, the next episode has already begun.
        if not (self._env and self._has_ended) or seed is not None or self._wanted:
            self.close()
            with running(None):
                seed = int(self.np_random.integers(2**62))
                self._env = make_env(self._spec, 1, self._next_level, seed)
            if self._spec.wrappers and not self.render_mode:  # their chance is new in each episode
                self._env.begin_rollout(self.np_random, 0)
        level, self._has_ended = int(self._env.levels[0]), False
        self._stack = push(self._stack, self._env.frames, np.ones(1, bool))
        if self.render_mode:
            with running(None):
                self._camera = make_camera(self._spec, level)
            self._picture = self._camera.render()
        return self._observation(), {"level": level} | self._mask()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._env or self._has_ended:
            raise gymnasium.error.ResetNeeded("call reset() before the first step of an episode")
        step = self._env.step(actions := self._ours(action))
        self._stack = push(self._stack, step.last_frames, np.zeros(1, bool))
        self._has_ended, truncated = bool(step.ended[0]), bool(step.truncated[0])
        if self._camera and not self._has_ended:
            self._camera.step(actions)
            self._picture = self._camera.render()
        info: dict[str, Any] = {
            "level": int(step.levels[0]),
            "completed": bool(step.completed[0]),
            "life_lost": bool(step.life_lost[0]),
        }
        if self._spec.wrappers:
            info["game_reward"] = float(step.game_rewards[0])
        terminated = self._has_ended and not truncated
        return (
            self._observation(),
            float(step.rewards[0]),
            terminated,
            truncated,
            info | self._mask(),
        )

    def render(self) -> Any:
        return self._picture

    def close(self) -> None:
        if self._env:
            self._env.close()
        self._env = self._camera = None

    def _next_level(self, slot: int) -> int:
        if self._wanted:
            return self._wanted.pop()
        if self.render_mode:  # a camera can follow only a seeded episode
            return self._spec.levels[int(self.np_random.integers(len(self._spec.levels)))]
        return draw_level(self._spec, self._spec.levels, self.np_random)

    def _ours(self, action: Any) -> np.ndarray:
        return from_env(self._spaces, action, 1)

    def _mask(self) -> dict[str, Any]:
        return {MASK_KEY: self.action_masks().astype(np.int8)} if self._spaces.mask else {}

    def _observation(self) -> Any:
        frames = self._frames(self._spaces)
        return {self._key: frames} | self._mask() if self._key else frames

    def _frames(self, spaces: Spaces) -> np.ndarray:
        stack = frames_in(spaces, self._stack[0])
        return (stack[..., 0] if self._spec.gives_stacks else stack[-1]).copy()
