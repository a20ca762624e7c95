"""The agent as a whole. `test_expert_search.py` has its teacher."""

import numpy as np
import onnxruntime
import pytest
import torch

from levelfleet import SpecError, load_policy, load_replays, load_spec, open_job, run_serial
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.expert_iteration.lessons import Lessons
from levelfleet.algorithms.expert_iteration.minibatch import Minibatch
from levelfleet.algorithms.expert_iteration.views import Viewer
from levelfleet.client.serial import SerialRunner
from levelfleet.core.errors import BadInput
from levelfleet.store.home import Home
from tests.helpers import assert_same_arrays, one_torch_thread, own_code  # noqa: F401
from tests.toys import Training

MAZE = {"id": "procgen/maze", "levels": "0-3"}
SMALL = {"name": "expert_iteration", "envs": 4, "rollout": 4, "minibatches": 2, "batch": 8}
SMALL |= {"cells": 100}
THIN = {"name": "egocentric", "channels": 8, "blocks": 1, "hidden": 16}
RIGHT, UP = 7, 5


def weights(training):
    return np.concatenate([each.ravel() for each in training.agent.acting_weights().values()])


def test_a_view_is_the_frame_rolled_to_the_place_and_turned():
    rng = np.random.default_rng(0)
    frames, places = (
        rng.integers(256, size=(8, 64, 64, 3), dtype=np.uint8),
        rng.integers(64, size=(8, 2)),
    )
    views = Viewer()(torch.tensor(frames), torch.tensor(places), torch.arange(8))
    for symmetry, (frame, (row, column)) in enumerate(zip(frames, places, strict=True)):
        tiles = np.kron([[1, 0, 1], [0, 1, 0], [1, 0, 1]], np.ones((64, 64)))
        whole = np.dstack([np.tile(frame, (3, 3, 1)) / 255, 1 - tiles])
        expected = whole[row + 32 : row + 96, column + 32 : column + 96]
        expected = np.fliplr(expected) if symmetry & 1 else expected
        expected = np.flipud(expected) if symmetry & 2 else expected
        expected = expected.swapaxes(0, 1) if symmetry & 4 else expected
        np.testing.assert_allclose(views[symmetry].permute(1, 2, 0), expected, atol=1e-6)


@pytest.mark.parametrize(("quiet", "directions"), [(True, 8), (False, 2)])
def test_labels_turn_with_the_view(quiet, directions):
    """A bright spot lies where the taught action leads: far to the right, and a little up."""
    frames = np.zeros((1, 64, 64, 3), np.uint8)
    frames[0, 29:32, 33:36] = 255
    lessons = Lessons(1)
    lessons.stacks_of, lessons._added = lambda slots: frames[slots], 1
    columns = lessons.columns
    columns["places"][0], columns["quiet"][0], columns["moves"][0, RIGHT] = (
        (36, 20),
        quiet,
        (-6, 14),
    )
    columns["targets"][0, [RIGHT, UP]] = 0.9, 0.1
    engine = Training(MAZE, SMALL, THIN).agent.engine
    drawn, seen = Minibatch(lessons, 64, True, engine, np.random.default_rng(0)), set()
    for view, targets, moves in zip(
        drawn.views(Viewer(), torch.arange(64)), drawn.targets, drawn.moves, strict=True
    ):
        spot = (view[0] > view[0].min() + 0.3).nonzero().float().mean(dim=0) - 31.5
        far, near = targets.topk(2).indices.tolist()
        towards = {1: (0, -1), 3: (1, 0), 5: (-1, 0), 7: (0, 1)}
        expected = 14 * torch.tensor(towards[far]) + 6 * torch.tensor(towards[near])
        assert (spot - expected).abs().max() <= 2 and moves[far].tolist() == expected.tolist()
        seen.add((far, near))
    assert len(seen) == directions


