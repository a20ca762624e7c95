"""A job's spec as the configuration of an RLlib algorithm."""

import math
from typing import Any

import numpy as np
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from levelfleet.algorithms.appo.spec import APPOSpec
from levelfleet.algorithms.impala.spec import ImpalaSpec
from levelfleet.algorithms.ppo.spec import PPOSpec
from levelfleet.code.running import current
from levelfleet.spec.agents import AgentSpec
from levelfleet.spec.schedules import Schedule
from levelfleet.spec.training import TrainingSpec
from levelfleet.worker.rllib.env import RawEpisodes, TrainingEnv
from levelfleet.worker.rllib.module import TrainedModule

_SCHEDULE_POINTS = 50


def configure(
    spec: TrainingSpec,
    policy: bytes,
    steps: int,
    seed: int,
    has_gpu: bool,
    placement: dict[str, float],
) -> Any:
    """It goes on from `policy`, which has trained for `steps`. `placement` is for env runners."""
    agent, snapshot = spec.algorithm, current()
    assert isinstance(agent, AgentSpec)
    runners = max(
        n for n in range(1, (spec.resources.actors or 1) + 1) if agent.envs_per_update % n == 0
    )
    return (
        _of_algorithm(spec)
        .environment(
            TrainingEnv,
            env_config={"spec": spec.to_dict(), "code": snapshot and snapshot.archive},
            disable_env_checking=True,
            normalize_actions=False,
        )
        .env_runners(
            num_env_runners=runners if spec.resources.actors else 0,
            num_envs_per_env_runner=agent.envs_per_update // runners,
            rollout_fragment_length=agent.rollout,
            num_cpus_per_env_runner=0,
            custom_resources_per_env_runner=placement,
            sample_timeout_s=3600,
        )
        .learners(num_learners=0, num_gpus_per_learner=int(has_gpu))
        .rl_module(rl_module_spec=RLModuleSpec(TrainedModule, model_config={"policy": policy}))
        .callbacks(RawEpisodes)
        .training(
            train_batch_size_per_learner=agent.steps_per_update,
            gamma=agent.gamma,
            lr=_schedule(agent.learning_rate, steps, spec.budget),
            entropy_coeff=_schedule(agent.entropy, steps, spec.budget),
            grad_clip=agent.max_grad_norm,
            grad_clip_by="global_norm",
        )
        .reporting(
            min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=agent.steps_per_update
        )
        .debugging(seed=seed, log_level="ERROR")
    )


def _of_algorithm(spec: TrainingSpec) -> Any:
    agent = spec.algorithm
    if isinstance(agent, ImpalaSpec):
        return IMPALAConfig().training(
            vf_loss_coeff=agent.value_coef,
            vtrace_clip_rho_threshold=agent.rho_limit,
            vtrace_clip_pg_rho_threshold=agent.rho_limit,
        )
    assert isinstance(agent, PPOSpec)
    shared = {
        "num_epochs": agent.epochs,
        "clip_param": agent.clip_range.start,
        "use_kl_loss": False,
    }
    if isinstance(agent, APPOSpec):
        # Its minibatches hold whole rollouts. A plain queue uses each batch once, and drops none.
        size = math.ceil(agent.envs_per_update / agent.minibatches) * agent.rollout
        return APPOConfig().training(
            **shared,
            minibatch_size=size,
            vf_loss_coeff=agent.value_coef,
            use_circular_buffer=False,
            simple_queue_size=2,
        )
    return PPOConfig().training(
        **shared,
        lambda_=agent.gae_lambda,
        minibatch_size=agent.steps_per_update // agent.minibatches,
        vf_loss_coeff=agent.value_coef / 2,  # its PPO does not halve the squared error
        vf_clip_param=math.inf,
    )


def _schedule(schedule: Schedule, steps: int, budget: int) -> float | list[list[float]]:
    """RLlib counts from 0 whenever it starts, and joins the points with lines."""
    if schedule.start == schedule.end:
        return schedule.start
    points = np.unique(np.linspace(steps, budget, _SCHEDULE_POINTS).astype(np.int64)).tolist()
    return [[point - steps, schedule.at(point / budget)] for point in points]
