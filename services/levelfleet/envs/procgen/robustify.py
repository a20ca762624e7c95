"""Where an expert learns to recover: starts along its route, and actions that go astray."""

from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from levelfleet.core.formats.solution import Solution
from levelfleet.core.formats.tensors import Arrays
from levelfleet.envs.base import RawStep, Step
from levelfleet.envs.procgen.env import ProcgenEnv
from levelfleet.envs.procgen.games import SPACES
from levelfleet.envs.procgen.simulator import Simulator
from levelfleet.envs.procgen.spec import ProcgenSpec
from levelfleet.envs.procgen.state import scene_of, without_idle_generators

_ROLLOUTS_TO_REACH_THE_START = 4
_NOISE_FACTOR = 2.0  # training is harder than the test
_WINDOW = np.arange(-6, 4)
_DETOUR_COST = 2.0
_IDLE_STEPS = 25
_SLOT = np.dtype(
    [("start", "i8"), ("place", "i8"), ("progress", "f8"), ("record", "f8"), ("idle", "i8")]
)


class _Trace(NamedTuple):
    """A route, before each of its steps."""

    states: list[bytes]
    scenes: np.ndarray
    scores: np.ndarray
    stride: float
    """How far the agent moves in a step."""


class RobustifyEnv(ProcgenEnv):
    """The backward algorithm: starts move back from the route's end. Progress on it is rewarded.

    An episode's first actions are the route's, whatever the policy says, until its stack is full.
    It ends early if it gets no further for a while.
    """

    def __init__(
        self,
        spec: ProcgenSpec,
        slots: int,
        solution: Solution,
        noise: float,
        rng: np.random.Generator,
        sequence: int,
        cores: int = 1,
    ) -> None:
        self._route = np.frombuffer(solution.actions, np.uint8)
        self._trace = _trace(spec, solution.level, solution.actions)
        self._noise = noise * _NOISE_FACTOR
        self._slots: Any = np.zeros(slots, _SLOT)
        self.begin_rollout(rng, sequence)
        super().__init__(spec, slots, lambda slot: solution.level, 0, cores)

    def begin_rollout(self, rng: np.random.Generator, sequence: int) -> None:
        self._rng = rng
        reach = min((sequence + 1) / _ROLLOUTS_TO_REACH_THE_START, 1.25)
        self._earliest = len(self._route) - int(np.ceil(reach * len(self._route)))

    def receive(self, into: np.ndarray | None = None, starts_episodes: bool = True) -> Step:
        step = super().receive(into, starts_episodes)
        return replace(step, rewards=step.rewards + self._gains)

    def _start_level(self, slot: int) -> np.ndarray:
        start = max(int(self._rng.integers(self._earliest, len(self._route))), 0)
        self._slots[slot] = (start, start, start, start, 0)
        self._games.set_state(slot, self._trace.states[start])
        return self._games.frames[slot]

    def _start_step(self, actions: np.ndarray) -> None:
        slots = self._slots
        astray = self._rng.random(self.slots) < self._noise
        actions = np.where(astray, self._rng.integers(SPACES.actions, size=self.slots), actions)
        self._guided = (slots["start"] > 0) & (self._lengths < self.spec.frame_stack)
        on_route = self._route.take(slots["start"] + self._lengths - 1, mode="clip")
        super()._start_step(np.where(self._guided, on_route, actions))

    def _step(self, actions: np.ndarray) -> RawStep:
        slots, guided, raw = self._slots, self._guided, super()._step(actions)
        place, progress = self._locate(self._returns + raw.rewards)
        continues = ~self._games.ended
        gains = np.where(continues & ~guided, progress - slots["progress"], 0)
        self._gains = gains.astype(np.float32)
        slots["idle"] = np.where(progress > slots["record"], 0, slots["idle"] + 1)
        slots["record"] = np.maximum(slots["record"], progress)
        slots["place"], slots["progress"] = place, progress
        return raw._replace(terminated=raw.terminated | (slots["idle"] >= _IDLE_STEPS))

    def _locate(self, returns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The step of the route that each slot is at, and that number less the way back to it."""
        trace, slots = self._trace, self._slots
        scenes = np.array(list(map(scene_of, self._each(self._games.get_state, range(self.slots)))))
        near = (slots["place"][:, None] + _WINDOW).clip(0, len(self._route) - 1)
        offsets = trace.scenes[near] - scenes[:, None]
        detours = np.hypot(offsets[..., 1], offsets[..., 2]) / trace.stride
        # Passing by a reward or a key does not count as getting past it.
        scores = trace.scores[slots["start"]] + returns
        detours += 2 * (trace.scores[near] > scores[:, None] + 1e-3)
        detours += 2 * (offsets[..., 0] < 0) * (trace.scenes[near, 0] < trace.scenes[0, 0])
        progress = near - _DETOUR_COST * detours
        return near[np.arange(self.slots), progress.argmax(axis=1)], progress.max(axis=1)

    def _save(self) -> Arrays:
        return (super()._save() or {}) | {"practice": self._slots.copy().view(np.uint8)}

    def _restore(self, saved: Arrays) -> None:
        super()._restore(saved)
        self._slots = saved["practice"].copy().view(_SLOT)


@lru_cache(maxsize=1)
def _trace(spec: ProcgenSpec, level: int, actions: bytes) -> _Trace:
    states, scores = [], [0.0]
    with closing(Simulator(spec, level)) as simulator:
        for action in actions:
            states.append(without_idle_generators(simulator.save()))
            scores.append(scores[-1] + simulator.step(action)[0])
    scenes = np.array([scene_of(state) for state in states])
    strides = np.hypot(*np.diff(scenes[:, 1:], axis=0, prepend=scenes[:1, 1:]).T)
    return _Trace(states, scenes, np.array(scores), max(strides.mean(), 0.1))
