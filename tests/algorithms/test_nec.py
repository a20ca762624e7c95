import gymnasium
import numpy as np
import pytest
import torch

from levelfleet import SpecError, load_policy, load_spec, run_serial
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.nec.tables import Tables
from levelfleet.algorithms.nec.writer import Writer
from levelfleet.client.serial import SerialRunner
from levelfleet.core.errors import BadInput
from levelfleet.policies.networks.distributions import ILLEGAL
from levelfleet.policies.policy import Exploration
from levelfleet.store.home import Home
from tests.cluster.helpers import metrics, weights
from tests.helpers import one_torch_thread  # noqa: F401
from tests.masked import doors
from tests.toys import Training

POLE = {"id": "gym/CartPole-v1", "max_episode_steps": 14, "frame_stack": 2}
NEC = {
    "name": "nec", "envs": 4, "rollout": 32, "gamma": 0.9, "n_step": 5, "epsilon": 0.5, "rows": 200,
    "key_size": 4, "neighbours": 3, "minibatches": 2, "batch": 16,
}  # fmt: skip


def empty(actions=1, rows=4, neighbours=3):
    options = {"rows": rows, "key_size": 2, "neighbours": neighbours, "delta": 1e-3}
    tables = Tables(2, actions, options).requires_grad_(False)
    tables.key.weight.copy_(torch.eye(2))
    return tables, Writer(tables)


def write(tables, writer, digests, returns, keys=None, action=0):
    keys = torch.tensor([[float(each), 0] for each in digests]) if keys is None else keys
    writer.write(tables, action, np.array(digests), keys, np.array(returns, float), 0.5)


def held(tables):
    size = tables.sizes[0]
    return dict(zip(tables.digests[0, :size].tolist(), tables.values[0].tolist(), strict=False))


def naive_q(query, keys, values, neighbours):
    distances = [((query - key) ** 2).sum() for key in keys]
    nearest = sorted(range(len(keys)), key=lambda row: distances[row].item())[:neighbours]
    kernel = {row: 1 / (distances[row] + 1e-3) for row in nearest}
    return sum(kernel[row] * values[row] for row in nearest) / sum(kernel.values())


@pytest.mark.parametrize("is_eager", [True, False])
def test_q_equals_a_loop_however_full_the_tables_are(is_eager, monkeypatch):
    monkeypatch.setattr("levelfleet.algorithms.nec.tables.is_eager_on_cpu", lambda _: is_eager)
    torch.manual_seed(0)
    (tables, writer), queries, expected = empty(5, 30), torch.randn(9, 2), []
    assert not tables(queries, None).any()
    for action, size in enumerate((30, 12, 2, 1)):
        keys, values = torch.randn(size, 2), torch.randn(size) - 5
        write(tables, writer, range(size), values.tolist(), keys, action)
        queries[action] = keys[0]
        expected.append((keys, values))
    expected = torch.tensor([[naive_q(query, *each, 3) for each in expected] for query in queries])
    q = tables(queries, None)
    torch.testing.assert_close(q[:, :4], expected)
    assert torch.equal(q[:, 4], q[:, :4].amax(dim=1))
    masked = tables(queries, torch.tensor([[1, 0, 1, 1, 0]]).expand(9, -1))
    assert (masked[:, [0, 2, 3]] == ILLEGAL).all() and torch.equal(masked[:, 4], q[:, 1])


def test_far_from_the_origin_an_equal_key_still_takes_its_exact_weight():
    tables, writer = empty()
    keys = torch.tensor([[300.1, 300.2], [300.1, 300.3], [300.3, 300.2]])
    write(tables, writer, [1, 2, 3], [1, 2, 3], keys)
    expected = naive_q(keys[0].double(), keys.double(), [1, 2, 3], 3)
    assert tables(keys[:1], None).item() == pytest.approx(expected.item(), rel=1e-5)


def test_a_known_state_moves_toward_its_return_and_takes_its_new_key():
    tables, writer = empty()
    write(tables, writer, [7, 8, 7], [1, 5, 3])
    assert held(tables) == {7: 2, 8: 5}
    write(tables, writer, [7], [4], torch.tensor([[3.0, 4.0]]))
    assert held(tables) == {7: 3, 8: 5}
    assert tables.keys[0, 0].tolist() == [3, 4] and tables.norms[0, 0] == 25
    write(tables, writer, [8, 8], [0, 2])  # as two writes of 1
    assert held(tables) == {7: 3, 8: 2}


