"""Procgen through gym3, with a level assigned to each slot."""

import io
import threading
import weakref
from collections.abc import Callable
from contextlib import closing, redirect_stderr
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from levelfleet.envs.base import Arrays, BatchedEnv, Outcome
from levelfleet.spaces import Spaces
from levelfleet.spec.envs import ProcgenSpec, resolve_env
from levelfleet.spec.games import procgen_time_limit

SPACES = Spaces((64, 64, 3), "uint8", 15)

_VISUAL_OPTIONS = {
    "center_agent", "use_backgrounds", "use_monochrome_assets", "use_generated_assets",
    "restrict_themes", "paint_vel_info",
}  # fmt: skip
_construction = threading.Lock()


def stock_env(spec: ProcgenSpec, level: int, slots: int = 1, render_mode: str | None = None) -> Any:
    """An unmodified Procgen env whose slots all play one level."""
    with _construction:
        env = _env_class()(
            slots,
            spec.game,
            # Exploration is hard mode on a fixed level, which the spec has already filled in.
            distribution_mode="hard" if spec.mode == "exploration" else spec.mode,
            start_level=int(level),
            num_levels=1,
            rand_seed=0,
            num_threads=0,
            render_mode=render_mode,
            **spec.model_dump(include=_VISUAL_OPTIONS),
        )
        # gym3 opens the library for every env, and cffi keeps each handle for good: 12 KB a level.
        if "dlopen" not in vars(env._ffi):
            env._ffi.dlopen = cache(env._ffi.dlopen)
    return safe_to_collect(env)


def safe_to_collect(env: Any) -> Any:
    """Keeps a gym3 env that the garbage collector frees from hanging or crashing the process."""
    # cffi looks a function up under a lock. If the collector closed this env in the middle of
    # another look-up, and had to find `close` first, the thread would wait for itself.
    _ = env._c_lib.libenv_close
    # CPython crashes if it clears a memoryview that cffi still holds, so these stay out of reach.
    weakref.finalize(env, lambda *kept: None, env._c_rew_buffer, env._c_first_buffer)
    return env


@cache
def load_assets() -> None:
    """The first env of a process takes seconds, and 350 MB, to load every game's images."""
    spec = resolve_env("procgen/maze")
    assert isinstance(spec, ProcgenSpec)
    stock_env(spec, 0).close()


def opening_state(spec: ProcgenSpec, level: int) -> bytes:
    with closing(stock_env(spec, level)) as donor:
        return donor.get_state()[0]


_kept_opening_state = lru_cache(maxsize=1024)(opening_state)  # about 30 KB a level


@lru_cache(maxsize=1)
def _env_class() -> Any:
    with redirect_stderr(io.StringIO()):  # the old gym package prints a notice on import
        from procgen import ProcgenGym3Env
    return ProcgenGym3Env


class ProcgenEnv(BatchedEnv):
    """Every episode starts from the saved state of a fresh one-level env.

    So any set of levels can be played, and no episode depends on the one before it.
    """

    def __init__(
        self, spec: ProcgenSpec, slots: int, next_level: Callable[[int], int], seed: int
    ) -> None:
        self._spec = spec
        self._time_limit = procgen_time_limit(spec.game, spec.mode)
        self._opening = partial(_kept_opening_state, spec.without_levels())
        super().__init__(spec, slots, next_level, seed)

    def _open(self, rng: np.random.Generator) -> Spaces:
        self._envs = [stock_env(self._spec, self.levels[0], self.slots)]
        return SPACES

    def _begin(self, slots: np.ndarray, finished: np.ndarray) -> np.ndarray:
        for slot in np.flatnonzero(slots).tolist():
            self._start_level(slot, int(self.levels[slot]))
        return self._observe()[1]

    def _start_level(self, slot: int, level: int) -> None:
        self._set_state(slot, self._opening(level))

    def _set_state(self, slot: int, state: bytes) -> None:
        self._envs[0].call_c_func("set_state", slot, state, len(state))

    def _advance(self, actions: np.ndarray) -> Outcome:
        for env, share in zip(self._envs, actions.reshape(len(self._envs), -1), strict=True):
            env.act(share)
        rewards, frames, ended = self._observe()
        completed = np.zeros(self.slots, bool)
        if ended.any():
            infos = [info for env in self._envs for info in env.get_info()]
            completed = ended & np.array([info["prev_level_complete"] for info in infos], bool)
            frames[ended] = self.frames[ended]  # Procgen never draws an episode's final state
        timed_out = ended & ~completed & (self._lengths >= self._time_limit)
        no_lives = np.zeros(self.slots, bool)
        return Outcome(frames, rewards, ended & ~timed_out, timed_out, completed, no_lives)

    def _observe(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rewards, views, firsts = zip(*(env.observe() for env in self._envs), strict=True)
        frames = np.concatenate([view["rgb"] for view in views])
        return np.concatenate(rewards), frames, np.concatenate(firsts).astype(bool)

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def save(self) -> Arrays | None:
        states = enumerate(self._envs[0].get_state())
        return self._bookkeeping() | {f"slot{i}": np.frombuffer(s, np.uint8) for i, s in states}

    def restore(self, saved: Arrays) -> None:
        super().restore(saved)
        for slot in range(self.slots):
            self._set_state(slot, saved[f"slot{slot}"].tobytes())

    def keep(self, slots: np.ndarray) -> None:
        """Drops all other slots. These go on with their episodes, numbered afresh."""
        states, self.slots = self._envs[0].get_state(), len(slots)
        self._envs = [stock_env(self._spec, self.levels[0], self.slots)]
        saved = {name: column[slots] for name, column in self._bookkeeping().items()}
        kept = {f"slot{i}": np.frombuffer(states[s], np.uint8) for i, s in enumerate(slots)}
        self.restore(saved | kept)


class GeneratedAssetsEnv(ProcgenEnv):
    """Procgen dies when it saves a state with generated assets, so each episode gets a new env."""

    def _open(self, rng: np.random.Generator) -> Spaces:
        self._envs = [None] * self.slots
        return SPACES

    def _start_level(self, slot: int, level: int) -> None:
        self._envs[slot] = stock_env(self._spec, level)

    def save(self) -> None:
        return None
