"""Labels the states that a shard plays, by trying each action from their saved copies."""

import weakref
from collections.abc import Callable
from contextlib import closing
from random import Random
from typing import Any

import numpy as np

from levelfleet.algorithms.expert_iteration.graph import (
    HOLD,
    KEPT_GRAPHS,
    PAD,
    Graphs,
    LevelGraph,
    hold,
)
from levelfleet.algorithms.expert_iteration.spec import ExpertIterationSpec
from levelfleet.core.formats.tensors import Arrays
from levelfleet.core.levels import LevelSet
from levelfleet.envs.procgen.batch import Games
from levelfleet.envs.procgen.blind import BlindGames
from levelfleet.envs.procgen.env import ProcgenEnv
from levelfleet.envs.procgen.games import SPACES
from levelfleet.envs.procgen.spec import ProcgenSpec
from levelfleet.envs.procgen.state import bare, surroundings, view_of, with_generators

_STEP_WORTH = 3.0
"""An action that leads one step nearer to completing is e to this power times as likely."""
_MOVE_STEPS = 2
"""A move is where an action leads in so many steps."""
_LONGEST_START = 6
"""A playout begins with its action for up to so many steps."""
_TURN_CHANCE, _REST_CHANCE, _BUTTON_CHANCE = 0.25, 0.25, 0.15
_PROBED_LEVELS = 4
_LONGEST_RELOAD = 12

# The shards of one game share their graphs, which go when the last of them does.
_graphs = weakref.WeakValueDictionary[object, Graphs]()


