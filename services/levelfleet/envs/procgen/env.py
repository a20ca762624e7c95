"""Procgen, with a level assigned to each slot."""

import io
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, redirect_stderr
from functools import cache, lru_cache, partial
from typing import Any, TypeVar

import numpy as np

from levelfleet.core.formats.tensors import Arrays
from levelfleet.envs.base import BatchedEnv, KeyBindings, RawStep
from levelfleet.envs.procgen.batch import Games, game_options
from levelfleet.envs.procgen.games import procgen_time_limit
from levelfleet.envs.procgen.library import has_all_images
from levelfleet.envs.procgen.spec import ProcgenSpec
from levelfleet.envs.procgen.state import without_idle_generators
from levelfleet.spec.envs import EnvSpec

_T = TypeVar("_T")
_CACHED_LEVELS = 1024  # 20 to 40 KB each
_KEYS = (
    "left down", "left", "left up", "down", "", "up", "right down", "right", "right up",
    "d", "a", "w", "s", "q", "e",
)  # fmt: skip
_construction = threading.Lock()


def stock_env(spec: ProcgenSpec, level: int, slots: int = 1) -> Any:
    """An unmodified gym3 env whose slots all play one level."""
    with _construction:
        with redirect_stderr(io.StringIO()):  # the old gym package prints a notice on import
            from procgen import ProcgenGym3Env
        env = ProcgenGym3Env(slots, num_threads=0, **game_options(spec, level))
        # gym3 opens the library for every env, and cffi keeps each handle for good: 12 KB a level.
        if "dlopen" not in vars(env._ffi):
            env._ffi.dlopen = cache(env._ffi.dlopen)
    has_all_images.set()
    return safe_to_collect(env)


def safe_to_collect(env: Any) -> Any:
    """Keeps a gym3 env that the garbage collector frees from hanging or crashing the process."""
    # cffi looks a function up under a lock. If the collector closed this env in the middle of
    # another look-up, and had to find `close` first, the thread would wait for itself.
    _ = env._c_lib.libenv_close
    # CPython crashes if it clears a memoryview that cffi still holds, so these stay out of reach.
    weakref.finalize(env, lambda *kept: None, env._c_rew_buffer, env._c_first_buffer)
    return env


def initial_state(spec: ProcgenSpec, level: int) -> tuple[bytes, np.ndarray]:
    """A level's state before its first step, and the frame that shows it."""
    with closing(Games(spec, level)) as donor:
        return without_idle_generators(donor.get_state(0)), donor.frames[0]


# The envs of one game share their initial states, which go when the last of them does.
_initial_states = weakref.WeakValueDictionary[EnvSpec, Callable[[int], tuple[bytes, np.ndarray]]]()


