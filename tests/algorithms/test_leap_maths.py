"""LEAP's targets, relabelling and planner, each against a naive loop."""

import math
from collections import Counter
from itertools import pairwise, product

import numpy as np
import pytest
import torch

from levelfleet import load_spec
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.leap.buffer import Episodes, GoalBuffer, relabelled
from levelfleet.algorithms.leap.losses import distance_losses, vae_losses
from levelfleet.algorithms.leap.planner import IMPOSSIBLE, leg_costs, search
from levelfleet.core.unroll import ShardPosition
from levelfleet.envs.gym.lava_map import FLOOR, LavaMap
from levelfleet.training.actor.actor import Actor
from levelfleet.training.learner.trainer import Trainer
from levelfleet.training.task import Task
from tests.helpers import one_torch_thread, over_the_wire  # noqa: F401
from tests.lava import FIELDS, LAVA_MAP, TINY_LEAP, cell_in, field, moved, steps_from


def new_policy(env=FIELDS, seed=0, **options):
    spec = {"env": env, "algorithm": TINY_LEAP | options, "seed": seed}
    return Task(load_spec(spec)).new_policy()


def random_steps(count):
    """Over few cells, so that goals are often reached, at endings too."""
    generator = torch.Generator().manual_seed(0)
    highs = dict.fromkeys(("cells", "next_cells", "goals", "directions", "next_directions"), 3)
    highs |= {"actions": 4, "ended": 2, "delusions": 3}
    steps = {n: torch.randint(high, (count, 1), generator=generator) for n, high in highs.items()}
    return steps | {"layouts": torch.randint(10, (count, 36), generator=generator)}


@pytest.mark.parametrize("encoder", ["dense", "attention"])
@torch.no_grad()
def test_the_distance_loss(encoder):
    online, target = (new_policy(seed=s, encoder=encoder, max_distance=3).distances for s in (0, 1))
    for network in (online, target):
        network.head[-1].weight.mul_(30), network.encoder.directions.weight.normal_()
    steps, cases = random_steps(60), set()
    found = distance_losses(online, target, steps, steps["delusions"], 0.25)

    def features(network, row, cell, direction=0):
        given = (steps["layouts"][row][None], torch.tensor([[cell]]), torch.tensor([[direction]]))
        return network.encoder(*given)[0, 0]

    def chances(network, row, state, goal):
        logits = network.logits(features(network, row, *state), features(network, row, goal))
        return logits.softmax(dim=1).tolist()

    def mean(histogram):
        return sum(share * (index + 1) for index, share in enumerate(histogram))

    for row in range(60):
        step = {name: column[row, 0].item() for name, column in steps.items()}
        before = step["cells"], step["directions"]
        after, total = (step["next_cells"], step["next_directions"]), 0
        for goal, weight in ((step["delusions"], 0.25), (step["goals"], 1)):
            means = list(map(mean, chances(online, row, after, goal)))
            onward = mean(chances(target, row, after, goal)[means.index(min(means))])
            wanted = 1 if after[0] == goal else 3 if step["ended"] else min(1 + onward, 3)
            cases.add((after[0] == goal, step["ended"], wanted % 1 > 0))
            own, low = chances(online, row, before, goal)[step["actions"]], math.floor(wanted)
            total -= weight * (low + 1 - wanted) * math.log(own[low - 1])
            total -= weight * (wanted - low) * math.log(own[min(low, 2)])
        ending = online.terminal(features(online, row, *after)).sigmoid().item()
        total -= math.log(ending if step["ended"] else 1 - ending)
        assert found.total[row].item() == pytest.approx(total, rel=1e-3)
        shares = ((low + 1 - wanted, own[low - 1]), (wanted - low, own[min(low, 2)]))
        kl = sum(share * math.log(share / chance) for share, chance in shares if share)
        assert found.errors[row].item() == pytest.approx(kl, abs=1e-3)
    assert {(True, 1, False), (True, 0, False), (False, 1, False), (False, 0, True)} <= cases


def test_the_vae_decodes_hard_codes_and_its_encoder_has_a_gradient():
    vae, steps = new_policy().vae, random_steps(5)
    found = vae_losses(vae, steps, 0.5)
    for row, (layout, cell) in enumerate(zip(steps["layouts"], steps["goals"], strict=True)):
        logits = vae.encode(layout[None], cell[None])[0, 0]
        kl = sum(p * math.log(2 * p) for one in logits.sigmoid().tolist() for p in (one, 1 - one))
        chances = vae.decode(layout[None], (logits > 0).float()).softmax(dim=2)[0, 0]
        expected = 0.5 * kl - math.log(chances[cell].item())
        assert found.total[row].item() == pytest.approx(expected, rel=1e-4)
    vae_losses(vae, steps, 0).total.sum().backward()
    assert vae.encoder.cells.weight.grad.abs().sum() > 0


