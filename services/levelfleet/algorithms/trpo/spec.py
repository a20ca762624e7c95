"""Options and presets of TRPO."""

from typing import Annotated, ClassVar

from pydantic import Field

from levelfleet.spec.agents import (
    ONE_LEVEL,
    OWN_OPTIMISER,
    PARTS,
    MinibatchSpec,
    Needs,
    Presets,
)
from levelfleet.spec.values import (
    NonNegative,
    Positive,
    Real,
    Whole,
)

_TRPO = {
    "envs": 16, "rollout": 128, "learning_rate": 1e-3, "entropy": 0, "gamma": 0.99,
    "max_grad_norm": 5.0, "reward": "normalize", "epochs": 3, "minibatches": 8,
}  # fmt: skip


class TRPOSpec(MinibatchSpec):
    """Trust region policy optimisation (Schulman et al., 2015)."""

    implementation: ClassVar[str] = "levelfleet.algorithms.trpo.agent:TRPO"
    presets: ClassVar[Presets] = {
        "procgen": _TRPO | {"envs": 64, "gamma": 0.999, "learning_rate": 5e-4},
        "atari": _TRPO | {"reward": "sign", "learning_rate": 2.5e-4},
        "gym": _TRPO | {"epochs": 5},
        "expert": ONE_LEVEL,
    }
    needs: ClassVar[Needs] = {
        "network.critic": ("separate", "fitting the value must not move the policy"),
        "network.dropout": (0, "the trust region is measured without it"),
        "precision": ("float32", "its curvature is taken from small differences"),
    }
    refuses: ClassVar[dict[str, str]] = dict.fromkeys(
        PARTS, "a part's own steps would move the policy out of its trust region"
    )
    never_uses: ClassVar[dict[str, str]] = OWN_OPTIMISER

    max_kl: Positive = 0.01
    damping: NonNegative = 0.1
    iterations: Annotated[Whole, Field(ge=1, le=100)] = 10
    curvature_share: Annotated[Real, Field(gt=0, le=1)] = 0.2
