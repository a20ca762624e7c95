"""Procgen, with a level assigned to each slot."""

import io
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, redirect_stderr
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from levelfleet.core.formats.tensors import Arrays
from levelfleet.core.spaces import Spaces
from levelfleet.envs.base import BatchedEnv, Outcome
from levelfleet.envs.procgen.batch import Games, game_options
from levelfleet.envs.procgen.games import SPACES, procgen_time_limit
from levelfleet.envs.procgen.library import library_for, note_stock_env
from levelfleet.envs.procgen.spec import ProcgenSpec
from levelfleet.envs.procgen.state import without_idle_generators
from levelfleet.spec.envs import EnvSpec

_T = TypeVar("_T")
_KEPT_OPENINGS = 1024  # 20 to 40 KB each
_construction = threading.Lock()


def stock_env(spec: ProcgenSpec, level: int, slots: int = 1) -> Any:
    """An unmodified gym3 env whose slots all play one level."""
    with _construction:
        env = _env_class()(slots, num_threads=0, **game_options(spec, level))
        # gym3 opens the library for every env, and cffi keeps each handle for good: 12 KB a level.
        if "dlopen" not in vars(env._ffi):
            env._ffi.dlopen = cache(env._ffi.dlopen)
    note_stock_env()
    return safe_to_collect(env)


def safe_to_collect(env: Any) -> Any:
    """Keeps a gym3 env that the garbage collector frees from hanging or crashing the process."""
    # cffi looks a function up under a lock. If the collector closed this env in the middle of
    # another look-up, and had to find `close` first, the thread would wait for itself.
    _ = env._c_lib.libenv_close
    # CPython crashes if it clears a memoryview that cffi still holds, so these stay out of reach.
    weakref.finalize(env, lambda *kept: None, env._c_rew_buffer, env._c_first_buffer)
    return env


@lru_cache(maxsize=1)
def _env_class() -> Any:
    with redirect_stderr(io.StringIO()):  # the old gym package prints a notice on import
        from procgen import ProcgenGym3Env
    return ProcgenGym3Env


def load_assets(game: str = "maze") -> None:
    """Does ahead of time what a game's first env would. The default serves 11 of the 16 games."""
    library_for(game)


class Opening(NamedTuple):
    state: bytes
    frame: np.ndarray


def opening(spec: ProcgenSpec, level: int) -> Opening:
    with closing(Games(spec, level)) as donor:
        return Opening(without_idle_generators(donor.get_state(0)), donor.frames[0])


# The envs of one game share their openings, which go when the last of them does.
_openings = weakref.WeakValueDictionary[EnvSpec, Callable[[int], Opening]]()


class ProcgenEnv(BatchedEnv):
    """Every episode starts from the saved state of a fresh one-level env.

    So any set of levels can be played, and no episode depends on the one before it.

    With several cores, Procgen's own threads take the steps. An episode's first frame is known
    beforehand, so another thread moves the slot to that state while the actions are chosen.
    """

    _spec: ProcgenSpec

    def _open(self, rng: np.random.Generator) -> Spaces:
        spec = self._spec
        self._time_limit = procgen_time_limit(spec.game, spec.mode)
        self._pool = ThreadPoolExecutor(self._cores, "procgen") if self._cores > 1 else None
        self._moves: list[Future[None]] = []
        self._opening = _openings.setdefault(
            spec.without_levels(), lru_cache(_KEPT_OPENINGS)(partial(opening, spec))
        )
        self._make_games()
        return SPACES

    def _make_games(self) -> None:
        threads = min(self._cores, self.slots) if self._pool else 0
        self._games = Games(self._spec, self.levels[0], self.slots, threads)

    def _begin(self, slots: list[int], finished: np.ndarray) -> Sequence[np.ndarray]:
        return [self._start_level(slot, int(self.levels[slot])) for slot in slots]

    def _start_level(self, slot: int, level: int) -> np.ndarray:
        state, frame = self._opening(level)
        self._in_background(self._games.set_state, slot, state)
        return frame

    def _send(self, actions: np.ndarray) -> None:
        self._settle()
        self._games.actions[:] = actions
        self._games.act()

    def _receive(self) -> Outcome:
        games = self._games
        games.wait()
        return self._outcome(games.frames, games.rewards.copy(), games.ended, games.completed)

    def _outcome(
        self, frames: np.ndarray, rewards: np.ndarray, ended: np.ndarray, completed: np.ndarray
    ) -> Outcome:
        never = np.zeros(self.slots, bool)
        if not np.count_nonzero(ended):
            return Outcome(frames, rewards, never, never, never, never)
        for slot in ended.nonzero()[0].tolist():
            frames[slot] = self.frames[slot]  # Procgen never draws an episode's final state
        completed = ended & completed
        timed_out = (ended ^ completed) & (self._lengths >= self._time_limit)
        return Outcome(frames, rewards, ended ^ timed_out, timed_out, completed, never)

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

    def _states(self, slots: Iterable[int]) -> Arrays:
        states = map(without_idle_generators, self._each(self._games.get_state, slots))
        return {f"slot{i}": np.frombuffer(state, np.uint8) for i, state in enumerate(states)}

    def save(self) -> Arrays | None:
        return self._bookkeeping() | self._states(range(self.slots))

    def restore(self, saved: Arrays) -> None:
        super().restore(saved)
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

    def _close(self) -> None:
        if self._pool:
            self._pool.shutdown()
        self._close_games()
        del self._opening

    def _close_games(self) -> None:
        self._games.close()


class GeneratedAssetsEnv(ProcgenEnv):
    """Procgen dies when it saves a state with generated assets, so each episode gets a new env."""

    _has_pictures = False

    def _make_games(self) -> None:
        self._singles: dict[int, Games] = {}

    def _begin(self, slots: list[int], finished: np.ndarray) -> Sequence[np.ndarray]:
        return self._each(lambda slot: self._start_level(slot, int(self.levels[slot])), slots)

    def _start_level(self, slot: int, level: int) -> np.ndarray:
        self._singles[slot] = games = Games(self._spec, level, large=self._has_pictures)
        return games.frames[0]

    def _send(self, actions: np.ndarray) -> None:
        def play(slots: range) -> None:
            for slot in slots:
                self._singles[slot].act()
                self._singles[slot].wait()

        for slot, games in self._singles.items():
            games.actions[0] = actions[slot]
        for first in range(min(self._cores, self.slots)):
            self._in_background(play, range(first, self.slots, self._cores))

    def _receive(self) -> Outcome:
        self._settle()
        singles = (self._singles[slot] for slot in range(self.slots))
        rows = ((each.frames, each.rewards, each.ended, each.completed) for each in singles)
        return self._outcome(*map(np.concatenate, zip(*rows, strict=True)))

    def save(self) -> None:
        return None

    def _close_games(self) -> None:
        for games in self._singles.values():
            games.close()
