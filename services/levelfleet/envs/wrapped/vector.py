"""Vector wrappers, which go around a whole batch and leave its simulator as it is.

The batch resets in the step that ends an episode, which Gymnasium calls `SAME_STEP`.
"""

import math
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import (
    AutoresetMode,
    VectorActionWrapper,
    VectorEnv,
    VectorObservationWrapper,
)
from gymnasium.vector.utils import batch_space

from levelfleet.code.names import CodeError
from levelfleet.core.actions import from_env, to_env
from levelfleet.core.errors import SpecError
from levelfleet.core.masks import MASK_KEY, frames_in, masks_in, pack
from levelfleet.core.spaces import UNBOUNDED, Spaces
from levelfleet.envs.as_gymnasium import action_space, observation_space
from levelfleet.envs.base import BatchedEnv, KeyBindings, RawStep, Step
from levelfleet.envs.gym.chance import OwnChance
from levelfleet.envs.gym.frames import to_frames, unstructured
from levelfleet.envs.gym.layers import layers
from levelfleet.envs.gym.masks import UNEXPECTED, MaskReader
from levelfleet.envs.making import make_camera, make_env
from levelfleet.envs.wrapped.calling import Wrapper, title, wrap
from levelfleet.envs.wrapped.env import UNDECLARED
from levelfleet.envs.wrapped.game import info_of
from levelfleet.spec.envs import EnvSpec, resolve_env

_LOCKSTEP = (
    "a vector wrapper must take one step of its env in each step, and leave resets and the ends "
    "of episodes to that env; for anything else, write an ordinary gymnasium.Wrapper"
)


def under_vector_wrappers(spec: EnvSpec, count: int) -> EnvSpec:
    fields = spec.model_dump(mode="json") | {"wrappers": (spec.wrappers or ())[:-count]}
    # `true` may be for a vector wrapper's masks, unless there are ordinary wrappers to give them.
    if spec.action_masks and not fields["wrappers"]:
        with suppress(SpecError):
            return resolve_env(fields)
        del fields["action_masks"]
    return resolve_env(fields)


class Batch(VectorEnv[Any, Any, Any]):
    """The game as vector wrappers meet it. The first reset opens its simulator."""

    closed = True  # or a wrapper that is thrown away half made would close those under it

    def __init__(self, spec: EnvSpec, slots: int, open_game: Callable[[], BatchedEnv]) -> None:
        self._spec, self._open_game, self.num_envs = spec, open_game, slots
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = _bounded(spec.spaces)
        self.single_action_space = action_space(spec.spaces)
        self.observation_space = batch_space(self.single_observation_space, slots)
        self.action_space = batch_space(self.single_action_space, slots)
        self.game: Any = None
        self.may_step = self.is_sent = False
        self.last: Any = None
        """The game's own account of the last step."""
        self.trail: list[Any] = []
        """In a step whose final observations matter: what each layer returned, from the inside."""

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if self.last:
            raise CodeError(f"env.wrappers: {_LOCKSTEP}")
        super().reset(seed=seed)
        self.game = self.game or self._open_game()
        return self.shown(self.game.frames), {"level": self.game.levels.copy()} | self._masks()

    def shown(self, packed: np.ndarray) -> np.ndarray:
        """A copy of the game's frames, without masks."""
        return frames_in(self.game.spaces, packed).copy()

    def _masks(self) -> dict[str, np.ndarray]:
        spaces = self.game.spaces
        return {MASK_KEY: masks_in(spaces, self.game.frames)} if spaces.mask else {}

    def send(self, actions: Any) -> None:
        self.actions, self.is_sent = from_env(self.game.spaces, actions, self.num_envs), True
        self.game.send(self.actions)

    def step(self, actions: Any) -> Any:
        if not self.may_step:
            raise CodeError(f"env.wrappers: {_LOCKSTEP}")
        if not self.is_sent:
            self.send(actions)
        self.may_step = self.is_sent = False
        self.last = step = self.game.receive()
        # Wrappers get copies, as some write to what they are given.
        info = {name: column.copy() for name, column in info_of(self._spec, step).items()}
        info |= self._masks()
        self.frames, self.trail, terminated = self.shown(self.game.frames), [], step.ended.copy()
        if any(ended := step.ended.tolist()):
            info["final_obs"] = finals = np.empty(self.num_envs, object)
            for slot in compress(range(self.num_envs), ended):
                finals[slot] = self.shown(step.last_frames[slot])
            info["_final_obs"], terminated = terminated, terminated ^ step.truncated
            if self.num_envs == 1 or any(step.truncated.tolist()):
                self.trail.append(frames_in(self.game.spaces, self.game.frames))
        self.flags = terminated.tobytes(), step.truncated.tobytes()
        return self.frames, step.rewards.copy(), terminated, step.truncated.copy(), info

    def wrapped_in(self, wrappers: Sequence[Wrapper]) -> Any:
        env: Any = self
        for wrapper in wrappers:
            try:
                env = wrap(env, wrapper)
            except AssertionError as error:
                *_, (frame, _) = traceback.walk_tb(error.__traceback__)
                if not frame.f_globals["__name__"].startswith("gymnasium."):
                    raise
                # Its observation wrappers refuse SAME_STEP, as they would miss the final
                # observations. `VectorWrappedEnv` passes those through them.
                self.metadata["autoreset_mode"] = AutoresetMode.NEXT_STEP
                env = wrap(env, wrapper)
                self.metadata["autoreset_mode"] = AutoresetMode.SAME_STEP
        return env


