"""Plans once an episode, and then walks down the distances to one waypoint after another."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from levelfleet.algorithms.leap.networks import VAE, Distances
from levelfleet.algorithms.leap.planner import (
    IMPOSSIBLE,
    leg_costs,
    next_waypoint,
    remainders,
    search,
    unless_far,
)
from levelfleet.algorithms.leap.spec import LEAPSpec
from levelfleet.policies.cuda.capture import needs_fixed_shapes
from levelfleet.policies.networks.seeding import seeded
from levelfleet.policies.policy import Decision, Exploration, Policy

_COUNTERS = 3


class States(NamedTuple):
    """What frames show. Layouts are [frames, cells], and the others [frames, 1]."""

    layouts: Tensor
    cells: Tensor
    directions: Tensor
    goals: Tensor


class LEAPPolicy(Policy):
    """Its memory is whether it has planned, its present waypoint, the steps spent on that, each
    subgoal's cell, and what is left of the plan after each.

    A row of noise is a random action, a uniform draw, epsilon, and the shifts of the search.
    """

    epsilon = 0.001
    uniforms: Tensor

    def __init__(self, metadata: dict[str, Any]) -> None:
        super().__init__(metadata)
        known = {k: v for k, v in metadata["options"].items() if k in LEAPSpec.model_fields}
        self.spec = spec = LEAPSpec.model_validate(known)
        height, width, _ = self.spaces.fields[0].shape
        with seeded(metadata["seed"]):
            self.vae = VAE(spec, height, width)
            self.distances = Distances(spec, height, width, self.spaces.actions)
        self.memory_size = _COUNTERS + 2 * spec.subgoals if spec.subgoals else 0
        self._cells, self._is_exported = height * width, False
        self._own = [field.name for field in self.spaces.fields].index("observation")
        # A search takes thousands of draws. So each step brings a few, which shift these modulo 1.
        shape = spec.rounds, spec.candidates, spec.subgoals, spec.bits
        uniforms = np.random.RandomState(0).random_sample(shape).astype(np.float32)
        self.register_buffer("uniforms", torch.from_numpy(uniforms), persistent=False)

    def prepare_export(self) -> None:
        self._is_exported = True

    def draw_noise(
        self, rng: np.random.Generator, shape: tuple[int, ...], exploration: Exploration
    ) -> np.ndarray:
        noise = rng.random((*shape, 3 + self.uniforms[:, 0].numel()), np.float32)
        noise[..., 0] = rng.integers(self.spaces.actions, size=shape)
        noise[..., 2] = exploration.epsilon
        noise[..., 3:] *= not exploration.greedy
        return noise

    def read(self, frames: Tensor) -> States:
        grids = frames.reshape(-1, 2, self._cells, 2)
        own, goal = grids[:, self._own], grids[:, 1 - self._own]
        directions = (own[..., 1].amax(dim=1, keepdim=True) - 1).clamp(min=0).long()
        cells, goals = (grid[..., 1].argmax(dim=1, keepdim=True) for grid in (own, goal))
        return States(own[..., 0].long(), cells, directions, goals)

    def choose(self, features: Tensor, memory: Tensor, first: Tensor, noise: Tensor) -> Decision:
        at_random, rate = noise[:, 0].long(), self.spec.epsilon
        if self.is_recorded and not self._is_exported and rate and rate.start == rate.end == 1:
            return Decision(at_random, memory)
        states = self.read(features)
        if self.spec.subgoals:
            memory = self._with_plans(states, memory.masked_fill(first[:, None], 0), noise[:, 3:])
            distances, memory = self._follow(states, memory)
        else:
            distances = self._distances_to(states, states.goals)[:, 0]
        actions = torch.where(noise[:, 1] < noise[:, 2], at_random, distances.argmin(dim=1))
        return Decision(actions, memory, -distances, {"values": -distances.amin(dim=1)})

    def plan(self, states: States, shifts: Tensor) -> Tensor:
        """The memory of a fresh plan. Each code is decoded once, and legs come from a table."""
        layouts, network = states.layouts, self.distances
        places = self.vae.decode(layouts, self.vae.codes).argmax(dim=2)
        nodes = torch.arange(min(places.shape[1], self._cells), device=places.device)
        nodes = nodes.expand(places.shape[0], -1)
        if places.shape[1] > self._cells:  # then a table of all cells is the smaller one
            nodes, places = places, nodes
        directions = torch.cat([0 * places, states.directions, 0 * states.goals], dim=1)
        places = torch.cat([places, states.cells, states.goals], dim=1)
        found = network.encoder(layouts, places, directions)
        table = network(found[:, :, None], found[:, None]).amin(dim=3)
        costs = leg_costs(
            table, network.terminal(found)[..., 0] > 0, places, self.spec.max_distance
        )
        uniforms = self.uniforms + shifts.reshape(-1, *self.uniforms[:, :1].shape)
        path, legs = search(costs, nodes, uniforms - uniforms.floor(), self.spec.elites)
        rests = remainders(legs)[:, :-1]
        waypoint = (rests[:, :1] >= IMPOSSIBLE).float() * self.spec.subgoals
        counters = [torch.ones_like(waypoint), waypoint, torch.zeros_like(waypoint)]
        return torch.cat([*counters, places.gather(1, path[:, :-1]).float(), rests], dim=1)

    def _with_plans(self, states: States, memory: Tensor, shifts: Tensor) -> Tensor:
        if self._is_exported or needs_fixed_shapes():
            return torch.where(memory[:, :1] > 0, memory, self.plan(states, shifts))
        for row in (memory[:, 0] == 0).nonzero():  # one by one, as the tables are large
            memory[row] = self.plan(States(*(each[row] for each in states)), shifts[row])
        return memory

    def _follow(self, states: States, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Each action's distance to the waypoint, and the next memory."""
        count = self.spec.subgoals
        planned, waypoint, spent, subgoals, rests = memory.split([1, 1, 1, count, count], dim=1)
        places, waypoint = torch.cat([subgoals.long(), states.goals], dim=1), waypoint.long()
        distances, is_here = self._distances_to(states, places), places == states.cells
        order = torch.arange(count, device=memory.device)
        # It never goes back to a subgoal that it has reached, nor to one before that.
        is_passed = (is_here[:, None, :-1] & (order >= order[:, None])).any(dim=2)
        rests = rests.masked_fill(is_passed, IMPOSSIBLE)
        is_due = torch.cat([is_passed, is_here[:, -1:]], dim=1).gather(1, waypoint)
        is_due = is_due | (spent >= self.spec.patience)
        costs = unless_far(distances.amin(dim=2), self.spec.max_distance)
        chosen = next_waypoint(costs, torch.nn.functional.pad(rests, (0, 1)))
        waypoint, spent = (
            torch.where(is_due, chosen[:, None], waypoint),
            spent.masked_fill(is_due, 0),
        )
        toward = distances.gather(1, waypoint[..., None].expand(-1, 1, distances.shape[2]))[:, 0]
        return toward, torch.cat([planned, waypoint.float(), spent + 1, subgoals, rests], dim=1)

    def _distances_to(self, states: States, goals: Tensor) -> Tensor:
        """[frames, goals, actions]. A goal is a cell, whichever way the agent faces there."""
        cells = torch.cat([states.cells, goals], dim=1)
        directions = torch.cat([states.directions, 0 * goals], dim=1)
        found = self.distances.encoder(states.layouts, cells, directions)
        return self.distances(found[:, :1], found[:, 1:])
