"""The process that an RLlib algorithm lives in. Its threads and env runners end with it."""

import math
import os
from typing import Any, NamedTuple

from levelfleet.core.formats.tensors import Arrays

_METRICS = {
    "policy_loss": "policy_loss", "pi_loss": "policy_loss", "mean_pi_loss": "policy_loss",
    "vf_loss": "value_loss", "mean_vf_loss": "value_loss", "entropy": "entropy",
    "vf_explained_var": "explained_variance",
    "gradients_default_optimizer_global_norm": "grad_norm",
    "default_optimizer_learning_rate": "learning_rate",
    "diff_num_grad_updates_vs_sampler_policy": "policy_lag",
}  # fmt: skip


class Iteration(NamedTuple):
    steps: int
    """Since this process began."""
    episodes: list[tuple[float, int, bool]]
    metrics: dict[str, float]
    weights: Arrays
    optimiser: Arrays


class LevelfleetRLlib:
    def start(self, gpus: str | None, threads: int, optimiser: Arrays, **options: Any) -> None:
        """`gpus` is CUDA_VISIBLE_DEVICES, and `options` are those of `configure`."""
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus or ""
        import torch

        from levelfleet.policies.file import stay_in_code_of
        from levelfleet.worker.rllib.config import configure

        torch.set_num_threads(threads)
        stay_in_code_of(options["policy"])
        self._algorithm = configure(**options, has_gpu=bool(gpus)).build_algo()
        learner = self._algorithm.learner_group._learner
        self._network = learner.module["default_policy"].unwrapped().network
        self._optimiser = learner.get_optimizer()
        state = self._optimiser.state_dict()
        for name, array in optimiser.items():
            number, _, key = name.partition("/")
            state["state"].setdefault(int(number), {})[key] = torch.tensor(array)
        self._optimiser.load_state_dict(state)

    def train(self) -> Iteration:
        from levelfleet.policies.networks.actor_critic import to_array
        from levelfleet.worker.rllib.env import EPISODES_KEY

        results = self._algorithm.train()
        played = results["env_runners"]
        learnt = results.get("learners", {}).get("default_policy", {})
        metrics = {ours: float(learnt[name]) for name, ours in _METRICS.items() if name in learnt}
        episodes = played.get(EPISODES_KEY, [])  # RLlib unwraps a list of one
        moments = list(self._optimiser.state_dict()["state"].items())
        return Iteration(
            int(played["num_env_steps_sampled_lifetime"]),
            episodes if isinstance(episodes, list) else [episodes],
            {name: value for name, value in metrics.items() if math.isfinite(value)},
            self._network.weights(),
            {f"{n}/{key}": to_array(v) for n, state in moments for key, v in state.items()},
        )