def _bounded(spaces: Spaces) -> Box:
    if spaces.fields or not spaces.ranges or spaces.frame_dtype == "uint8":
        return observation_space(spaces, spaces.frame_shape)
    low, high = (np.resize(ends, spaces.frame_shape) for ends in spaces.ranges[0])
    low[low <= -UNBOUNDED], high[high >= UNBOUNDED] = -np.inf, np.inf
    return Box(low.astype(np.float32), high.astype(np.float32))


class VectorWrappedEnv(BatchedEnv):
    """The env under the wrappers counts returns and starts episodes, so this one does neither.

    Its steps avoid NumPy's arithmetic: after a simulator has emptied the caches, each call is slow.
    `last_frames` are exact only in a step with a time limit, or with one slot.
    """

    def _open(self, rng: np.random.Generator) -> None:
        spec, first_levels = self.spec, self.levels.tolist()[::-1]
        inner = under_vector_wrappers(spec, count := spec.probe.vector_wrappers)

        def next_level(slot: int) -> int:
            return first_levels.pop() if first_levels else self._next_level(slot)

        seed, self._seed = rng.integers(2**31 - 1, size=2).tolist()
        open_game = partial(make_env, inner, self.slots, next_level, seed, self.cores)
        self._batch, self._chance = Batch(inner, self.slots, open_game), OwnChance(python=False)
        wrappers = (spec.wrappers or ())[-count:]
        self._env = self._chance.call(self._seed, partial(self._batch.wrapped_in, wrappers))
        self._layers = list(layers(self._env))[-2::-1]
        self._keeps_actions = all(map(_keeps_actions, self._layers))
        for layer in self._layers:
            layer.step = partial(_traced, layer.step, self._batch)
        self._keeps_space = self._env.single_action_space == self._batch.single_action_space
        is_plain = isinstance(self._env.single_observation_space, Box)
        self._seen = unstructured(self.spaces) if is_plain else self.spaces
        self._masks = MaskReader(self._env, self.spaces, self.slots) if self.spaces.mask else None
        self._watches_info = spec.seeks_masks and not (self.spaces.mask or self.spaces.bounds)
        self._has_same_bytes = self.spaces == inner.spaces and self.spaces.frame_dtype == "uint8"
        self._camera = make_camera(inner, int(self.levels[0])) if self.renders else None
        self.render_fps = self._camera.render_fps if self._camera else self.render_fps

    def _reset(self, slots: list[int]) -> np.ndarray:
        result = self._chance.call(self._seed, lambda: self._env.reset(seed=self._seed))
        if not (self._batch.game and isinstance(result, tuple) and len(result) == 2):
            raise self._fault("reset must reset the env under it, and return (observations, info)")
        return self._with_masks(self._frames_of(result[0]), *result)

    def _with_masks(self, frames: np.ndarray, observations: Any, info: Any) -> np.ndarray:
        if not self._masks:
            if self._watches_info and info and MASK_KEY in info:
                raise self._fault(UNEXPECTED)
            return frames
        found = self._chance.call(None, partial(self._masks.find, observations, info or {}))
        try:
            return pack(frames, self._masks.checked(found))
        except ValueError as error:
            raise self._fault(str(error)) from None

    def begin_rollout(self, rng: np.random.Generator, sequence: int) -> None:
        self._batch.game.begin_rollout(rng, sequence)

    def send(self, actions: np.ndarray) -> None:
        if self._state != "ready":
            raise RuntimeError(f"cannot start a step of an env that is {self._state}")
        self._state, spaces = "broken", self.spaces
        is_plain = not (spaces.bounds or spaces.choices or spaces.first_action)
        self._actions = actions.copy() if is_plain else to_env(spaces, actions)
        if self._keeps_actions:  # the game can then step while the caller does something else
            self._batch.send(self._actions)
        self._state = "stepping"

    def _step(self, actions: np.ndarray) -> RawStep:
        self._batch.may_step = True
        result = self._chance.call(None, partial(self._env.step, actions))
        try:
            observations, rewards, terminated, truncated, info = result
            rewards = np.array(rewards, np.float32).reshape(self.slots)
            terminated, truncated = np.asarray(terminated, bool), np.asarray(truncated, bool)
        except (TypeError, ValueError):
            wanted = f"(observations, rewards, terminated, truncated, info) for {self.slots} envs"
            raise self._fault(f"step must return {wanted}") from None
        if self._batch.may_step:
            raise self._fault(_LOCKSTEP)
        if (terminated.tobytes(), truncated.tobytes()) != self._batch.flags:
            if not np.array_equal(terminated | truncated, self._batch.last.ended):
                raise self._fault(_LOCKSTEP)
            self._batch.last.truncated = truncated & ~terminated
        if not math.isfinite(sum(rewards.tolist())):
            raise self._fault("a reward is NaN or infinite")
        if (logged := self._batch.last.info) is not None:
            names = enumerate(self.spec.logged_info)
            logged = np.column_stack([info.get(name, logged[:, n]) for n, name in names])
        is_ours = observations is self._batch.frames and self._has_same_bytes
        frames = observations if is_ours else self._frames_of(observations).copy()
        frames = self._with_masks(frames, observations, info)
        return RawStep(frames, rewards, terminated, info=logged)

    def receive(self, into: np.ndarray | None = None, starts_episodes: bool = True) -> Step:
        raw, step = self._await_step(), self._batch.last
        finals = self._final_frames() if self._batch.trail else raw.frames
        # Where the last observation cannot be had, the one before it stands in, as on Procgen.
        step.last_frames = self.frames if finals is None else finals
        step.rewards, step.info, self.frames = raw.rewards, raw.info, raw.frames
        if into is not None:
            self.frames, into[:] = into, raw.frames
        if self._camera and not step.ended[0]:
            self._camera.step(self._batch.actions)
        self._check_masks()
        self.levels, self._state = self._batch.game.levels, "ready"
        return step

    def _final_frames(self) -> np.ndarray | None:
        """None if a wrapper changes observations in its `step`, which cannot be run again."""
        finals, trail = self._batch.shown(self._batch.last.last_frames), self._batch.trail
        for layer, given, returned in zip(self._layers, trail, trail[1:], strict=False):
            if isinstance(layer, VectorObservationWrapper):
                finals = self._chance.call(None, partial(layer.observations, finals))
            elif not data_equivalence(given, returned, exact=True):
                return None
        frames, inner = self._frames_of(finals).copy(), self._batch.game.spaces
        if not self._masks:
            return frames
        # No wrapper is asked about a last observation, so the game's own mask stands, if it fits.
        if inner.mask and self._keeps_space:
            return pack(frames, masks_in(inner, self._batch.last.last_frames))
        return pack(frames, np.ones((self.slots, self.spaces.actions), bool))

    def _frames_of(self, observations: Any) -> np.ndarray:
        try:
            frames = to_frames(self._seen, observations)
            if len(frames) != self.slots:
                raise ValueError(f"there are {len(frames)} observations for {self.slots} envs")
        except ValueError as error:
            raise self._fault(f"{error}{UNDECLARED.format('single_')}") from None
        return frames

    def _fault(self, text: str) -> CodeError:
        return CodeError(f"{title(self.spec)}: {text}")

    def render(self) -> np.ndarray:
        assert self._camera
        return self._camera.render()

    def key_bindings(self) -> KeyBindings:
        return (
            (self._camera or self._batch.game).key_bindings()
            if self._keeps_space
            else super().key_bindings()
        )

    def _close(self) -> None:
        for env in filter(None, (self._env, self._batch.game, self._camera)):
            env.close()


def _keeps_actions(layer: Any) -> bool:
    is_known = type(layer).step.__module__.startswith("gymnasium.")
    return is_known and not isinstance(layer, VectorActionWrapper)


def _traced(step: Callable[[Any], Any], batch: Batch, actions: Any) -> Any:
    result = step(actions)
    if batch.trail and result:
        batch.trail.append(deepcopy(result[0]))
    return result