def test_the_policy_shuns_where_it_has_been_and_where_it_could_not_go():
    policy = Training(MAZE, SMALL | {"temperature": 1}, THIN).policy()

    def step(memory, place, first=False):
        """It is sure of going right, and next likes going up."""
        logits, ends = torch.zeros(1, 15), torch.full((1, 15), place[0] * 64 + place[1])
        logits[0, RIGHT], logits[0, UP] = 6, 1
        ends[0, RIGHT] += 10
        ends[0, UP] -= 10 * 64
        features = torch.cat([logits, ends, torch.tensor([place])], dim=1)
        decision = policy.choose(features, memory, torch.tensor([first]), torch.zeros(1, 15))
        return decision.actions.item(), decision.memory

    action, memory = step(torch.zeros(1, policy.memory_size), (30, 30), first=True)
    assert action == step(memory, (30, 40))[0] == RIGHT
    assert step(memory, (30, 20))[0] == UP  # right is where it began
    assert step(memory, (30, 30))[0] == UP  # it did not move
    assert step(memory, (30, 20), first=True)[0] == RIGHT


def test_slight_moves_leave_the_logits_alone_however_long_it_stays():
    policy = Training(MAZE, SMALL, THIN).policy()
    policy.moves.bias.data.uniform_(-1.4 / 8, 1.4 / 8)
    first, *_, last = (policy.logits(np.zeros((1, 64, 64, 3), np.uint8)) for _ in range(50))
    np.testing.assert_allclose(last - last.mean(), first - first.mean(), atol=1e-3)


def test_lessons_are_a_ring_that_is_saved_whole():
    training = Training(MAZE, SMALL | {"capacity": 40}, THIN)
    training.run(2)
    unrolls = training.play()
    training.learn(unrolls)
    lessons, batch = training.agent.lessons, Batch(unrolls)
    kept = batch["targets"][:, :, 1].any(axis=-1)
    newest = np.arange(lessons._added - kept.sum(), lessons._added) % 40
    assert len(lessons) == 40 and kept.any()
    assert np.array_equal(lessons.stacks_of(newest), batch["archived_frames"][kept])
    assert np.array_equal(lessons.columns["moves"][newest], batch["moves"][kept, 1])
    training.agent.load_experience(training.agent.experience())
    loaded, slots = training.agent.lessons, np.arange(40)
    assert loaded is not lessons and loaded._added == lessons._added
    assert np.array_equal(loaded.stacks_of(slots), lessons.stacks_of(slots))
    assert_same_arrays(loaded.columns, lessons.columns)


def test_a_resumed_job_has_the_bits_of_an_undisturbed_one(tmp_path):
    spec = {"env": {"id": "procgen/dodgeball", "levels": "0-1"}, "network": THIN}
    spec["algorithm"] = SMALL | {"learning_rate": 1e-3, "cells": 5}
    whole = run_serial(spec | {"steps": 48, "resources": {"threads": 2}}, tmp_path / "whole")
    with SerialRunner.open(Home(tmp_path / "parts")) as runner:
        job = runner.submit(spec | {"steps": 16, "resources": {"threads": 1}})
        runner.run(job, lambda status: None)
        runner.resume(job, {"steps": 48})
        parts = runner.run(job, lambda status: None)
    assert parts.steps == 48
    assert_same_arrays(load_policy(parts.policy).weights(), load_policy(whole.policy).weights())


@pytest.mark.slow
def test_every_option_changes_the_weights():
    changes = {
        "gamma": 0.5, "learning_rate": 0.01, "max_grad_norm": 1e-4, "minibatches": 1, "batch": 4,
        "capacity": 32, "temperature": 1e-4, "revisit_cost": 0, "cells": 2, "archive": False,
        "playouts": 1, "horizon": 3, "death_cost": 0, "softness": 5, "augment": False,
    }  # fmt: skip
    games = {"id": ["procgen/maze", "procgen/dodgeball"], "levels": "0-1"}
    updates = 10  # visits count only once some moves have been learnt
    plain = weights(Training(games, SMALL, THIN).run(updates))
    for option, value in changes.items():
        changed = weights(Training(games, SMALL | {option: value}, THIN).run(updates))
        assert not np.array_equal(changed, plain), option


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    home = tmp_path_factory.mktemp("expert-iteration")
    spec = {"env": {"id": "procgen/maze", "levels": "0,2"}, "algorithm": "expert_iteration"}
    return home, run_serial(spec | {"steps": "5k"}, home)


