"""Makes a route shorter and smoother, without losing any of its return."""

from collections.abc import Callable, Iterator
from itertools import accumulate, groupby

import numpy as np

from levelfleet.envs.procgen.simulator import Simulator
from levelfleet.envs.procgen.state import Scene, scene_of, without_action
from levelfleet.jobs.experts.search.routes import NO_OP, Route, presses

# No-op; left, right, up, down; the diagonals; the buttons.
PREFERENCE = bytes([NO_OP, 1, 7, 5, 3, 2, 8, 0, 6, 9, 10, 11, 12, 13, 14])
_GRACE_STEPS = 12
"""How late a reward may come after an edit, before the edit is given up."""
_RESTORE_COST = 6

Edit = tuple[int, int, bytes]
"""Puts the bytes in place of actions[start:stop]."""


def polish(
    simulator: Simulator, route: Route, steps: int, has_time: Callable[[], bool] = lambda: True
) -> Route:
    """Tries edits until none helps, within `steps`."""
    polisher = _Polisher(simulator, route, steps, has_time)
    while polisher.has_budget:
        before = polisher.route
        for edits in (_loops, _long_cuts, _short_cuts, _smoothings):
            polisher.sweep(edits(polisher))
        if polisher.route == before:
            break
    return polisher.route


def canonical(simulator: Simulator, route: Route) -> Route:
    """Each action becomes the first in `PREFERENCE` that leads to the same state."""
    chosen, state = bytearray(), simulator.initial_state
    simulator.restore(state)
    for action in route.actions:
        outcome = simulator.step(action), simulator.completed
        frame, after = simulator.frame.copy(), simulator.save()
        for rival in PREFERENCE[: PREFERENCE.index(action)]:
            simulator.restore(state)
            if (
                (simulator.step(rival), simulator.completed) == outcome
                and np.array_equal(simulator.frame, frame)
                and without_action(same := simulator.save()) == without_action(after)
            ):
                action, after = rival, same
                break
        else:
            simulator.restore(after)
        chosen.append(action)
        state = after
    return route._replace(actions=bytes(chosen))


def _cost(route: Route) -> tuple[float, int, int]:
    changes = sum(1 for _ in groupby(route.actions))
    return -route.rung, len(route.actions), changes + presses(route.actions)


class _Polisher:
    def __init__(
        self, simulator: Simulator, route: Route, steps: int, has_time: Callable[[], bool]
    ) -> None:
        self._has_time = has_time
        self._simulator, self.route, self._budget = simulator, route, steps
        self._traced = Route()

    @property
    def has_budget(self) -> bool:
        return self._budget > len(self.route.actions) + _RESTORE_COST and self._has_time()

    def trace(self) -> None:
        """Finds the state, the scene and the return before each step."""
        if self._traced == self.route:
            return
        self._traced, self._states, rewards = self.route, [], []
        self._simulator.restore(self._simulator.initial_state)
        for action in self.route.actions:
            self._states.append(self._simulator.save())
            rewards.append(self._simulator.step(action)[0])
        self.scores = list(accumulate(rewards, initial=0.0))
        self.scenes = [scene_of(state) for state in self._states]
        self._budget -= len(rewards)

    def sweep(self, edits: Iterator[Edit]) -> None:
        """Edits come last first, so the trace stays true up to the start of each."""
        if not self.has_budget:
            return
        self.trace()
        true_until = len(self.route.actions)
        for start, stop, replacement in edits:
            if not self.has_budget:
                return
            if stop <= true_until and self._try(start, stop, replacement):
                true_until = start

    def _try(self, start: int, stop: int, replacement: bytes) -> bool:
        old, simulator = self.route, self._simulator
        actions = old.actions[:start] + replacement + old.actions[stop:]
        # Where each step stood in the traced route, less the grace.
        shift = len(self._traced.actions) - len(actions) - _GRACE_STEPS
        simulator.restore(self._states[start])
        self._budget -= _RESTORE_COST
        score = self.scores[start]
        for step in range(start, len(actions)):
            reward, ended = simulator.step(actions[step])
            score += reward
            self._budget -= 1
            if ended:
                new = Route(actions[: step + 1], score, True, simulator.completed)
                if new.completed and _cost(new) < _cost(old):
                    self.route = new
                return self.route is new
            if step - start >= _GRACE_STEPS and score < self.scores[step + shift] - 1e-3:
                break
        return False


def _loops(polisher: _Polisher) -> Iterator[Edit]:
    """Stretches that end where they began, having gained nothing."""

    def key(scene: Scene, score: float) -> tuple[float, ...]:
        return round(2 * scene.x), round(2 * scene.y), scene.entities, round(score, 3)

    keys = list(map(key, polisher.scenes, polisher.scores))
    first_seen = {place: step for step, place in reversed(list(enumerate(keys)))}
    for stop in reversed(range(len(keys))):
        if (start := first_seen[keys[stop]]) < stop:
            yield start, stop, b""


def _long_cuts(polisher: _Polisher) -> Iterator[Edit]:
    for stop in range(len(polisher.route.actions), 7, -4):
        yield stop - 8, stop, b""


def _short_cuts(polisher: _Polisher) -> Iterator[Edit]:
    for stop in range(len(polisher.route.actions), 0, -1):
        yield from ((stop - span, stop, b"") for span in (2, 1) if span <= stop)


def _smoothings(polisher: _Polisher) -> Iterator[Edit]:
    """Each run of one action gives way to the one before it, to the one after it, or to no-ops."""
    runs = [bytes(run) for _, run in groupby(polisher.route.actions)]
    stop = len(polisher.route.actions)
    for place in reversed(range(len(runs))):
        start = stop - len(runs[place])
        neighbours = [run[0] for run in runs[max(place - 1, 0) : place + 2]]
        for action in dict.fromkeys((*neighbours, NO_OP)):
            if action != runs[place][0]:
                yield start, stop, bytes([action]) * (stop - start)
        stop = start
