"""One attempt at one level: search, polish and distil, until the network completes it."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import torch

from levelfleet.code.collecting import job_versions
from levelfleet.core.errors import Interrupted
from levelfleet.core.formats.solution import Solution
from levelfleet.core.records import Ending, Progress, Records, TaskFiles
from levelfleet.envs.procgen.simulator import Simulator
from levelfleet.envs.procgen.spec import ProcgenSpec
from levelfleet.jobs.experts.search.checkpoint import SearchCheckpoint
from levelfleet.jobs.experts.search.distil import distil, observations_along
from levelfleet.jobs.experts.search.polish import canonical, polish
from levelfleet.jobs.experts.search.routes import Route, extend
from levelfleet.jobs.experts.search.search import MAX_STEPS_PER_RESTORE, Search
from levelfleet.jobs.experts.search.spec import SearchSpec
from levelfleet.policies.devices import pick_device
from levelfleet.spec.stages import Order
from levelfleet.training.restoring import newest_checkpoint
from levelfleet.training.task import Task
from levelfleet.training.trials import Proof, prove

_SEARCH_SHARE = 0.92
"""Of `time_limit`. The rest is kept for distilling."""
_POLISH_STEPS = 40_000
_REFINING_STEPS_PER_ACTION = 100
_REPORT_SECONDS = 1.0


class _Capped(Exception):
    """Its arguments are those of `Ending.at_cap`."""


def solve(order: Order, records: Records, check_stop: Callable[[], None]) -> Ending:
    return Solver(order, records, check_stop).run()


class Solver:
    """Its choices go by steps and never by the clock, so slices and faults change no result."""

    def __init__(self, order: Order, records: Records, check_stop: Callable[[], None]) -> None:
        task = Task.of(order)
        spec = task.spec
        assert isinstance(spec.env, ProcgenSpec) and isinstance(spec.algorithm, SearchSpec)
        assert task.level is not None
        self._task, self._level = task, task.level
        self._env, self._options = spec.env, spec.algorithm
        self._order, self._records, self._check_stop = order, records, check_stop
        self._simulator = Simulator(spec.env, task.level)
        self._state = SearchCheckpoint(spec.env.build)
        # A process's first env and first optimiser take seconds to load. No level is charged that.
        torch.optim.Adam([torch.zeros(1)])
        self._clock = time.thread_time()
        self._saved_at = self._reported_at = time.monotonic()

    def run(self) -> Ending:
        build = self._state.env_build
        self._state = newest_checkpoint(self._records, SearchCheckpoint.loads, build) or self._state
        self._records.begin(self._state.steps, job_versions())
        self._reported_steps = self._state.steps
        with closing(self._simulator):
            try:
                ending = self._solve()
            except Interrupted:
                ending = Ending("stopped")
                self._save()
        return replace(ending, best_return=self._best.score, cpu_seconds=self._seconds())

    def _solve(self) -> Ending:
        state, slice_ends = self._state, self._seconds() + self._order.slice_seconds
        while True:
            try:
                if state.route is None and not self._search(slice_ends):
                    self._save()
                    return Ending("paused")
            except _Capped as cap:
                if not (state.search and state.search.best.completed):
                    return self._give_up(*cap.args)
            route = state.route or self._polish()
            if self._order.hand_over:  # another worker distils it
                self._save()
                return Ending("advanced", stage="distil")
            policy, proof = self._distil(route)
            if proof.solved:
                return self._succeed(route, policy, proof)
            self._go_back(route, proof)

    def _search(self, slice_ends: float) -> bool:
        """Goes on until it has a route and has refined it. False if the slice ended first."""
        state = self._state
        seed = int(self._task.rng("search", state.searches).integers(2**62))
        search = Search(self._simulator, seed, state.origin, state.search, self._check_caps)
        state.search = search.state
        while state.refine_until is None or state.steps < state.refine_until:
            self._keep_records()
            if state.refine_until is None and self._seconds() >= slice_ends:
                return False
            before = self._simulator.steps
            try:
                search.play_round()
            finally:
                state.steps += self._simulator.steps - before
            if state.refine_until is None and search.state.best.completed:
                # Where completing is all that pays, there is no higher return to look for.
                behind = not state.searches or search.state.best.rung < state.best.rung
                pays = len(search.state.archive.rungs) > 1 and behind
                brief = _REFINING_STEPS_PER_ACTION * len(search.state.best.actions)
                wanted = self._options.refine_steps
                state.refine_until = state.steps + (wanted if pays else min(wanted, brief))
        return True

    def _check_caps(self, steps_in_round: int) -> None:
        spec = self._task.spec
        if self._state.steps + steps_in_round + MAX_STEPS_PER_RESTORE > spec.steps:
            raise _Capped("steps", f"all {spec.steps:,} are spent")
        if not self._has_time():
            raise _Capped("time_limit", f"all {spec.time_limit:g} CPU seconds are spent")

    def _has_time(self) -> bool:
        return self._seconds() < _SEARCH_SHARE * (self._task.spec.time_limit or math.inf)

    def _polish(self) -> Route:
        state = self._state
        assert state.search
        found, before = state.search.best, self._simulator.steps
        # A second search is left as it is: polishing could lead back to what the network failed at.
        budget = 0 if state.searches else min(_POLISH_STEPS, self._task.spec.steps - state.steps)
        route = polish(self._simulator, found, budget, self._has_time)
        state.steps += self._simulator.steps - before
        state.route = state.best = canonical(self._simulator, route)
        state.search = state.refine_until = None
        return state.route

    def _distil(self, route: Route) -> tuple[bytes, Proof]:
        network = self._task.new_network()
        if route.actions:
            stacks = observations_along(self._simulator, route.actions, network.frame_stack)
            rng = self._task.rng("distil", self._state.searches)
            network.to(pick_device(self._order.device))
            distil(network, stacks, route.actions, rng, self._check_stop)
        policy = self._task.policy_file(network.weights(), self._state.steps)
        return policy, prove(policy, self._env, self._level)

    def _go_back(self, route: Route, proof: Proof) -> None:
        """Starts another search, a little before the step at which the network strayed."""
        state = self._state
        pairs = zip(route.actions, proof.actions[: proof.clear_steps], strict=False)
        followed = next((i for i, (a, b) in enumerate(pairs) if a != b), proof.clear_steps)
        self._records.log("info", f"the network strayed at step {followed}; searching again")
        state.searches, state.route = state.searches + 1, None
        back = int(self._task.rng("distil", state.searches, 0).integers(4, 12 * state.searches))
        self._simulator.restore(self._simulator.initial_state)
        state.origin = extend(self._simulator, Route(), route.actions[: max(followed - back, 0)])

    def _route_of(self, proof: Proof) -> Route:
        """That of a proof which completed the level."""
        return canonical(self._simulator, Route(proof.actions, proof.raw_return, True, True))

    def _succeed(self, route: Route, policy: bytes, proof: Proof) -> Ending:
        if proof.actions != route.actions:  # it strayed, and got there all the same
            route = self._route_of(proof)
        self._state.route = self._state.best = route
        self._state.search = None
        self._save(policy, route)
        if self._options.robustify:
            return Ending("advanced", solved=True, greedy_return=proof.raw_return, stage="train")
        return Ending("finished", solved=True, greedy_return=proof.raw_return)

    def _give_up(self, cap: str, spent: str) -> Ending:
        """The best attempt is distilled all the same, so that every level has a policy."""
        route = canonical(self._simulator, self._best)
        policy, proof = self._distil(route)
        if proof.completed and not proof.solved:  # by luck, and with no margin yet
            route = self._route_of(proof)
            policy, proof = self._distil(route)
        if proof.solved:
            return self._succeed(route, policy, proof)
        self._save(policy, route)
        why = "no network could play the route" if route.completed else "no route was found"
        return replace(Ending.at_cap(cap, f"{spent}, and {why}"), greedy_return=proof.raw_return)

    @property
    def _best(self) -> Route:
        state = self._state
        routes = [state.search.best] if state.search else []
        routes += [state.best] if state.best.actions or not routes else []
        return max(routes, key=lambda route: route.merit)

    def _seconds(self) -> float:
        before, self._clock = self._clock, time.thread_time()
        self._state.cpu_seconds += self._clock - before
        return self._state.cpu_seconds

    def _keep_records(self) -> None:
        self._check_stop()
        now = time.monotonic()
        if now - self._saved_at >= self._task.spec.checkpoint_every:
            self._save()
        elif now - self._reported_at >= _REPORT_SECONDS:
            self._report()

    def _report(self) -> None:
        steps, now, score = self._state.steps, time.monotonic(), self._best.score
        rate = (steps - self._reported_steps) / (now - self._reported_at)
        row = {"steps": steps, "time": time.time(), "best_return": score}
        self._records.report(Progress(steps, score, rate, [row], self._seconds()))
        self._reported_steps, self._reported_at = steps, now

    def _save(self, policy: bytes = b"", route: Route | None = None) -> None:
        self._report()
        state, solution = self._state, b""
        if route is not None:
            found = self._level, route.actions, route.score, route.completed
            solution = Solution(*found, state.steps, state.cpu_seconds, state.env_build).dumps()
        self._records.save(state.steps, TaskFiles(state.dumps(), policy, solution))
        self._saved_at = time.monotonic()