def test_stored_steps_are_the_envs_own_and_their_goals_are_of_their_episode():
    env = field(max_steps=9, moves="turn_and_step")
    task = Task(load_spec({"env": env, "algorithm": TINY_LEAP | {"rollout": 4}}))
    agent = Trainer(task, None, lambda: None, device="cpu", threads=1).agent
    actor, played = Actor(task, lambda: None), []
    for shard in range(2):
        actor.open(shard, ShardPosition())
    for update in range(20):
        unrolls = [over_the_wire(task, unroll) for unroll in actor.roll_out(range(2))]
        agent.learn(unrolls, update, 0)
        played.append(Batch(unrolls))
    seeds, actions, first = (
        np.concatenate([batch[name][:, :4] for batch in played], axis=1)
        for name in ("levels", "actions", "first")
    )
    episodes, simulator = [], LavaMap(**env["options"])
    for slot, time in product(range(4), range(80)):
        if first[slot, time]:
            seen, steps = simulator.reset(seed=int(seeds[slot, time]))[0], []
        before = seen["observation"]
        seen, _, terminated, truncated, _ = simulator.step(actions[slot, time])
        after = seen["observation"]
        facing = (grid[..., 1].max() - 1 for grid in (before, after))
        steps.append((cell_in(before), cell_in(after), *facing, actions[slot, time], terminated))
        if terminated or truncated:
            episodes.append(((time // 4, slot, time), seen["goal"], steps))
    columns, begin = agent.buffer.columns, 0
    names = ("cells", "next_cells", "directions", "next_directions", "actions", "ended")
    for _, goal, steps in sorted(episodes, key=lambda episode: episode[0]):
        rows = slice(begin, begin := begin + len(steps))
        assert np.array_equal(np.concatenate([columns[n][rows] for n in names], axis=1), steps)
        assert (columns["layouts"][rows] == goal[..., 0].ravel()).all()
        assert (columns["goals"][rows, 0] == cell_in(goal)).all()
        assert set(columns["goals"][rows, 1:].flat) <= {c for step in steps for c in step[:2]}
    assert begin == len(agent.buffer) and columns["goals"].shape[1] == 5
    assert {steps[-1][-1] for *_, steps in episodes} == {True, False}


def test_goals_come_evenly_from_the_whole_episode():
    cells = np.arange(4)[:, None]
    episode = {"cells": cells, "next_cells": cells + 1, "goals": np.full((4, 1), 9)}
    for goals in relabelled(episode, 2000, np.random.default_rng(0))["goals"]:
        assert np.bincount(goals[1:]) == pytest.approx([400] * 5, rel=0.2)


def test_an_episode_that_is_broken_off_or_endless_is_joined_to_no_other():
    def lengths(*first):
        steps = {"actions": np.zeros(len(first) - 1)}
        return [len(each["actions"]) for each in episodes.extend(7, steps, np.array(first, bool))]

    episodes = Episodes()
    assert lengths(1, 0, 1, 0, 0) == [2] and lengths(0, 0, 0) == []
    assert lengths(1, 0, 0, 1) == [4, 3]
    assert lengths(1, *[0] * 2000) == [2000]


def test_the_buffer_keeps_the_newest_and_draws_by_priority():
    buffer = GoalBuffer(3)
    for begin in (0, 2):
        numbers = np.arange(begin, begin + 2)[:, None]
        buffer.add({"cells": numbers, "goals": 10 * numbers + np.arange(2)})
    buffer.prioritise(np.arange(6), errors := np.array([1, 4, 9, 16, 25, 0]))
    priority = dict(zip(buffer[np.arange(6)]["goals"].flat, errors**0.5, strict=True))
    for each in (buffer, GoalBuffer.of(3, buffer.chunks())):
        pairs, odds = each.draw((1, 15_000), 0.5, np.random.default_rng(0))
        drawn = each[pairs]
        assert np.array_equal(drawn["goals"] // 10, drawn["cells"])
        for goal, count in Counter(drawn["goals"].flat).items():
            assert count == pytest.approx(1000 * priority[goal], abs=150)
        assert odds.max() == pytest.approx((25.001 / 0.001) ** 0.5, rel=1e-3)
    assert sorted(GoalBuffer.of(2, buffer.chunks()).columns["cells"].flat) == [2, 3]


def test_the_search_is_the_cross_entropy_method():
    rng = np.random.default_rng(0)
    costs, nodes = rng.integers(1, 30, (3, 12, 12)), rng.integers(10, size=(3, 16))
    uniforms = rng.random((3, 4, 20, 2, 4))
    found = search(torch.tensor(costs).float(), torch.tensor(nodes), torch.tensor(uniforms), 5)
    for row in range(3):
        chances, tried = np.full((2, 4), 0.5), []
        for draws in uniforms[row]:
            plans = []
            for codes in draws < chances:
                numbers = (sum(2**k for k in range(4) if code[k]) for code in codes)
                path = [10, *(nodes[row, number] for number in numbers), 11]
                plans.append(([costs[row, a, b] for a, b in pairwise(path)], path[1:], codes))
            elites = sorted(plans, key=lambda plan: max(plan[0]))[:5]
            chances = 0.99 * np.mean([codes for *_, codes in elites], axis=0) + 0.01 * 0.5
            tried += plans
        legs, path, _ = min(tried, key=lambda plan: max(plan[0]))
        assert (found[0][row].tolist(), found[1][row].tolist()) == (path, legs)


def test_a_leg_that_is_far_or_leaves_an_ending_is_impossible():
    distances = torch.tensor([[[2, 15.9, 15], [1, 2, 1], [3, 4, 2]]])
    costs = leg_costs(distances, torch.tensor([[False, True, False]]), torch.arange(3)[None], 16)
    assert costs[0].tolist() == [[0, IMPOSSIBLE, 15], [IMPOSSIBLE, 0, IMPOSSIBLE], [3, 4, 0]]


class Truth(torch.nn.Module):
    """Stands in for both networks on one layout, and is as short-sighted as they are."""

    def __init__(self, layout, far, bits):
        super().__init__()
        cells, self.codes = range(layout.size), torch.arange(2**bits) % layout.size
        self.steps = [steps_from(layout, cell) for cell in cells]
        self.table = torch.tensor([
            1.0 + self.steps[moved(layout, cell, action)].get(goal, far)
            for cell, goal, action in product(cells, cells, range(4))
        ]).clamp(max=far).reshape(layout.size, layout.size, 4)  # fmt: skip
        self.is_terminal = torch.tensor(layout.ravel() != FLOOR).float()

    def encoder(self, layouts, cells, directions):
        return cells

    def decode(self, layouts, codes):
        return torch.nn.functional.one_hot(codes)[None]

    def terminal(self, cells):
        return self.is_terminal[cells][..., None]

    def forward(self, cells, goals):
        return self.table[cells, goals]


def with_true_distances(seed, far, bits=6, **options):
    """Whether it completes the level, its memory at each step, and the truth."""
    env = {"id": LAVA_MAP, "options": {"size": 8}}
    policy, simulator = new_policy(env, max_distance=far, bits=bits, **options), LavaMap(8)
    seen, ended, memories = simulator.reset(seed=seed)[0], False, []
    policy.vae = policy.distances = truth = Truth(seen["goal"][..., 0], far, bits)
    ends = list(map(cell_in, seen.values()))
    while not ended:
        decision = policy.decide([seen], greedy=True)
        memories.append((cell_in(seen["observation"]), decision.memory[0].int().tolist()))
        seen, reward, terminated, truncated, _ = simulator.step(decision.actions.item())
        ended = terminated or truncated
    return bool(reward), memories, truth.steps, ends


@pytest.mark.parametrize("bits", [6, 8])
def test_with_true_distances_subgoals_lead_beyond_its_sight(bits):
    excess, without = [], []
    for seed in range(6):
        is_completed, memories, steps, (start, goal) = with_true_distances(seed, 7, bits)
        assert is_completed
        without.append(with_true_distances(seed, 7, subgoals=0)[0])
        path = [start, *memories[0][1][3:6], goal]
        legs = [steps[a][b] for a, b in pairwise(path)]
        excess.append(max(legs) - math.ceil(steps[start][goal] / 4))
        assert all(memory[3:6] == path[1:4] for _, memory in memories)  # it plans once
        assert memories[0][1][7:] == [sum(legs[2:]), legs[3]]
        assert len(memories) <= sum(legs)
    assert np.mean(excess) <= 1 and 0 in excess and sum(without) <= 3


def test_it_chooses_anew_at_a_subgoal_and_when_its_patience_ends():
    _, memories, steps, (_, goal) = with_true_distances(1, 7, patience=2)
    reasons = set()
    for (_, before), (cell, after) in pairwise(memories):
        waypoints, expected = [*before[3:6], goal], before[1]
        passed = max((n + 1 for n in range(3) if waypoints[n] == cell), default=0)
        if expected < passed or before[2] == 2:
            reasons.add(expected < passed)
            rests = [*before[6:], 0]
            seen = [n for n in range(passed, 4) if steps[cell][waypoints[n]] < 7]
            expected = min(seen, key=lambda n: steps[cell][waypoints[n]] + rests[n])
            assert after[2] == 1
        assert after[1] == expected
    assert reasons == {True, False}


def test_without_a_possible_plan_it_heads_for_the_goal():
    _, memories, *_ = with_true_distances(0, 2)
    assert {memory[1] for _, memory in memories} == {3}
