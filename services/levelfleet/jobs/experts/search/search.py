"""Looks for a route that completes a level, in rounds of a few dozen steps.

Two methods take turns and feed one archive. Exploring returns to a rarely tried cell and plays at
random, which finds far places. Diving keeps the best of several random stretches and goes on from
its end, which gathers reward and stays alive. Neither knows anything about a game.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random

from levelfleet.envs.procgen.simulator import Simulator
from levelfleet.envs.procgen.state import StatePacker, scene_of
from levelfleet.jobs.experts.search.archive import Archive, Waypoint
from levelfleet.jobs.experts.search.routes import FIRST_BUTTON, Route, extend, presses

_BUTTONS = 6
MAX_STEPS_PER_RESTORE = 40
_SAVE_EVERY = 6  # a save costs as much as four steps
_HEAD_START = 4000
"""Steps that exploring has to itself. They are enough for small levels."""
_DIVE_PATIENCE = 300
"""Steps that a dive goes on without any reward."""
_DIVE_SETBACKS = 5
# The chances of pressing a button to choose from, by taste.
_EAGERNESS = {-1: (0, 0.15, 0.3), 0: (0, 0, 0.15, 0.5), 1: (0.3, 0.6, 0.8)}


@dataclass
class Dive:
    trail: list[Waypoint]
    tries: int
    stretch: int
    taste: int
    """For buttons: 1, 0 or -1. They may use something up, or pay only after many presses."""
    gained_at: int
    """The length of its route when the return last rose."""
    deepest: int = 0
    setbacks: int = 0


@dataclass
class SearchState:
    archive: Archive = field(default_factory=Archive)
    best: Route = field(default_factory=Route)
    dive: Dive | None = None
    rounds: int = 0
    explored: int = 0
    dived: int = 0


class Search:
    """Each round has a random stream of its own, so pausing changes nothing."""

    def __init__(
        self,
        simulator: Simulator,
        seed: int,
        origin: Route,
        state: SearchState | None = None,
        check_caps: Callable[[int], None] = lambda steps: None,
    ) -> None:
        """Routes begin with `origin`. `check_caps` gets the round's steps so far, and may raise."""
        self._simulator, self._seed, self._check_caps = simulator, seed, check_caps
        self._packer = StatePacker(simulator.initial_state)
        simulator.restore(simulator.initial_state)
        extend(simulator, Route(), origin.actions)
        self._start = Waypoint(origin, self._packer.pack(opening := simulator.save()))
        self.state = state or SearchState()
        if state is None:
            self.state.archive.put(scene_of(opening), self._start)

    def play_round(self) -> None:
        state, before = self.state, self._simulator.steps
        self._round_began = before
        self._check_caps(0)
        rng = Random(self._seed + state.rounds)
        if state.explored <= state.dived + _HEAD_START:
            # Once there is a route, short hops from anywhere look for short cuts.
            refining = state.best.completed
            length = rng.choice((6, 12) if refining else (12, MAX_STEPS_PER_RESTORE))
            self._explore(state.archive.pick(rng, refining), random_actions(rng, length), rng)
            state.explored += self._simulator.steps - before
        else:
            state.dive = self._dive(state.dive or self._new_dive(rng), rng)
            state.dived += self._simulator.steps - before
        state.rounds += 1

    def _explore(self, start: Waypoint, actions: bytes, rng: Random) -> None:
        route, played = self._return_to(start), 0
        while played < len(actions) and not route.ended:
            stretch = actions[played : played + rng.randint(1, _SAVE_EVERY)]
            route, played = self._extend(route, stretch), played + len(stretch)
            if not route.ended:
                state = self._simulator.save()
                if self.state.archive.visit(scene := scene_of(state), route):
                    self.state.archive.put(scene, Waypoint(route, self._packer.pack(state)))

    def _new_dive(self, rng: Random) -> Dive:
        start = self._start if rng.random() < 0.25 else self.state.archive.pick(rng, False)
        tries, stretch = rng.choice((3, 6, 12, 24)), rng.choice((12, 24, 36))
        return Dive(
            [start], tries, stretch, rng.choice((-1, 0, 1)), gained_at=len(start.route.actions)
        )

    def _dive(self, dive: Dive, rng: Random) -> Dive | None:
        """One stretch further, or some way back if every try died."""
        tip = dive.trail[-1]
        best: tuple[tuple[float, ...], Route, bytes] | None = None
        for _ in range(dive.tries):
            actions = random_actions(rng, dive.stretch, _EAGERNESS[dive.taste])
            route = self._extend(self._return_to(tip), actions)
            rank = route.rung, dive.taste * presses(actions)
            if not route.ended and (best is None or rank >= best[0][:2]):
                state = self._simulator.save()
                ranked = (*rank, -self.state.archive.wear(scene_of(state)))
                if best is None or ranked > best[0]:
                    best = ranked, route, state
        if best is None:
            del dive.trail[-(2**dive.setbacks) :]
            dive.setbacks += 1
            return dive if dive.trail and dive.setbacks <= _DIVE_SETBACKS else None

        _, route, state = best
        dive.trail.append(Waypoint(route, self._packer.pack(state)))
        self.state.archive.put(scene_of(state), dive.trail[-1])
        length = len(route.actions)
        if route.rung > tip.route.rung:
            dive.gained_at = length
        if length > dive.deepest:
            dive.deepest, dive.setbacks = length, 0
        return dive if length - dive.gained_at < _DIVE_PATIENCE else None

    def _return_to(self, waypoint: Waypoint) -> Route:
        self._check_caps(self._simulator.steps - self._round_began)
        self._simulator.restore(self._packer.unpack(waypoint.packed_state))
        return waypoint.route

    def _extend(self, route: Route, actions: bytes) -> Route:
        route = extend(self._simulator, route, actions)
        if route.merit > self.state.best.merit or not self.state.best.actions:
            self.state.best = route
        return route


def random_actions(rng: Random, count: int, eagerness: Sequence[float] = _EAGERNESS[0]) -> bytes:
    """In a style of its own: how long it holds a direction, and how often it presses a button."""
    hold, chance = rng.choice((1.5, 3, 8)), rng.choice(eagerness)
    actions = b""
    while len(actions) < count:
        if rng.random() < chance:
            actions += bytes([FIRST_BUTTON + rng.randrange(_BUTTONS) * (rng.random() < 0.5)])
        else:
            actions += bytes([rng.randrange(FIRST_BUTTON)]) * (1 + int(rng.expovariate(1 / hold)))
    return actions[:count]