class Teacher:
    """Its labels depend on the states and the rollout's random stream, and on nothing before."""

    def __init__(
        self, spec: ExpertIterationSpec, env: ProcgenSpec, check_stop: Callable[[], None]
    ) -> None:
        self._spec, self._check_stop, level = spec, check_stop, env.levels[0]
        self._graphs = _graphs.setdefault(
            (env.without_levels(), spec.cells), Graphs(env, spec.cells)
        )
        self._actions = np.array([*PAD, *working_buttons(env)])
        self._slots = np.zeros(SPACES.actions, int)
        """That of each action. A button that does nothing shares that of resting."""
        self._slots[self._actions] = range(len(self._actions))
        self._holds = BlindGames(env, level, len(self._actions))
        self._playouts = BlindGames(env, level, len(self._actions) * spec.playouts)
        self._camera = Games(env, level)
        self._opening = self._holds.get_state(0)

    def close(self) -> None:
        for games in (self._holds, self._playouts, self._camera):
            games.close()

    def begin_rollout(self, levels: LevelSet, rng: np.random.Generator) -> None:
        self._levels, self._rng = levels, rng
        # It draws futures of its own, so that no label rests on luck that the policy cannot see.
        seeds = rng.integers(2**62, size=4 * self._spec.playouts).tolist()
        self._chances = [" ".join(map(str, Random(seed).getstate()[1])) for seed in seeds]
        for slot in range(len(self._actions)):
            self._holds.set_state(slot, with_generators(self._opening, self._chances[0]))

    def columns(self, env: ProcgenEnv) -> Arrays:
        """Of the frames that are about to be played on. With nothing to teach, targets are zero."""
        found = {name: np.zeros(env.slots, dtype) for name, dtype in self._spec.columns.items()}

        def note(place: tuple[int, int], graph: LevelGraph, state: bytes) -> None:
            for name, value in self.label(graph, bare(state)).items():
                found[name][place] = value

        for slot, state in enumerate(env.states()):
            graph = self._graphs.of(int(env.levels[slot]), self._check_stop)
            note((slot, 0), graph, state)
            if not self._spec.archive:
                continue
            if len(self._levels) <= KEPT_GRAPHS:  # or each draw would need a new graph
                level = self._levels[int(self._rng.integers(len(self._levels)))]
                graph = self._graphs.of(level, self._check_stop)
            if archived := graph.draw(self._rng):
                self._camera.set_state(0, with_generators(archived))
                found["archived_frames"][slot] = self._camera.frames[0]
                note((slot, 1), graph, self._camera.get_state(0))
        return found

    def label(self, graph: LevelGraph, state: bytes) -> dict[str, Any]:
        """Each of `LABELS`, for a bare state whose frame has been drawn."""
        distances, steps = self._hold(graph, state)
        scores = -_STEP_WORTH * distances
        if not graph.is_quiet:
            scores += self._returns(state) / self._spec.softness
        targets = np.zeros(SPACES.actions)
        if scores.min() < scores.max():
            # Of the actions that come to the same, the plainest has all of their probability.
            outcomes = [(path.tobytes(), score) for path, score in zip(steps, scores, strict=True)]
            is_plainest = [outcomes.index(outcome) == i for i, outcome in enumerate(outcomes)]
            weights = np.exp(scores - scores.max()) * is_plainest
            targets[self._actions] = weights / weights.sum()
        row, column, scale = view_of(state)
        # Where things move or pay, going back is no waste. So no move is taught, and none shunned.
        moves = steps[self._slots, _MOVE_STEPS - 1, ::-1] * [-1, 1] * scale * graph.is_quiet
        return {
            "targets": targets, "moves": np.nan_to_num(moves), "goes_on": np.isfinite(moves[:, 0]),
            "places": (row, column), "quiet": graph.is_quiet,
        }  # fmt: skip

    def _hold(self, graph: LevelGraph, state: bytes) -> tuple[np.ndarray, np.ndarray]:
        """How near to completing each action comes while it is held, and the x and y that it has
        gained after each step. Those are NaN once its episode has ended."""
        found = np.full((len(self._actions), HOLD), np.inf)
        places = np.full((*found.shape, 2), np.nan)
        for slot, step, cell, place, _ in hold(self._holds, with_generators(state), self._actions):
            found[slot, step], places[slot, step] = graph.distances.get(cell, np.inf), place
        nearest = np.minimum.accumulate(found, axis=1)
        beyond = nearest.max(initial=0, where=np.isfinite(nearest)) + 1
        return nearest.clip(max=beyond).mean(axis=1), places - surroundings(state)[1:]

    def _returns(self, state: bytes) -> np.ndarray:
        """Each action's mean over playouts. All actions meet the same futures."""
        spec, games, count = self._spec, self._playouts, len(self._actions)
        chances = self._rng.permutation(len(self._chances))[: spec.playouts]
        for playout, chance in enumerate(chances):
            whole = with_generators(state, self._chances[chance])
            for slot in range(playout * count, (playout + 1) * count):
                games.set_state(slot, whole)
        plans = self._plans()
        rewards = np.empty(plans.shape)
        ended, completed = np.empty((2, *plans.shape), bool)
        for step, actions in enumerate(plans):
            games.actions[:] = actions
            games.act()
            games.wait()
            rewards[step] = games.rewards
            ended[step], completed[step] = games.ended, games.completed
        rewards -= spec.death_cost * (ended & ~completed)
        is_same_episode = ended.cumsum(axis=0) == ended
        discounted = spec.gamma ** np.arange(spec.horizon)[:, None] * rewards * is_same_episode
        return discounted.sum(axis=0).reshape(spec.playouts, count).mean(axis=0)

    def _plans(self) -> np.ndarray:
        """[steps, slots]: each action for a while, and then the same random ones."""
        rng, (steps, playouts) = self._rng, (shape := (self._spec.horizon, self._spec.playouts))
        stretches = (rng.random(shape) < _TURN_CHANCE).cumsum(axis=0)
        pad = rng.integers(len(PAD), size=(steps + 1, playouts))
        pad[rng.random(pad.shape) < _REST_CHANCE] = PAD[0]
        later = np.take_along_axis(pad, stretches, axis=0)
        if len(buttons := self._actions[len(PAD) :]):
            later = np.where(rng.random(shape) < _BUTTON_CHANCE, rng.choice(buttons, shape), later)
        starts = (np.arange(playouts) + rng.random(playouts)) / playouts * _LONGEST_START
        is_start = np.arange(steps)[:, None] <= starts
        return np.where(is_start[..., None], self._actions, later[..., None]).reshape(steps, -1)


def working_buttons(env: ProcgenSpec) -> list[int]:
    """Most games read one, or none. On some levels a shot is gone at once, so several are tried,
    and always the same ones."""
    return sorted({button for level in range(_PROBED_LEVELS) for button in _felt(env, level)})


def _felt(env: ProcgenSpec, level: int) -> list[int]:
    """The buttons that leave the level otherwise than resting does."""
    actions = [PAD[0], *range(len(PAD), SPACES.actions)]
    with closing(BlindGames(env, level, len(actions))) as games:
        opening = with_generators(games.get_state(0))  # a state also holds its slot's number
        for slot in range(len(actions)):
            games.set_state(slot, opening)
        # Ending on a rest clears the state's copies of the last action.
        for step in [*[actions] * _LONGEST_RELOAD, PAD[0]]:
            games.actions[:] = step
            games.act()
            games.wait()
        resting, *pressed = map(games.get_state, range(len(actions)))
    return [button for button, state in zip(actions[1:], pressed, strict=True) if state != resting]
