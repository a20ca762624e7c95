"""Replayed updates against eager ones, on new data each time."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.synthetic import synthetic_unrolls
from levelfleet.algorithms.ppo.agent import PPO
from levelfleet.spec.job import load_spec
from levelfleet.training.learner.trainer import Trainer
from levelfleet.training.task import Task

FALLING = {
    "learning_rate": {"start": 1e-3, "end": 1e-4},
    "entropy": {"start": 0.3, "end": 0},
}
CLIPPED = {"clip_range": {"start": 0.2, "end": 0.001, "over": 0.4}, "minibatches": 2, "epochs": 1}
AGENTS = {
    "ppo": CLIPPED | {"value_clip": {"start": 0.001, "end": 0.5}},
    "appo": CLIPPED,
    "impala": {"optimizer": "rmsprop"},
    # At first the KL's gradient is mere rounding, which Adam would make a whole step of.
    "ppg": CLIPPED | {"policy_updates": 2, "aux_epochs": 1, "clone_coef": 0},
    "daac": CLIPPED | {"value_epochs": 1},
    "reptile": CLIPPED | {"inner_updates": 2},
    "pqn": {"minibatches": 2, "epochs": 2, "entropy": 0},
    "dqn": {
        "batch": 8, "warm_up": 0, "capacity": 200, "target_every": 3, "entropy": 0,
        "importance_exponent": {"start": 0.1, "end": 1}, "priority_exponent": 1,
    },
}  # fmt: skip
SMALL = {"name": "mlp", "pool": 8, "hidden": 8, "layers": 1}


def make_trainer(name, device, path=None, network=None, group=None, **options):
    """`path` is eager for the captured path without graphs, and plain for the CPU's own."""
    algorithm = {"name": name, "envs": 4, "rollout": 6} | FALLING | AGENTS[name] | options
    env = {"id": "procgen/maze", "frame_stack": 2, "max_episode_steps": 9}
    network = network if network and "name" in network else SMALL | (network or {})
    spec = {"env": env, "algorithm": algorithm, "network": network, "precision": "float32"}
    task, warnings = Task(load_spec(spec)), []
    records = SimpleNamespace(log=lambda _, text: warnings.append(text), read_file=None)

    def on_its_path(function, *args, **options):
        if not path:
            return function(*args, **options)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LEVELFLEET_CAPTURE", "" if path == "plain" else path)
            return function(*args, **options)

    device = "cpu" if path == "plain" else device
    made = on_its_path(Trainer, task, records, lambda: None, device=device, threads=1, group=group)
    made.task, made.warnings = task, warnings
    made.run = lambda updates: [
        on_its_path(made.learn, synthetic_unrolls(task, n), n, n / 5) for n in updates
    ]
    return made


def graphs(trainer):
    steps = trainer.agent.captured.values()
    return sum(bool(step and all(stage.graphs for stage in step.stages)) for step in steps)


def assert_alike(ours, theirs, rows=((), ())):
    for row, other in zip(*rows, strict=True):
        names = [name for name in other if not name.endswith("seconds")]
        expected = pytest.approx({name: other[name] for name in names}, rel=2e-3, abs=2e-5)
        assert {name: row[name] for name in names} == expected
    state = ours.agent.state()
    assert state.keys() == theirs.agent.state().keys()
    for name, array in theirs.agent.state().items():
        # That is some 2% of how far four updates move a weight.
        limit = 1e-6 * array.size + 1e-3 * np.abs(array).sum()
        assert np.abs(state[name] - array).sum() <= limit, name


@pytest.mark.parametrize("name", AGENTS)
def test_replays_equal_the_cpus_own_path_as_data_and_schedules_change(device, name):
    network = {"normalize": True}
    ours, plain = (make_trainer(name, device, path, network) for path in (None, "plain"))
    assert_alike(ours, plain, (ours.run(range(4)), plain.run(range(4))))
    assert not ours.warnings and graphs(ours) == 1 + (name in ("ppg", "daac"))
    assert not graphs(plain)


@pytest.mark.parametrize(
    ("name", "network", "options"),
    [
        ("ppo", {"core": "lstm"}, {}),
        ("impala", {"core": "gru"}, {"optimizer": "adam"}),
        ("ppg", {"core": "gru"}, {}),
        ("ppo", {"name": "nature", "hidden": 8}, {"minibatches": 5}),  # of uneven sizes
        ("dqn", {}, {"optimizer": "rmsprop", "macros": [[1, 2]]}),
    ],
)
def test_other_networks_and_options_replay(device, name, network, options):
    ours, plain = (make_trainer(name, device, p, network, **options) for p in (None, "plain"))
    assert_alike(ours, plain, (ours.run(range(3)), plain.run(range(3))))
    assert not ours.warnings and graphs(ours)


@pytest.mark.parametrize("name", ["daac", "dqn"])
def test_each_replay_drops_other_features(device, name):
    ours, eager = (make_trainer(name, device, p, {"dropout": 0.5}) for p in (None, "eager"))
    assert_alike(ours, eager, (ours.run(range(3)), eager.run(range(3))))
    assert not ours.warnings and graphs(ours) and not graphs(eager)
    whole = make_trainer(name, device, "eager")
    whole.run(range(3))
    with pytest.raises(AssertionError):
        assert_alike(ours, whole)


