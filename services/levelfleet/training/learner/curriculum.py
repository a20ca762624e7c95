"""The learner's side of the choice of levels: the phase, and the scores of PLR."""

from dataclasses import replace

import numpy as np

from levelfleet.algorithms.base import ValueErrors
from levelfleet.core.formats.tensors import Arrays, prefixed, under
from levelfleet.spec.curriculum import PLRSpec
from levelfleet.training.learner.plr import PLR
from levelfleet.training.level_assignment import LevelAssignment
from levelfleet.training.task import Task

# They travel with every copy of the weights. A shard that uses up its levels starts them again.
_MOST_ASSIGNED = 65_536


class Curriculum:
    def __init__(self, task: Task) -> None:
        self._task, self._phase = task, 0
        self._plrs = self._new_plrs()
        """One for each game, as a level's number and its errors mean nothing in another."""

    def assignment(self, steps: int, updates: int) -> LevelAssignment:
        spec, options = self._task.spec, self._task.spec.sampler
        self._enter(spec.phase_at(steps))
        assignment = LevelAssignment(self._phase, progress=steps / spec.budget)
        if batch := spec.algorithm.level_batch:
            levels, number = spec.envs[self._phase].levels, updates // batch.updates
            places = self._task.rng("levels", number).integers(len(levels), size=batch.levels)
            chosen, slots = [levels[place] for place in places.tolist()], spec.resources.shard_size
            rows = [np.roll(chosen, -shard * slots) for shard in range(spec.shards)]
            return replace(assignment, shard_levels=np.array(rows), round=number)
        if not (self._plrs and isinstance(options, PLRSpec)):
            return assignment
        slots, shards = spec.resources.shard_size, spec.shards
        each = min(slots * (spec.algorithm.rollout + 1), max(_MOST_ASSIGNED // shards, slots))
        rng, drawn = self._task.rng("levels", updates), np.empty((each, shards), np.int32)
        games = np.array([spec.game_of(shard) for shard in range(shards)])
        for game, plr in enumerate(self._plrs):
            chances = plr.probabilities(options.temperature, options.staleness, options.max_share)
            own = plr.draw(drawn.size // len(self._plrs), chances, options.replay_after, rng)
            drawn[:, games == game] = own.reshape(each, -1)
        return replace(assignment, shard_levels=drawn.T)

    def observe(self, errors: ValueErrors | None) -> dict[str, float]:
        """Returns metrics."""
        metrics = {"phase": float(self._phase)} if self._task.spec.phases else {}
        if self._plrs and errors:
            arrays = *errors[:-1], errors.sizes.cpu().numpy()
            games = np.array(self._task.spec.games_of_envs)[errors.envs]
            for game, plr in enumerate(self._plrs):
                plr.observe(*(array[games == game] for array in arrays))
            metrics["levels_scored"] = np.count_nonzero(~np.isnan([p.scores for p in self._plrs]))
        return metrics

    def state(self) -> Arrays:
        state = {"phase": np.array(self._phase)} if self._plrs else {}
        for game, plr in enumerate(self._plrs):
            state |= prefixed(str(game), plr.state()) if game else plr.state()
        return state

    def load_state(self, state: Arrays) -> None:
        if self._plrs and state:
            self._enter(int(state["phase"]))
            for game, plr in enumerate(self._plrs):
                plr.load_state(under(str(game), state) if game else state)

    def _enter(self, phase: int) -> None:
        """Scores carry over where only the set of levels changes."""
        if phase != self._phase:
            envs, before = self._task.spec.envs, self._plrs
            is_same_game = envs[phase].without_levels() == envs[self._phase].without_levels()
            self._phase = phase
            self._plrs = self._new_plrs()
            for plr, old in zip(self._plrs, before, strict=True) if is_same_game else ():
                plr.load_state(old.state())

    def _new_plrs(self) -> list[PLR]:
        spec = self._task.spec
        games = spec.env.ids if isinstance(spec.sampler, PLRSpec) else ()
        return [PLR(spec.envs[self._phase].levels, spec.algorithm.envs) for _ in games]
