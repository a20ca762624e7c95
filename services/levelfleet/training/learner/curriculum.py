"""The learner's side of the choice of levels: the phase, and the scores of PLR."""

from dataclasses import replace

import numpy as np

from levelfleet.algorithms.base import ValueErrors
from levelfleet.core.formats.tensors import Arrays
from levelfleet.spec.curriculum import PLRSpec
from levelfleet.training.learner.plr import PLR
from levelfleet.training.level_assignment import LevelAssignment
from levelfleet.training.task import Task

# They travel with every copy of the weights. A shard that uses up its levels starts them again.
_MOST_ASSIGNED = 65_536


class Curriculum:
    def __init__(self, task: Task) -> None:
        self._task, self._phase = task, 0
        self._plr = self._new_plr()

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
        if not (self._plr and isinstance(options, PLRSpec)):
            return assignment
        slots, shards = spec.resources.shard_size, spec.shards
        each = min(slots * (spec.algorithm.rollout + 1), max(_MOST_ASSIGNED // shards, slots))
        chances = self._plr.probabilities(options.temperature, options.staleness, options.max_share)
        rng = self._task.rng("levels", updates)
        drawn = self._plr.draw(each * shards, chances, options.replay_after, rng)
        return replace(assignment, shard_levels=drawn.reshape(each, shards).T)

    def observe(self, errors: ValueErrors | None) -> dict[str, float]:
        """Returns metrics."""
        metrics = {"phase": float(self._phase)} if self._task.spec.phases else {}
        if self._plr and errors:
            self._plr.observe(*errors[:-1], errors.sizes.cpu().numpy())
            metrics["levels_scored"] = np.count_nonzero(~np.isnan(self._plr.scores))
        return metrics

    def state(self) -> Arrays:
        return {"phase": np.array(self._phase)} | self._plr.state() if self._plr else {}

    def load_state(self, state: Arrays) -> None:
        if self._plr and state:
            self._enter(int(state["phase"]))
            self._plr.load_state(state)

    def _enter(self, phase: int) -> None:
        """Scores carry over where only the set of levels changes."""
        if phase != self._phase:
            envs, before = self._task.spec.envs, self._plr
            is_same_game = envs[phase].without_levels() == envs[self._phase].without_levels()
            self._phase = phase
            self._plr = self._new_plr()
            if before and self._plr and is_same_game:
                self._plr.load_state(before.state())

    def _new_plr(self) -> PLR | None:
        spec = self._task.spec
        if isinstance(spec.sampler, PLRSpec):
            return PLR(spec.envs[self._phase].levels, spec.algorithm.envs)
        return None
