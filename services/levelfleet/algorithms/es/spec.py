from typing import ClassVar

from pydantic import model_validator

from levelfleet.spec.agents import CHOOSES_LEVELS, AgentSpec, LevelBatch, Size
from levelfleet.spec.networks import Heads
from levelfleet.spec.values import FieldProblem, NonNegative, Positive

_EVOLUTION = {
    "envs": 64, "rollout": 500, "learning_rate": 0.01, "entropy": 0, "gamma": 1.0,
    "max_grad_norm": 1e9, "reward": "raw",
}  # fmt: skip


class ESSpec(AgentSpec):
    """Evolution strategies (Salimans et al., 2017). Each shard is one member of the population."""

    implementation = "levelfleet.algorithms.es.agent:EvolutionStrategies"
    perturbation = "levelfleet.algorithms.es.agent:perturb"
    presets: ClassVar = {
        "procgen": _EVOLUTION,
        "atari": _EVOLUTION | {"rollout": 2000},
        "gym": _EVOLUTION | {"envs": 32, "learning_rate": 0.02},
        "expert": {},
    }
    needs = CHOOSES_LEVELS | {
        "resources.learners": (1, "its update is one weighted sum"),
        "network.center": (False, "its learner sees no frames"),
        "network.normalize": (False, "its learner sees no frames"),
        "network.dropout": (0, "it has no backward pass"),
    }
    refuses = dict.fromkeys(
        ("parts", "epsilon", "novelty"), "its learner sees only seeds and returns"
    )
    never_uses = dict.fromkeys(
        ("entropy", "value_coef", "max_grad_norm", "gamma", "reward_scale",
         "bootstrap_time_limits"),
        "it follows only the ranks of its members' undiscounted returns",
    )  # fmt: skip
    fixed = ("episodes",)
    heads: ClassVar = Heads(is_greedy=True)
    columns: ClassVar = {"seeds": "int64"}
    sends_frames = False

    sigma: Positive = 0.02
    """The deviation of the noise that each member adds to the weights."""
    weight_decay: NonNegative = 0.005
    """AdamW's weight decay."""
    episodes: Size = 1
    """How many envs each member plays, so the population is `envs` / `episodes`."""

    @property
    def level_batch(self) -> LevelBatch:
        return LevelBatch(self.episodes, 1)

    @property
    def shard_size(self) -> int:
        return self.episodes

    @model_validator(mode="after")
    def _check_pairs(self) -> "ESSpec":
        if self.envs % (2 * self.episodes):
            raise FieldProblem("envs", "must be a multiple of twice episodes: members are paired")
        return self
