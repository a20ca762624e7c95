from typing import Any, ClassVar

from levelfleet.spec.agents import MinibatchSpec
from levelfleet.spec.networks import Heads
from levelfleet.spec.schedules import Schedule
from levelfleet.spec.values import Fraction

_ATARI = {
    "envs": 128, "rollout": 32, "epochs": 2, "minibatches": 32, "learning_rate": 2.5e-4,
    "entropy": 0, "gamma": 0.99, "max_grad_norm": 10.0, "reward": "sign",
    "epsilon": {"start": 1, "end": 0.001, "over": 0.1},
}  # fmt: skip
_NO_CHANCES = "its outputs are values, and not probabilities"


class PQNSpec(MinibatchSpec):
    """Q-learning on fresh rollouts, with no replay or target network (Gallici et al., 2024)."""

    implementation = "levelfleet.algorithms.pqn.agent:PQN"
    policy = "levelfleet.policies.q_learning:QPolicy"
    presets: ClassVar = {
        "procgen": _ATARI | {"reward": "normalize"},
        "atari": _ATARI,
        "gym": _ATARI | {
            "envs": 16, "epochs": 4, "minibatches": 4, "learning_rate": {"start": 2e-3, "end": 0},
            "reward": "raw", "reward_scale": 0.1, "gae_lambda": 0.95,
            "epsilon": {"start": 1, "end": 0.02, "over": 0.2},
        },
    }  # fmt: skip
    needs: ClassVar = {"network.core": (None, "its policy has no memory")}
    refuses: ClassVar = {
        "bonuses": "a bonus is added to advantages, which it does not use",
        **dict.fromkeys(("bc", "drac"), _NO_CHANCES),
    }
    takes_own = ("bonuses",)
    lacks = dict.fromkeys(("log_probs", "entropy"), _NO_CHANCES)
    never_uses: ClassVar = {
        "entropy": "it explores by epsilon",
        "value_coef": "the error of Q is its whole loss",
    }
    columns: ClassVar = {"choices": "int32", "choice_values": "float32"}
    is_discrete_only = True

    epsilon: Schedule
    """The chance of a random action."""
    gae_lambda: Fraction = 0.65
    """The λ of Q(λ): 0 trusts the next step's best value, and 1 the rewards that followed."""

    @property
    def heads(self) -> Heads:
        return Heads(is_greedy=True)

    def network_preset(self, family: str) -> dict[str, Any]:
        return {"layer_norm": True}
