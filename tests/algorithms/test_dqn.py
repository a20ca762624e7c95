import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from levelfleet import load_policy, load_spec, run_serial
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.dqn.grammar import mine
from levelfleet.core.episodes import PlaySettings, Start
from levelfleet.policies.playing import play
from tests.helpers import one_torch_thread, seeded  # noqa: F401
from tests.toys import Lock, Training

POLE = {"id": "gym/CartPole-v1", "max_episode_steps": 14, "frame_stack": 2}
DQN = {
    "name": "dqn",
    "envs": 4,
    "rollout": 32,
    "gamma": 0.5,
    "reward_scale": 1,
    "epsilon": 1,
    "n_step": 3,
}
EAGER = {"warm_up": 0, "minibatches": 4, "batch": 64, "target_every": 8, "learning_rate": 3e-3}


def filled(env=POLE, **options):
    """A learner that has stored one batch, and learnt nothing."""
    training = Training(env, DQN | options)
    training.learn(unrolls := training.play())
    return training, training.agent.buffer, Batch(unrolls)


def test_stored_transitions_equal_naive_n_step_ones():
    _, memory, batch = filled()
    finals = dict(
        zip(map(tuple, np.argwhere(batch["truncated"])), batch.final_observations, strict=True)
    )
    assert finals and (batch["first"][:, 1:] & ~batch["truncated"]).any()
    for slot, (env, start) in enumerate(np.ndindex(4, 32)):
        end = start + 1
        while end < min(start + 3, 32) and not batch["first"][env, end]:
            end += 1
        has_fallen = batch["first"][env, end] and (env, end - 1) not in finals
        after = finals.get((env, end - 1), batch.observations[env, end])
        assert memory.columns["returns"][slot] == sum(0.5**k for k in range(end - start))
        assert memory.columns["discounts"][slot] == (0 if has_fallen else 0.5 ** (end - start))
        assert memory.columns["choices"][slot] == batch["actions"][env, start]
        expected = batch.stacks_of(np.array([batch.observations[env, start], after]))
        assert np.array_equal(memory.stacks_of(2 * slot + np.arange(2)), expected)


@pytest.mark.parametrize(
    ("double", "dueling", "beyond"),
    [(True, False, 1), (False, False, 5), (True, True, 8), (False, True, 12)],
)
def test_targets_by_hand(double, dueling, beyond):
    training, memory, _ = filled(double=double, dueling=dueling)
    for network, outputs in (
        (training.network, [2.0, 0]),
        (training.agent.layers["target"], [1.0, 5]),
    ):
        network.policy.weight.data[:] = network.value.weight.data[:] = 0
        network.policy.bias.data, network.value.bias.data = (
            torch.tensor(outputs),
            torch.tensor([10.0]),
        )
    slots = np.arange(128)
    expected = memory.columns["returns"][slots] + memory.columns["discounts"][slots] * beyond
    transitions = training.agent.transitions(slots, np.ones(128))
    np.testing.assert_allclose(training.agent.targets(transitions), expected, rtol=1e-6)


def test_draws_follow_priorities_and_the_loss_corrects_for_them():
    training, memory, _ = filled(priority_exponent=0.5, importance_exponent=1, dueling=False)
    memory.prioritise(np.arange(128), np.r_[-9e4, 1e4, np.zeros(126)])
    slots, chances = memory.draw((1, 4000), np.random.default_rng(0))
    assert np.bincount(slots[0])[:2] / 4000 == pytest.approx([0.75, 0.25], abs=0.03)
    assert chances[slots == 0][0] == pytest.approx(0.75, abs=0.01)

    pair = np.arange(2)
    q = training.network(torch.tensor(memory.stacks_of(2 * pair)))[0][
        pair, memory.columns["choices"][pair]
    ]
    agent, drawn = training.agent, (pair[None], np.array([[0.75, 0.25]]))
    errors = (agent.targets(agent.transitions(pair, np.ones(2))) - q).detach().numpy()
    agent.layers["target"].load_state_dict = lambda state: None
    memory.draw, memory.added, agent._remember = lambda *_: drawn, 10**6, lambda batch: None
    found = agent.update(None, 0, np.random.default_rng(0))
    assert found["q_loss"].item() == pytest.approx((errors[0] ** 2 / 3 + errors[1] ** 2) / 4)
    np.testing.assert_allclose(memory._weights[:2], np.abs(errors) ** 0.5, rtol=1e-3)


def test_atari_frames_are_stored_once_and_dropped_with_their_last_transition():
    options = DQN | {
        "envs": 2,
        "rollout": 64,
        "capacity": 300,
        "warm_up": 300,
        "minibatches": 1,
        "batch": 2,
    }
    training = Training("atari/ms_pacman", options, {"name": "mlp", "pool": 7, "hidden": 4}).run(6)
    memory = training.agent.buffer
    assert len(memory) == 300 and len(memory._frames) <= 3 * (128 + 9)
    assert memory.frame_bytes / len(memory._frames) < 3500
    assert memory.stacks_of(np.arange(600)).shape == (600, 4, 84, 84, 1)


def test_each_env_explores_at_its_own_rate():
    def ladder(envs):
        options = {"name": "dqn", "envs": envs, "epsilon": None}
        return load_spec({"env": POLE, "algorithm": options}).algorithm.epsilons(0.5)

    np.testing.assert_allclose(ladder(8), [0.4 ** (1 + i) for i in range(8)])
    assert ladder(1) == [0.4]
    training = Training(POLE, DQN | {"epsilon": None, "rollout": 400, "envs": 2})
    training.network.policy.bias.data = torch.tensor([9.0, 0])
    assert Batch(training.play())["actions"].mean(axis=1) == pytest.approx([0.2, 0], abs=0.06)


