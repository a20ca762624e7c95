from typing import Annotated, Any, ClassVar

from pydantic import Field

from levelfleet.spec.agents import BaseAgentSpec, Size
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.values import FieldProblem, Fraction, Positive, Real, Whole

_Share = Annotated[Real, Field(gt=0, le=1)]
_MANY_TREES = 50_000
_VECTORS = {
    "envs": 8, "rollout": 128, "gamma": 0.99, "reward": "raw", "trees": 8, "min_leaf": 30,
    "feature_share": 1.0, "pool": 1, "target_kl": 0.03,
}  # fmt: skip
_IMAGES = {"trees": 16, "feature_share": 0.01, "pool": 2}
_GAMES = _VECTORS | _IMAGES | {"min_leaf": 400, "target_kl": 0.01}


class TreeA2CSpec(BaseAgentSpec):
    """An actor and a critic of boosted regression trees. Each update adds trees to both."""

    implementation = "levelfleet.algorithms.tree_a2c.agent:TreeA2C"
    policy = "levelfleet.algorithms.tree_a2c.policy:ForestPolicy"
    presets: ClassVar = {
        "procgen": _GAMES | {"envs": 64, "rollout": 256, "gamma": 0.999, "reward": "normalize"},
        "atari": _GAMES | {"rollout": 512, "reward": "sign"},
        "gym": _VECTORS,
        "expert": {
            "envs": 16, "rollout": 64, "gamma": 0.95, "novelty": 0.1, "reward": "raw",
            "reward_scale": 0.1, "min_leaf": 30, "target_kl": 0.03,
        },
    }  # fmt: skip
    needs = BaseAgentSpec.needs | {
        "resources.device": ("cpu", "scikit-learn fits its trees"),
        "resources.actor_device": (("auto", "cpu"), "a growing forest cannot be captured"),
        "precision": ("float32", "rounding would move observations across thresholds"),
    }
    refuses = dict.fromkeys(
        ("epsilon", "overlap"), "its gradient is that of the policy that played"
    )
    policy_options = ("depth", "pool")
    follows_masks = True

    trees: Annotated[Whole, Field(ge=1, le=1024)]
    """How many trees an update adds to the actor, and as many to the critic."""
    depth: Annotated[Whole, Field(ge=1, le=10)] = 3
    """The most splits from a tree's root to a leaf. Each one more doubles a tree's size."""
    shrinkage: _Share = 0.1
    """Multiplies each tree, so that the next one is fitted to most of what it was."""
    min_leaf: Size
    """The fewest steps of the batch in a leaf."""
    feature_share: _Share
    """The share of the inputs that a split tries, of those that vary in the batch."""
    pool: Annotated[Whole, Field(ge=1, le=8)]
    """Images are shrunk by this factor. Any env that has them gets the games' `pool`, `trees` and
    `feature_share`."""
    target_kl: Positive
    """An update moves the policy by a mean KL divergence of up to 1.5 times this."""
    max_step: Positive = 1000.0
    """The most that the actor's new trees are multiplied by, however little they move it."""
    gae_lambda: Fraction = 0.95
    """The λ of generalised advantage estimation. The critic's targets always have λ = 1."""

    @classmethod
    def preset(cls, env: EnvSpec, expert: bool, written: dict[str, Any]) -> dict[str, Any]:
        inputs = _IMAGES if env.has_images else {name: _VECTORS[name] for name in _IMAGES}
        return super().preset(env, expert, written) | inputs

    @classmethod
    def obstacle(cls, env: EnvSpec, expert: bool) -> str | None:
        return f"needs discrete actions, unlike {env.id}'s" if env.is_continuous else None

    def check_job(self, job: Any) -> None:
        if self.pool > 1 and not job.env.has_images:
            raise FieldProblem("algorithm.pool", "the observation has no image; leave it out")
        if 2 * self.min_leaf > self.steps_per_update:
            raise FieldProblem(
                "algorithm.min_leaf",
                f"no tree could split an update of {self.steps_per_update:,} steps into leaves of "
                f"{self.min_leaf:,}; lower it, or raise envs or rollout",
            )

    def warnings(self, job: Any) -> list[str]:
        if (count := self.final_trees(job)) <= _MANY_TREES:
            return []
        return [
            f"steps: the actor and the critic grow to {count:,} trees each, "
            f"{self.policy_bytes(job) / 1e6:,.0f} MB in all, and acting slows in proportion; "
            "lower steps or algorithm.trees, or raise algorithm.rollout"
        ]

    def final_trees(self, job: Any) -> int:
        """The most that the job adds to each forest."""
        return job.budget // self.steps_per_update * self.trees

    def policy_bytes(self, job: Any) -> int:
        leaves = 2**self.depth
        splits, outputs = 2 * (leaves - 1), job.env.spaces.actions + 1
        return self.final_trees(job) * (12 * splits + 4 * leaves * outputs)
