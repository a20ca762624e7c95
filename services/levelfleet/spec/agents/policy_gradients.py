"""Options and presets of the agents that follow a policy gradient."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, model_validator

from levelfleet.spec.agents.base import PARTS, AgentSpec, AsyncSpec, KeptSteps, Needs, Presets, Size
from levelfleet.spec.schedules import Schedule
from levelfleet.spec.values import (
    FieldProblem,
    Fraction,
    NonNegative,
    Positive,
    Real,
    Whole,
    flag,
    one_of,
)

PPO_PROCGEN = {
    "envs": 64, "rollout": 256, "epochs": 3, "minibatches": 8, "learning_rate": 5e-4,
    "entropy": 0.01, "gamma": 0.999, "clip_range": 0.2, "max_grad_norm": 0.5, "reward": "normalize",
}  # fmt: skip
# Tuned on maze, where the reward is rare: a raw reward stays small until it is found, and novelty
# leads there. The short horizon makes dawdling cost something, so the greedy policy does not loop.
_ONE_LEVEL = {
    "envs": 16, "rollout": 64, "learning_rate": 5e-4, "gamma": 0.95, "novelty": 0.1,
    "reward": "raw", "reward_scale": 0.1,
}  # fmt: skip


class MinibatchSpec(AgentSpec):
    epochs: Size
    minibatches: Size
    gae_lambda: Fraction = 0.95

    @model_validator(mode="after")
    def _check_minibatches(self) -> "MinibatchSpec":
        if 2 * self.minibatches > self.steps_per_update:
            raise FieldProblem(
                "minibatches",
                f"an update of {self.steps_per_update} steps cannot fill {self.minibatches} "
                "minibatches with two steps each; lower it, or raise envs or rollout",
            )
        return self


def _off_as_zero(value: Any) -> Any:
    return 0 if flag(value) is False else value


class PPOSpec(MinibatchSpec):
    """Proximal policy optimisation (Schulman et al., 2017)."""

    implementation: ClassVar[str] = "levelfleet.algorithms.ppo:PPO"
    presets: ClassVar[Presets] = {
        "procgen": PPO_PROCGEN,
        "atari": PPO_PROCGEN | {
            "envs": 8, "rollout": 128, "epochs": 4, "minibatches": 4, "gamma": 0.99,
            "learning_rate": {"start": 2.5e-4, "end": 0}, "clip_range": 0.1, "reward": "sign",
        },
        "gym": PPO_PROCGEN | {
            "envs": 8, "rollout": 128, "epochs": 4, "minibatches": 4, "gamma": 0.99,
            "learning_rate": {"start": 1e-3, "end": 0},
        },
        "expert": _ONE_LEVEL | {"epochs": 4, "minibatches": 2},
        "continuous": {"epochs": 10, "minibatches": 8, "entropy": 0, "gamma": 0.97},
    }  # fmt: skip

    clip_range: Schedule
    value_clip: Annotated[Schedule | None, BeforeValidator(_off_as_zero)] = None
    """Follows `clip_range` unless given. At 0, values are not clipped."""

    @property
    def clips_values(self) -> bool:
        return not self.value_clip or max(self.value_clip.start, self.value_clip.end) > 0


_ASYNC_SHAPE = {"envs": 64, "batch_envs": 32, "rollout": 32}


class APPOSpec(AsyncSpec, PPOSpec):
    """Asynchronous PPO, as in Sample Factory (Petrenko et al., 2020)."""

    implementation: ClassVar[str] = "levelfleet.algorithms.appo:APPO"
    presets: ClassVar[Presets] = {
        "procgen": PPO_PROCGEN | {
            "batch_envs": 32, "minibatches": 8, "learning_rate": {"start": 5e-4, "end": 1e-4},
        },
        "atari": _ASYNC_SHAPE | {
            "epochs": 1, "minibatches": 1, "learning_rate": 1e-4, "entropy": 0.003, "gamma": 0.99,
            "clip_range": 0.1, "value_clip": 1.0, "max_grad_norm": 4.0, "reward": "normalize",
        },
        "gym": PPOSpec.presets["gym"] | {"envs": 16, "batch_envs": 8, "rollout": 64},
        "expert": PPOSpec.presets["expert"] | {"batch_envs": 16},
        "continuous": PPOSpec.presets["continuous"],
    }  # fmt: skip


_IMPALA_ADAM = _ASYNC_SHAPE | {
    "optimizer": "adam", "learning_rate": 5e-4, "entropy": 0.01, "gamma": 0.99,
    "max_grad_norm": 40.0, "reward": "normalize",
}  # fmt: skip


class ImpalaSpec(AsyncSpec):
    """An asynchronous actor-critic with V-trace (Espeholt et al., 2018)."""

    implementation: ClassVar[str] = "levelfleet.algorithms.impala:Impala"
    presets: ClassVar[Presets] = {
        "procgen": _IMPALA_ADAM,
        "atari": _IMPALA_ADAM | {
            "rollout": 100, "optimizer": "rmsprop", "learning_rate": {"start": 4.8e-4, "end": 0},
            "entropy": 2.5e-4, "reward": "clip",
        },
        "gym": _IMPALA_ADAM | {"envs": 16, "batch_envs": 8, "learning_rate": 1e-3},
        "expert": _ONE_LEVEL | {"rollout": 32, "batch_envs": 16},
    }  # fmt: skip

    refuses: ClassVar[dict[str, str]] = {
        "diayn": "it weighs standardised advantages, and V-trace's are not known beforehand"
    }

    optimizer: Annotated[str, one_of("adam", "rmsprop")]
    rho_limit: Positive = 1.0
    trace_limit: Positive = 1.0


_A2C = {
    "envs": 16, "rollout": 5, "learning_rate": {"start": 7e-4, "end": 0}, "entropy": 0.01,
    "gamma": 0.99, "max_grad_norm": 0.5, "reward": "normalize",
}  # fmt: skip


class A2CSpec(AgentSpec):
    """Synchronous advantage actor-critic (Mnih et al., 2016)."""

    implementation: ClassVar[str] = "levelfleet.algorithms.a2c:A2C"
    presets: ClassVar[Presets] = {
        "procgen": _A2C | {"envs": 64},
        "atari": _A2C | {"reward": "sign"},
        "gym": _A2C | {"entropy": 0},
        "expert": _ONE_LEVEL | {"rollout": 8},
    }

    gae_lambda: Fraction = 1.0


_TRPO = {
    "envs": 16, "rollout": 128, "learning_rate": 1e-3, "entropy": 0, "gamma": 0.99,
    "max_grad_norm": 5.0, "reward": "normalize", "epochs": 3, "minibatches": 8,
}  # fmt: skip


_OWN_OPTIMISER = {"value_coef": "its critic has an optimiser to itself"}


class TRPOSpec(MinibatchSpec):
    """Trust region policy optimisation (Schulman et al., 2015)."""

    implementation: ClassVar[str] = "levelfleet.algorithms.trpo:TRPO"
    presets: ClassVar[Presets] = {
        "procgen": _TRPO | {"envs": 64, "gamma": 0.999, "learning_rate": 5e-4},
        "atari": _TRPO | {"reward": "sign", "learning_rate": 2.5e-4},
        "gym": _TRPO | {"epochs": 5},
        "expert": _ONE_LEVEL,
    }
    needs: ClassVar[Needs] = {
        "network.critic": ("separate", "fitting the value must not move the policy"),
        "network.dropout": (0, "the trust region is measured without it"),
        "precision": ("float32", "its curvature is taken from small differences"),
    }
    refuses: ClassVar[dict[str, str]] = dict.fromkeys(
        PARTS, "a part's own steps would move the policy out of its trust region"
    )
    never_uses: ClassVar[dict[str, str]] = _OWN_OPTIMISER

    max_kl: Positive = 0.01
    damping: NonNegative = 0.1
    iterations: Annotated[Whole, Field(ge=1, le=100)] = 10
    curvature_share: Annotated[Real, Field(gt=0, le=1)] = 0.2


_OWN_CRITIC: Needs = {"network.critic": ("separate", "its value has a network of its own")}
_ONE_EPOCH = PPOSpec.presets | {f: PPOSpec.presets[f] | {"epochs": 1} for f in ("procgen", "atari")}


class PPGSpec(PPOSpec):
    """Phasic policy gradient (Cobbe et al., 2021)."""

    implementation: ClassVar[str] = "levelfleet.algorithms.ppg:PPG"
    presets: ClassVar[Presets] = _ONE_EPOCH
    needs: ClassVar[Needs] = _OWN_CRITIC
    refuses: ClassVar[dict[str, str]] = {"value_clip": "it does not clip values"}

    value_coef: NonNegative = 1.0
    policy_updates: Size = 32
    aux_epochs: Annotated[Whole, Field(ge=0, le=1000)] = 6
    aux_rollouts: Size = 4
    clone_coef: NonNegative = 1.0

    def kept_steps(self, frame_stack: int) -> KeptSteps:
        return KeptSteps("policy_updates", self.policy_updates * self.steps_per_update)


class DAACSpec(PPOSpec):
    """Decoupled advantage actor-critic (Raileanu and Fergus, 2021)."""

    implementation: ClassVar[str] = "levelfleet.algorithms.daac:DAAC"
    presets: ClassVar[Presets] = _ONE_EPOCH
    needs: ClassVar[Needs] = _OWN_CRITIC
    refuses: ClassVar[dict[str, str]] = {"drac": "parts do not reach its value network"}
    never_uses: ClassVar[dict[str, str]] = _OWN_OPTIMISER

    value_epochs: Size = 9
    value_every: Size = 1
    advantage_coef: NonNegative = 0.25
