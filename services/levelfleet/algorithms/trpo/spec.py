from typing import Annotated, ClassVar

from pydantic import Field

from levelfleet.spec.agents import ONE_LEVEL, OWN_OPTIMISER, MinibatchSpec
from levelfleet.spec.values import NonNegative, Positive, Real, Whole

_TRPO = {
    "envs": 16, "rollout": 128, "learning_rate": 1e-3, "entropy": 0, "gamma": 0.99,
    "max_grad_norm": 5.0, "reward": "normalize", "epochs": 3, "minibatches": 8,
}  # fmt: skip


class TRPOSpec(MinibatchSpec):
    """Trust region policy optimisation (Schulman et al., 2015).

    `epochs`, `minibatches` and `learning_rate` are the critic's.
    """

    implementation = "levelfleet.algorithms.trpo.agent:TRPO"
    presets: ClassVar = {
        "procgen": _TRPO | {"envs": 64, "gamma": 0.999, "learning_rate": 5e-4},
        "atari": _TRPO | {"reward": "sign", "learning_rate": 2.5e-4},
        "gym": _TRPO | {"epochs": 5},
        "expert": ONE_LEVEL,
    }
    needs: ClassVar = {
        "network.critic": ("separate", "fitting the value must not move the policy"),
        "network.dropout": (0, "the trust region is measured without it"),
        "precision": ("float32", "its curvature is taken from small differences"),
    }
    refuses: ClassVar = {"parts": "a part's steps would move the policy out of its trust region"}
    takes_own = ("losses", "bonuses")
    never_uses = OWN_OPTIMISER

    max_kl: Positive = 0.01
    """The trust region: the most mean KL divergence that one update may move the policy by."""
    damping: NonNegative = 0.1
    """Is added to the diagonal of the Fisher matrix, to keep the step stable."""
    iterations: Annotated[Whole, Field(ge=1, le=100)] = 10
    """Steps of conjugate gradient, which finds the direction of the update."""
    curvature_share: Annotated[Real, Field(gt=0, le=1)] = 0.2
    """The share of the batch on which the curvature is measured."""