@pytest.mark.slow
def test_the_preset_learns_its_levels_without_any_help_from_its_memory(learnt):
    home, status = learnt
    env = {"id": "procgen/maze", "levels": "0,2", "max_episode_steps": 15}
    spec = {"kind": "evaluate", "env": env, "episodes": 10}
    taught = spec | {"policy": status.id, "acting_options": {"revisit_cost": 0}}
    assert run_serial(taught, home).scores[0].mean >= 8
    assert run_serial(spec | {"policy": "random"}, home).scores[0].mean <= 4


@pytest.mark.slow
def test_it_plays_alike_in_a_job_in_load_policy_and_in_onnx(learnt, tmp_path):
    home, status = learnt
    env = {"id": "procgen/maze", "levels": "20-22", "max_episode_steps": 20}
    job = run_serial({"kind": "replays", "policy": status.id, "env": env, "greedy": True}, home)
    policy, replays = load_policy(status.policy), load_replays(job.folder)
    session = onnxruntime.InferenceSession(open_job(status.folder).export(tmp_path / "a.onnx"))
    for episode in range(3):
        state = np.zeros((1, policy.memory_size), np.float32)
        for time, action in enumerate(replays[episode].actions):
            seen = replays[episode].frames[time][None]
            names = (each.name for each in session.get_inputs())
            exported, _, state = session.run(None, dict(zip(names, (seen, state), strict=True)))
            assert policy.act(seen, greedy=True, first=time == 0) == exported == action


def test_only_its_own_kind_can_go_on_from_it(tmp_path):
    spec = {"env": MAZE, "algorithm": SMALL, "network": THIN, "steps": 16}
    first = run_serial(spec, tmp_path)
    still = {"init_from": first.id, "algorithm": SMALL | {"learning_rate": 1e-30}}
    ours, theirs = (
        load_policy(job.policy).weights() for job in (run_serial(spec | still, tmp_path), first)
    )
    assert all(np.allclose(ours[name], theirs[name]) for name in theirs)
    with pytest.raises(BadInput, match="which ppo cannot start from"):
        run_serial(spec | {"algorithm": "ppo", "init_from": first.id}, tmp_path)
    with pytest.raises(BadInput, match="cannot go on from expert_iteration"):
        run_serial({"kind": "evaluate", "env": MAZE, "policy": first.id, "adapt": 1}, tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": "atari/pong"}, "needs Procgen's saved states"),
        ({"env": MAZE | {"use_generated_assets": True}}, "needs saved states"),
        ({"env": MAZE | {"frame_stack": 2}}, "env.frame_stack: .* must be 1"),
        ({"kind": "experts"}, "makes no experts"),
        ({"network": {"core": "gru"}}, "network.core"),
        ({"sampler": "plr"}, "sampler.name"),
        ({"algorithm": SMALL | {"rnd": True}}, "algorithm.rnd: .* cannot take it"),
        ({"algorithm": SMALL | {"entropy": 0.1}}, "has no effect"),
        ({"algorithm": SMALL | {"capacity": 31}}, "must hold the 32 states"),
    ],
)
def test_what_it_cannot_take_is_refused(changes, message):
    with pytest.raises(SpecError, match=message):
        load_spec({"env": MAZE, "algorithm": "expert_iteration"} | changes)


def test_users_networks_and_losses_are_refused():
    text = """
        from torch import nn
        def net(shape): return nn.Flatten()
        def loss(features): return features.square().mean(dim=1)
    """
    with own_code(idea=text):
        with pytest.raises(SpecError, match="takes only built-in ones"):
            load_spec({"env": MAZE, "algorithm": SMALL, "network": "idea:net"})
        with pytest.raises(SpecError, match=r"algorithm\.losses.*cannot take"):
            load_spec({"env": MAZE, "algorithm": SMALL | {"losses": "idea:loss"}})


@pytest.mark.parametrize("env", ["procgen/maze", "procgen/all"])
def test_its_preset_resolves_to_itself(env):
    spec = load_spec({"env": env, "algorithm": "expert_iteration"})
    assert load_spec(spec.to_dict()) == spec and spec.shards >= 16