def test_the_row_that_was_a_neighbour_longest_ago_gives_way():
    tables, writer = empty()
    for digest in (1, 2, 3):
        write(tables, writer, [digest], [digest])
    writer.descend(tables, torch.tensor([2]), torch.ones(1, 3), 0.0)
    writer.descend(tables, torch.tensor([0]), torch.ones(1, 3), 0.0)
    write(tables, writer, [4, 5], [4, 5])
    assert held(tables) == {1: 1, 3: 3, 4: 4, 5: 5}
    write(tables, writer, [6, 3], [6, 3])  # 3 is the oldest, but is itself written
    assert held(tables) == {3: 3, 4: 4, 5: 5, 6: 6}
    assert writer.squares[0].any(dim=1).tolist() == [False, False, True, False]
    write(tables, writer, [4, *range(10, 20)], [4, *range(10, 20)])
    assert held(tables) == {4: 4, 10: 10, 11: 11, 12: 12}


def test_a_step_is_rmsprop_on_the_touched_rows_alone():
    torch.manual_seed(0)
    tables, writer = empty(rows=6)
    write(tables, writer, range(6), range(6))
    rows = torch.cat([tables.keys[0], tables.values[0, :, None]], dim=1)
    squares = torch.zeros(6, 3)
    for places in ([1, 4, 1], [2, 4]):
        gradients = torch.randn(len(places), 3)
        writer.descend(tables, torch.tensor(places), gradients, 0.01)
        for row in set(places):
            total = sum(g for place, g in zip(places, gradients, strict=True) if place == row)
            for part in (np.s_[:2], np.s_[2:]):
                squares[row, part] = 0.9 * squares[row, part] + 0.1 * (total[part] ** 2).mean()
            rows[row] -= 0.01 * total / (squares[row].sqrt() + 1e-5)
    torch.testing.assert_close(tables.keys[0], rows[:, :2])
    torch.testing.assert_close(tables.values[0], rows[:, 2])
    torch.testing.assert_close(tables.norms[0], (rows[:, :2] ** 2).sum(dim=1))


@pytest.mark.parametrize("bootstraps", [True, False])
def test_returns_equal_naive_n_step_ones(bootstraps):
    options = NEC | {"bootstrap_time_limits": bootstraps, "epsilon": 1}
    training = Training(POLE | {"max_episode_steps": 20}, options).run(2)
    batch, policy = Batch(training.play()), training.policy()
    cuts = map(tuple, np.argwhere(batch["truncated"]))
    finals = dict(zip(cuts, batch.final_observations, strict=True))
    assert finals and (batch["first"][:, 1:] & ~batch["truncated"]).any()
    expected = []
    for env, start in np.ndindex(4, 32):
        end = start + 1
        while end < min(start + 5, 32) and not batch["first"][env, end]:
            end += 1
        total = sum(0.9**k * batch["rewards"][env, start + k] for k in range(end - start))
        if not batch["first"][env, end] or (bootstraps and (env, end - 1) in finals):
            after = batch.stacks_of(
                np.array([finals.get((env, end - 1), batch.observations[env, end])])
            )
            total += 0.9 ** (end - start) * policy.encode(torch.tensor(after)).max().item()
        expected.append(total)
    training.agent.engine.load(batch)
    np.testing.assert_allclose(training.agent.returns(batch), expected, rtol=1e-4)


def test_the_gradient_equals_that_of_a_loop_which_leaves_out_each_steps_own_row():
    agent = Training(POLE, NEC).run(1).agent
    tables, columns, slots = agent.tables, agent.buffer.columns, np.array([*range(0, 128, 9), 0])
    keys, values = (each.clone().requires_grad_() for each in (tables.keys, tables.values))
    queries = tables.key(agent.network.encode(torch.tensor(agent.buffer.stacks_of(2 * slots))))
    loss = 0
    for query, action, target in zip(
        queries, columns["choices"][slots], columns["returns"][slots], strict=True
    ):
        rows = [r for r in range(tables.sizes[action]) if (keys[action, r] - query).norm() > 1e-5]
        assert len(rows) == tables.sizes[action] - 1
        q = naive_q(query, keys[action, rows], values[action, rows], 3)
        loss += 0.5 * (q - target) ** 2 / len(slots)
    layers = [agent.network.encoder[1].weight, tables.key.weight]
    *of_layers, of_keys, of_values = torch.autograd.grad(loss, [*layers, keys, values])

    found = agent.engine.backward([agent.objective(slots)], np.random.default_rng(0))
    of_rows = torch.zeros(400, 5).index_add(0, found["places"], found["row_gradients"])
    ours = found["q_loss"], *(each.grad for each in layers), of_rows[:, :-1], of_rows[:, -1]
    theirs = loss, *of_layers, of_keys.flatten(0, 1), of_values.flatten()
    for one, other in zip(ours, theirs, strict=True):
        assert other.any()
        torch.testing.assert_close(one, other, rtol=1e-3, atol=1e-4)


