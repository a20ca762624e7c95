import math

import numpy as np
import pytest
import torch

from levelfleet.algorithms.returns import gae, vtrace

GAMMA = 0.9


def trajectories(seed, envs=4, steps=12):
    rng = np.random.default_rng(seed)
    ends = rng.random((envs, steps)) < 0.2
    ends[0], ends[1, 0], ends[2, -1] = False, True, True
    values = torch.tensor(rng.normal(size=(envs, steps + 1)))
    rewards, log_ratios = torch.tensor(rng.normal(size=(2, envs, steps)))
    return (rewards, torch.tensor(GAMMA * ~ends), values[:, :-1], values[:, 1:]), log_ratios


@pytest.mark.parametrize("gae_lambda", [0, 0.7, 1])
@pytest.mark.parametrize("steps", [1, 12])
def test_gae_is_the_sum_in_its_definition(gae_lambda, steps):
    inputs, _ = trajectories(0, steps=steps)
    for row, ours in enumerate(gae(*inputs, gae_lambda)):
        r, discount, v, v_next = (x[row].tolist() for x in inputs)
        for t in range(steps):
            total = 0
            for k in range(t, steps):
                ended = discount[k] == 0
                error = r[k] + (0 if ended else GAMMA * v_next[k]) - v[k]
                total += (GAMMA * gae_lambda) ** (k - t) * error
                if ended:
                    break
            assert ours[t].item() == pytest.approx(total)


@pytest.mark.parametrize(("rho_limit", "trace_limit"), [(1, 1), (2, 0.5), (0.6, 1.5)])
def test_vtrace_is_the_sum_in_its_definition(rho_limit, trace_limit):
    inputs, log_ratios = trajectories(1)
    assert log_ratios.exp().min() < 0.5 and log_ratios.exp().max() > 2
    targets, advantages = vtrace(*inputs, log_ratios, rho_limit, trace_limit)
    for row in range(4):
        r, discount, v, v_next = (x[row].tolist() for x in inputs)
        w = log_ratios[row].exp().tolist()
        naive = [
            v[t]
            + sum(
                math.prod(discount[i] * min(trace_limit, w[i]) for i in range(t, k))
                * min(rho_limit, w[k])
                * (r[k] + discount[k] * v_next[k] - v[k])
                for k in range(t, 12)
            )
            for t in range(12)
        ]
        after = [*naive[1:], v_next[-1]]
        gains = [min(rho_limit, w[t]) * (r[t] + discount[t] * after[t] - v[t]) for t in range(12)]
        assert targets[row].tolist() == pytest.approx(naive)
        assert advantages[row].tolist() == pytest.approx(gains)


def test_on_policy_vtrace_is_the_lambda_one_return():
    inputs, log_ratios = trajectories(2)
    targets, _ = vtrace(*inputs, torch.zeros_like(log_ratios))
    torch.testing.assert_close(targets, inputs[2] + gae(*inputs, 1.0))


def test_gae_equals_rllib():
    from ray.rllib.utils.postprocessing.value_predictions import compute_value_targets

    inputs, _ = trajectories(3)
    for row, ours in enumerate(inputs[2] + gae(*inputs, 0.8)):
        rewards, discounts, values, next_values = (x[row].numpy() for x in inputs)
        ended = discounts == 0
        # RLlib wants the bootstrap value in a row of its own, after a truncated one.
        truncated = np.zeros(13, bool)
        truncated[11] = not ended[-1]
        theirs = compute_value_targets(
            np.append(values, next_values[-1]),
            np.append(rewards, 0),
            np.append(ended, True),
            truncated,
            GAMMA,
            0.8,
        )
        np.testing.assert_allclose(ours, theirs[:-1], atol=1e-5)


@pytest.mark.parametrize("rho_limit", [1.0, 2.0])
def test_vtrace_equals_rllib(rho_limit):
    from ray.rllib.algorithms.impala.torch.vtrace_torch_v2 import vtrace_torch

    inputs, log_ratios = trajectories(4)
    rewards, discounts, values, next_values = inputs
    theirs = vtrace_torch(
        target_action_log_probs=log_ratios.T,
        behaviour_action_log_probs=torch.zeros_like(log_ratios.T),
        discounts=discounts.T,
        rewards=rewards.T,
        values=values.T,
        bootstrap_values=next_values[:, -1],
        clip_rho_threshold=rho_limit,
        clip_pg_rho_threshold=rho_limit,
    )
    for ours, expected in zip(vtrace(*inputs, log_ratios, rho_limit), theirs, strict=True):
        np.testing.assert_allclose(ours, expected.T, atol=1e-5)


def test_shapes_that_would_broadcast_are_refused():
    (rewards, discounts, values, next_values), _ = trajectories(5)
    with pytest.raises(ValueError, match="shapes"):
        gae(rewards, discounts, values, next_values[:, -1:], 0.9)
