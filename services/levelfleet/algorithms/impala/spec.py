"""Options and presets of IMPALA."""

from typing import Annotated, ClassVar

from levelfleet.spec.agents import (
    ONE_LEVEL,
    AsyncSpec,
    Presets,
)
from levelfleet.spec.values import (
    Positive,
    one_of,
)

ASYNC_SHAPE = {"envs": 64, "batch_envs": 32, "rollout": 32}

_IMPALA_ADAM = ASYNC_SHAPE | {
    "optimizer": "adam", "learning_rate": 5e-4, "entropy": 0.01, "gamma": 0.99,
    "max_grad_norm": 40.0, "reward": "normalize",
}  # fmt: skip


class ImpalaSpec(AsyncSpec):
    """An asynchronous actor-critic with V-trace (Espeholt et al., 2018)."""

    implementation: ClassVar[str] = "levelfleet.algorithms.impala.agent:Impala"
    presets: ClassVar[Presets] = {
        "procgen": _IMPALA_ADAM,
        "atari": _IMPALA_ADAM | {
            "rollout": 100, "optimizer": "rmsprop", "learning_rate": {"start": 4.8e-4, "end": 0},
            "entropy": 2.5e-4, "reward": "clip",
        },
        "gym": _IMPALA_ADAM | {"envs": 16, "batch_envs": 8, "learning_rate": 1e-3},
        "expert": ONE_LEVEL | {"rollout": 32, "batch_envs": 16},
    }  # fmt: skip

    refuses: ClassVar[dict[str, str]] = {
        "diayn": "it weighs standardised advantages, and V-trace's are not known beforehand"
    }

    optimizer: Annotated[str, one_of("adam", "rmsprop")]
    rho_limit: Positive = 1.0
    trace_limit: Positive = 1.0