def test_a_state_has_one_row_whatever_its_key_and_its_mask():
    training = Training(doors(), NEC | {"learning_rate": 0.01, "epsilon": 1}).run(4)
    assert training.agent.tables.sizes.tolist() == [5] * 5
    masks = np.ones((5, 5), bool)
    actions = training.policy().act(np.eye(5, dtype=np.float32), True, action_mask=masks)
    assert (actions - 2).tolist() == list(range(5))


@pytest.mark.parametrize(
    ("exploration", "shares"),
    [
        (Exploration(), [0.5, 0, 0.5, 0]),
        (Exploration(epsilon=0.3), [0.45, 0.1, 0.45, 0]),
        (Exploration(greedy=True), [1, 0, 0, 0]),
    ],
)
def test_ties_are_broken_at_random_unless_it_is_greedy(exploration, shares):
    policy = Training("gym/FrozenLake-v1", NEC).policy()
    noise = torch.tensor(policy.draw_noise(np.random.default_rng(0), (4000,), exploration))
    q = torch.tensor([[2, 1, 2, ILLEGAL]]).expand(4000, -1)
    actions = policy.choose(q, None, None, noise).actions
    assert (actions.bincount(minlength=4) / 4000).tolist() == pytest.approx(shares, abs=0.03)


def test_a_resumed_job_goes_on_bit_for_bit_with_its_replay_buffer(tmp_path):
    env = {"id": "procgen/bigfish", "levels": "0-3", "max_episode_steps": 40}
    spec = {"env": env, "network": {"name": "mlp", "hidden": 4, "pool": 8}}
    spec["algorithm"] = NEC | {"rows": 12, "novelty": 1}
    with SerialRunner.open(Home(tmp_path)) as runner:
        whole = runner.run(runner.submit(spec | {"steps": 4 * 128}), lambda status: None)
        runner.run(job := runner.submit(spec | {"steps": 2 * 128}), lambda status: None)
        with pytest.raises(SpecError, match=r"algorithm\.rows"):
            runner.resume(job, {"steps": 4 * 128, "algorithm.rows": 13})
        runner.resume(job, {"steps": 4 * 128})
        resumed = runner.run(job, lambda status: None)
        assert weights(resumed.policy) == weights(whole.policy)
        assert [row["replay_size"] for row in metrics(resumed)] == [128, 256, 384, 512]

        heir = runner.submit(spec | {"steps": 128, "init_from": job})
        assert metrics(runner.run(heir, lambda status: None))[0]["table_rows"] == 15 * 12
        with pytest.raises(BadInput, match="ppo cannot start from"):
            runner.submit(spec | {"algorithm": "ppo", "init_from": job})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"env": "gym/Pendulum-v1"}, "nec needs discrete actions"),
        ({"network": {"core": "gru"}}, "network.core: .* no memory"),
        ({"network": {"critic": "separate"}}, "network.critic: .* has no critic"),
        ({"resources": {"learners": 2}}, "resources.learners: .* one learner writes"),
        ({"sampler": "plr"}, "sampler.name: .* by advantages"),
        ({"algorithm": NEC | {"rnd": True}}, "algorithm.rnd: nec cannot take it"),
        ({"algorithm": NEC | {"rows": 3}}, "algorithm.rows: must be more than neighbours"),
        ({"algorithm": NEC | {"capacity": 100}}, "algorithm.capacity: must hold"),
    ],
)
def test_what_cannot_work_is_refused(fields, message):
    with pytest.raises(SpecError, match=message):
        load_spec({"env": "procgen/maze", "algorithm": "nec"} | fields)


def test_large_tables_and_returns_that_outlast_a_rollout_are_warned_of():
    options = {"name": "nec", "rows": "500k", "key_size": 64, "rollout": 32}
    size, horizon = load_spec({"env": "atari/pong", "algorithm": options}).warnings()
    assert "6 tables of 500,000 rows take 816 MB" in size and "more than 32 rewards" in horizon
    training = Training(POLE, NEC)
    tables = training.agent.tables
    rows = sum(each.nbytes for each in tables.buffers()) - tables.sizes.nbytes
    assert training.task.spec.algorithm.policy_bytes(training.task.spec) == rows


def test_the_preset_balances_the_pole(tmp_path):
    status = run_serial({"env": "gym/CartPole-v1", "algorithm": "nec", "steps": "12k"}, tmp_path)
    policy, envs = load_policy(status.policy), gymnasium.make_vec("CartPole-v1", 10)
    seen, is_up, steps = envs.reset(seed=0)[0], np.ones(10, bool), 0
    while is_up.any():
        seen, _, has_fallen, is_cut, _ = envs.step(policy.act(seen, greedy=True))
        steps, is_up = steps + is_up.sum(), is_up & ~(has_fallen | is_cut)
    assert steps / 10 > 100  # random play lasts 22