@pytest.mark.parametrize(
    ("name", "schedule"),
    [
        *(("ppo", each) for each in ("learning_rate", "entropy", "clip_range", "value_clip")),
        *(("impala", each) for each in ("learning_rate", "entropy")),
        ("dqn", "importance_exponent"),
    ],
)
def test_a_frozen_schedule_would_fail_the_comparison(name, schedule):
    """So the test against the CPU's own path shows that each of them acts on replay."""
    frozen = {schedule: (FALLING | AGENTS[name])[schedule]["start"]}
    ours, theirs = (make_trainer(name, "cpu", "plain", **options) for options in ({}, frozen))
    rows = ours.run(range(4)), theirs.run(range(4))
    with pytest.raises(AssertionError):
        assert_alike(ours, theirs, rows)


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_loaded_weights_and_moments_reach_a_graph(device, name):
    donor = make_trainer(name, device, "plain", learning_rate=0.01)
    donor.run([7])
    pair = [make_trainer(name, device, path) for path in (None, "plain")]
    for trainer in pair:
        trainer.run(range(2))
        trainer.agent.start_from(donor.agent.network.weights())
    assert_alike(*pair, [trainer.run([2]) for trainer in pair])
    for trainer in pair:
        trainer.agent.load_state(donor.agent.state())
    assert_alike(*pair, [trainer.run([3, 4]) for trainer in pair])
    assert not pair[0].warnings and graphs(pair[0])


class Pair:
    """Two learners on threads of one process."""

    size = 2

    def __init__(self, rank, shares, barrier):
        self.rank, self._shares, self._barrier = rank, shares, barrier

    def all_reduce(self, tensor):
        self._shares[self.rank] = tensor.cpu().clone()
        self._barrier.wait()
        tensor.copy_(self._shares[0] + self._shares[1])
        self._barrier.wait()


@pytest.mark.parametrize("name", ["ppo", "dqn"])
@pytest.mark.parametrize("one_runs_out", [False, True])
def test_a_group_adds_up_between_two_graphs(device, name, one_runs_out):
    shares, barrier, options = {}, threading.Barrier(2, timeout=60), {"max_grad_norm": 0.01}
    group = [
        make_trainer(name, device, group=Pair(r, shares, barrier), **options) for r in range(2)
    ]
    if one_runs_out:
        encode, errors = group[1].agent.network.encode, [torch.OutOfMemoryError()]

        def failing_once(stacks):
            if errors and torch.is_grad_enabled():
                raise errors.pop()
            return encode(stacks)

        group[1].agent.network.encode = failing_once
    with ThreadPoolExecutor(2) as pool:
        rows = list(pool.map(lambda member: member.run(range(3)), group))
    alone = make_trainer(name, device, "plain", **options)
    expected = alone.run(range(3))
    for member, its_rows in zip(group, rows, strict=True):
        assert_alike(member, alone, (its_rows, expected))
    assert [graphs(member) for member in group] == [1, 1 - one_runs_out]


class Annealed(PPO):
    def value_loss(self, progress, old, values):
        weight = self.spec.entropy.at(progress) * (self.updates > 1)
        return weight * super().value_loss(progress, old, values)


class Fading(nn.Module):
    passes = 0

    def forward(self, features):
        self.passes += torch.is_grad_enabled()
        return features / (1 + (self.passes > 5))


@pytest.mark.parametrize("unknown", ["agent", "network", "parts"])
def test_code_that_is_not_known_to_be_safe_runs_eagerly_and_says_so(device, unknown):
    options = {"rnd": {"batch": 4}} if unknown == "parts" else {}
    pair = [make_trainer("ppo", device, path, **options) for path in (None, "plain")]
    for trainer in pair:
        if unknown == "agent":
            trainer.agent.__class__ = Annealed
        elif unknown == "network":
            trainer.agent.network.encoder.append(Fading())
            trainer.agent.engine._micro_batch = 128
    assert_alike(*pair, [trainer.run(range(4)) for trainer in pair])
    (warning,) = pair[0].warnings
    assert f"its {unknown}" in warning and not graphs(pair[0])


@pytest.mark.parametrize("path", [None, "plain"])
@pytest.mark.parametrize(
    ("name", "options"), [("ppo", {"curl": {"batch": 4}}), ("ppg", {}), ("impala", {}), ("dqn", {})]
)
def test_no_view_of_an_actors_frames_outlasts_the_update(device, path, name, options):
    trainer = make_trainer(name, device, path, **options)
    unrolls = synthetic_unrolls(trainer.task)
    frames = [weakref.ref(unroll.arrays["frames"]) for unroll in unrolls]
    gc.disable()
    try:
        trainer.learn(unrolls, 0, 0.0)
        del unrolls
        assert not any(each() is not None for each in frames)
    finally:
        gc.enable()