def test_huber_bounds_the_pull_of_a_large_error():
    training, memory, _ = filled(huber=0.5, dueling=False, gamma=0, batch=128)
    head = training.network.policy
    head.weight.data[:], head.bias.data = 0, torch.tensor([0.8, 9.0])
    transitions = training.agent.transitions(np.arange(128), np.ones(128))
    term = training.agent.objective(transitions, 0.0)
    metrics = training.agent.engine.backward([term], np.random.default_rng(0), [head.bias])
    right = memory.columns["choices"][:128].mean()
    assert head.bias.grad.tolist() == pytest.approx([-0.2 * (1 - right), 0.5 * right], rel=1e-4)
    expected = torch.nn.functional.huber_loss(
        head.bias[transitions["choices"].long()], torch.ones(128), delta=0.5
    )
    torch.testing.assert_close(metrics["q_loss"], expected.detach())


def test_a_default_atari_run_has_the_rhythm_of_the_published_ones():
    spec = load_spec({"env": "atari/pong", "algorithm": "dqn"})
    steps_per_gradient = spec.algorithm.steps_per_update / spec.algorithm.minibatches
    assert 8000 <= spec.algorithm.target_every * steps_per_gradient <= 30_000
    assert spec.algorithm.batch / steps_per_gradient == 8


def test_it_learns_and_its_policy_is_greedy():
    options = DQN | EAGER | {"gamma": 0.9, "epsilon": 0.2}
    training = Training({"id": "gym/Lock-v0", "options": {"length": 4}}, options).run(40)
    assert training.policy().act(np.arange(4)).tolist() == Lock(4).code.tolist()


def test_a_macro_is_stored_with_the_length_that_it_ran_beside_its_steps():
    _, memory, batch = filled(macros=[[1, 0, 0, 1]], n_step=1)
    starts, lengths = np.argwhere(batch["choices"] == 2), set()
    assert len(memory) == 128 + len(starts)
    for slot, (env, start) in enumerate(starts, 128):
        length = min(4, 32 - start, 1 + np.r_[batch["first"][env, start + 1 :], True].argmax())
        assert batch["actions"][env, start : start + length].tolist() == [1, 0, 0, 1][:length]
        assert (memory.columns["choices"][slot], memory.columns["returns"][slot]) == (
            2,
            2 - 2 * 0.5**length,
        )
        lengths.add(length)
    assert 4 in lengths and len(lengths) > 1


@pytest.mark.slow
def test_given_macros_open_a_long_lock_and_the_policy_file_plays_them():
    env, code = {"id": "gym/Lock-v0", "options": {"length": 12}}, Lock(12).code.tolist()
    options = DQN | EAGER | {"gamma": 0.9, "epsilon": 0.5}
    helped = Training(env, options | {"macros": [code[:6], code[6:]]}).run(20)
    assert not any(map(any, Training(env, options).run(20).returns))
    policy, lock = helped.policy(), gymnasium.make("Lock-v0", length=12)
    place = lock.reset()[0]
    for _ in range(12):
        place = lock.step(policy.act([place])[0])[0]
    assert place == 12
    assert play(policy, helped.task.spec.env, [Start(0, 0)], PlaySettings())[0][0].raw_return == 1


def test_a_policy_gives_up_a_macro_when_something_else_was_played():
    training = Training("gym/Lock-v0", DQN | {"macros": [[0, 1, 2]]})
    training.network.policy.bias.data[3] = 9
    policy = training.policy()
    policy.logits([0, 0, 0])  # which plays nothing
    assert policy.act([0, 0, 0]).tolist() == [0, 0, 0]
    policy.logits([0, 0, 0])
    assert policy.act([0] * 3, previous_actions=[0, 2, 0], first=[0, 0, 1]).tolist() == [1, 0, 0]


def test_the_grammar_finds_what_recurs():
    assert mine([[1, 2, 3, 9, 1, 2, 3, 8, 4, 5], [4, 5, 7, 1, 2, 3]], 5, 8) == [(1, 2, 3), (4, 5)]
    assert mine([[1, 2, 3]], 5, 8) == []


@seeded
@given(st.lists(st.lists(st.integers(0, 2), max_size=30), max_size=3), st.integers(2, 6))
def test_every_mined_macro_occurs_twice_and_is_short_enough(episodes, longest):
    for run in mine(episodes, 4, longest):
        found = sum(bytes(episode).count(bytes(run)) for episode in episodes)
        assert found >= 2 and 2 <= len(run) <= longest


@pytest.mark.slow
def test_macros_are_mined_from_its_own_best_episodes_and_from_replays(tmp_path):
    env = {"id": "gym/Lock-v0", "options": {"length": 4}}
    own = DQN | EAGER | {"gamma": 0.9, "epsilon": 0.2, "macros": {"mined": 1, "every": 20}}
    jobs = {
        "own": {"env": env, "algorithm": own, "steps": 40 * 128},
        "replays": {"kind": "replays", "env": env, "policy": "$own", "episodes": 3},
        "other": {"env": env, "algorithm": DQN | {"macros": {"replays": "$replays"}}, "steps": 1},
    }
    status = run_serial({"jobs": jobs}, tmp_path)
    assert status.state == "succeeded", status.error
    first, _, other = status.jobs
    code = Lock(4).code.tolist()
    assert load_policy(other.policy).network.macros.runs() == [code, []]
    (run,) = load_policy(first.policy).network.macros.runs()
    assert run and bytes(run) in bytes(code)
    assert "ends without learning" in other.warnings[0]
