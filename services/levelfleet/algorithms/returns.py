"""Value targets and advantages. Every tensor is [envs, steps], and no gradient flows through.

`discounts` is gamma, or 0 where the episode ends at that step. `next_values` is the value of the
observation after each step.
"""

import numpy as np
import torch
from torch import Tensor


@torch.no_grad()
def gae(
    rewards: Tensor, discounts: Tensor, values: Tensor, next_values: Tensor, gae_lambda: float
) -> Tensor:
    """Generalised advantage estimates (Schulman et al., 2016)."""
    _check_shapes(rewards, discounts, values, next_values)
    errors = rewards + discounts * next_values - values
    return discounted_sums(errors, discounts * gae_lambda)


@torch.no_grad()
def vtrace(
    rewards: Tensor,
    discounts: Tensor,
    values: Tensor,
    next_values: Tensor,
    log_ratios: Tensor,
    rho_limit: float = 1.0,
    trace_limit: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """V-trace targets and advantages (Espeholt et al., 2018).

    `log_ratios` is log(learning policy / acting policy). The advantages already include rho.
    """
    _check_shapes(rewards, discounts, values, next_values, log_ratios)
    ratios = log_ratios.exp()
    rhos, traces = ratios.clamp(max=rho_limit), ratios.clamp(max=trace_limit)
    errors = rhos * (rewards + discounts * next_values - values)
    targets = values + discounted_sums(errors, discounts * traces)
    next_targets = torch.cat([targets[:, 1:], next_values[:, -1:]], dim=1)
    return targets, rhos * (rewards + discounts * next_targets - values)


def n_step_returns(
    rewards: np.ndarray,
    continues: np.ndarray,
    envs: np.ndarray,
    times: np.ndarray,
    lengths: np.ndarray,
    gamma: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Discounted sums from some steps on, and how many steps each took in.

    That is its length, or fewer where the episode or the rollout ends.
    """
    returns, spans = np.zeros(len(envs)), np.zeros(len(envs), np.int64)
    is_running, last = np.ones(len(envs), bool), rewards.shape[1] - 1
    for ahead in range(lengths.max()):
        is_running &= (ahead < lengths) & (times + ahead <= last)
        steps = envs, (times + ahead).clip(max=last)
        returns += is_running * gamma**ahead * rewards[steps]
        spans += is_running
        is_running &= continues[steps]
    return returns, spans


def discounted_sums(terms: Tensor, factors: Tensor) -> Tensor:
    """sums[t] = terms[t] + factors[t] * sums[t + 1]. Each round doubles the steps taken in."""
    sums, factors, span = terms.clone(), factors.clone(), 1
    while span < terms.shape[1]:
        sums[:, :-span] += factors[:, :-span] * sums[:, span:]
        factors[:, :-span] = factors[:, :-span] * factors[:, span:]
        span *= 2
    return sums


def running_returns(before: Tensor, rewards: Tensor, discounts: Tensor) -> Tensor:
    """returns[t] = rewards[t] + discounts[t] * returns[t - 1], from each env's return `before`."""
    terms = rewards.clone()
    terms[:, 0] += discounts[:, 0] * before
    return discounted_sums(terms.flip(1), discounts.flip(1)).flip(1)


def _check_shapes(*tensors: Tensor) -> None:
    shapes = [tuple(tensor.shape) for tensor in tensors]
    if len(set(shapes)) != 1 or len(shapes[0]) != 2:
        raise ValueError(f"expected equal [envs, steps] shapes, not {shapes}")