class ProcgenEnv(BatchedEnv):
    """Every episode starts from the saved state of a fresh one-level env.

    So any set of levels can be played, and no episode depends on the one before it.

    With several cores, Procgen's own threads take the steps. An episode's first frame is known
    beforehand, so another thread moves the slot to that state while the actions are chosen.
    """

    spec: ProcgenSpec
    can_shrink = True

    def _open(self, rng: np.random.Generator) -> None:
        spec = self.spec
        self._time_limit = procgen_time_limit(spec.game, spec.mode)
        self._pool = ThreadPoolExecutor(self.cores, "procgen") if self.cores > 1 else None
        self._moves: list[Future[None]] = []
        self._initial_state = _initial_states.setdefault(
            spec.without_levels(), lru_cache(_CACHED_LEVELS)(partial(initial_state, spec))
        )
        self._make_games()

    def _make_games(self) -> None:
        threads = min(self.cores, self.slots) if self._pool else 0
        self._games = Games(self.spec, self.levels[0], self.slots, threads, self.renders)

    def _reset(self, slots: list[int]) -> Sequence[np.ndarray]:
        return list(map(self._start_level, slots))

    def _start_level(self, slot: int) -> np.ndarray:
        state, frame = self._initial_state(int(self.levels[slot]))
        self._in_background(self._games.set_state, slot, state)
        return frame

    def _start_step(self, actions: np.ndarray) -> None:
        self._settle()
        self._games.actions[:] = actions
        self._games.act()

    def _step(self, actions: np.ndarray) -> RawStep:
        games = self._games
        games.wait()
        return self._outcome(games.frames, games.rewards.copy(), games.ended, games.completed)

    def _outcome(
        self, frames: np.ndarray, rewards: np.ndarray, ended: np.ndarray, completed: np.ndarray
    ) -> RawStep:
        if not np.count_nonzero(ended):
            return RawStep(frames, rewards, np.zeros(self.slots, bool))
        for slot in ended.nonzero()[0].tolist():
            frames[slot] = self.frames[slot]  # Procgen never draws an episode's final state
        completed = ended & completed
        truncated = (ended ^ completed) & (self._lengths >= self._time_limit)
        return RawStep(frames, rewards, ended ^ truncated, truncated, completed)

    def _in_background(self, work: Callable[..., None], *arguments: Any) -> None:
        if self._pool:
            self._moves.append(self._pool.submit(work, *arguments))
        else:
            work(*arguments)

    def _settle(self) -> None:
        while self._moves:
            self._moves.pop().result()

    def _each(self, work: Callable[[int], _T], slots: Iterable[int]) -> list[_T]:
        self._settle()
        return list((self._pool.map if self._pool else map)(work, slots))

    def states(self) -> list[bytes]:
        """Each slot's, as Procgen saves it."""
        return self._each(self._games.get_state, range(self.slots))

    def _states(self, slots: Iterable[int]) -> Arrays:
        states = map(without_idle_generators, self._each(self._games.get_state, slots))
        return {f"slot{i}": np.frombuffer(state, np.uint8) for i, state in enumerate(states)}

    def _save(self) -> Arrays | None:
        return self._states(range(self.slots))

    def _restore(self, saved: Arrays) -> None:
        games = self._games
        self._each(lambda i: games.set_state(i, saved[f"slot{i}"].tobytes()), range(self.slots))

    def keep(self, slots: np.ndarray) -> None:
        """Drops all other slots. These go on with their episodes, numbered afresh."""
        saved = {name: column[slots] for name, column in self._bookkeeping().items()}
        saved |= self._states(slots.tolist())
        self._games.close()
        self.slots = len(slots)
        self._make_games()
        self.restore(saved)

    def render(self) -> np.ndarray:
        if not self._lengths[0]:
            self._games.wait()  # setting a state draws only the small frame
        return self._games.pictures[0].copy()

    def key_bindings(self) -> KeyBindings:
        actions = {keys: action for action, keys in enumerate(_KEYS)} | {"space": 9}
        return actions, "Arrows move, and Space fires. Some games also use D, A, W, S, Q and E."

    def _close(self) -> None:
        if self._pool:
            self._pool.shutdown()
        self._close_games()
        del self._initial_state

    def _close_games(self) -> None:
        self._games.close()


class GeneratedAssetsEnv(ProcgenEnv):
    """Procgen dies when it saves a state with generated assets, so each episode gets a new env."""

    can_shrink = False

    def _make_games(self) -> None:
        self._singles: dict[int, Games] = {}

    def _reset(self, slots: list[int]) -> Sequence[np.ndarray]:
        return self._each(self._start_level, slots)

    def _start_level(self, slot: int) -> np.ndarray:
        self._singles[slot] = games = Games(self.spec, self.levels[slot], renders=self.renders)
        return games.frames[0]

    def _start_step(self, actions: np.ndarray) -> None:
        def play(slots: range) -> None:
            for slot in slots:
                self._singles[slot].act()
                self._singles[slot].wait()

        for slot, games in self._singles.items():
            games.actions[0] = actions[slot]
        for first in range(min(self.cores, self.slots)):
            self._in_background(play, range(first, self.slots, self.cores))

    def _step(self, actions: np.ndarray) -> RawStep:
        self._settle()
        singles = (self._singles[slot] for slot in range(self.slots))
        rows = ((each.frames, each.rewards, each.ended, each.completed) for each in singles)
        return self._outcome(*map(np.concatenate, zip(*rows, strict=True)))

    def render(self) -> np.ndarray:
        return self._singles[0].pictures[0].copy()

    def _save(self) -> None:
        return None

    def _close_games(self) -> None:
        for games in self._singles.values():
            games.close()
