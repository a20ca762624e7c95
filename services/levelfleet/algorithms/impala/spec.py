from typing import Annotated, ClassVar

from levelfleet.spec.agents import ONE_LEVEL, AgentSpec, AsyncSpec
from levelfleet.spec.own_parts import ESTIMATES
from levelfleet.spec.values import Positive, one_of

_IMPALA_ADAM = {
    "envs": 64, "batch_envs": 32, "rollout": 32, "optimizer": "adam", "learning_rate": 5e-4,
    "entropy": 0.01, "gamma": 0.99, "max_grad_norm": 40.0, "reward": "normalize",
}  # fmt: skip


class ImpalaSpec(AsyncSpec, AgentSpec):
    """An asynchronous actor-critic with V-trace (Espeholt et al., 2018)."""

    implementation = "levelfleet.algorithms.impala.agent:Impala"
    presets: ClassVar = {
        "procgen": _IMPALA_ADAM,
        "atari": _IMPALA_ADAM | {
            "rollout": 20, "optimizer": "rmsprop", "rmsprop_epsilon": 0.01,
            "learning_rate": {"start": 6e-4, "end": 0}, "reward": "clip",
        },
        "gym": _IMPALA_ADAM | {"envs": 16, "batch_envs": 8, "learning_rate": 1e-3},
        "expert": ONE_LEVEL | {"rollout": 32, "batch_envs": 16},
    }  # fmt: skip
    fixed = ("optimizer",)
    refuses: ClassVar = {
        "diayn": "it weighs standardised advantages, and V-trace's are not known beforehand"
    }
    lacks = dict.fromkeys(ESTIMATES, "V-trace's are not known beforehand")

    optimizer: Annotated[str, one_of("adam", "rmsprop")]
    """Adam, or RMSProp as torch has it."""
    rmsprop_epsilon: Positive = 0.1
    """What RMSProp adds outside the root."""
    rho_limit: Positive = 1.0
    """V-trace's rho-bar: the most that a step's own error is weighted by."""
    trace_limit: Positive = 1.0
    """V-trace's c-bar: the most that later errors are weighted by as they are passed back."""

    @property
    def unused(self) -> dict[str, str]:
        is_adam = self.optimizer == "adam"
        return super().unused | ({"rmsprop_epsilon": "its optimizer is adam"} if is_adam else {})
