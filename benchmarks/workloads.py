"""The workloads of the speed benchmark, and how a rate is taken from a run of one."""

from dataclasses import dataclass
from typing import Any

Marks = list[tuple[float, int]]
"""The times at which updates ended, each with the steps trained by then."""


@dataclass(frozen=True)
class Workload:
    family: str
    game: str
    network: str
    synchronous: bool
    targets: tuple[float, float]
    """Over the fastest peer, in float32 and with `precision: auto`."""
    rollout: int
    epochs: int
    batch: int
    minibatch: int
    envs: int = 64

    @property
    def name(self) -> str:
        return f"{'sync' if self.synchronous else 'async'}, {self.game}, {self.network}"

    @property
    def peers(self) -> tuple[str, ...]:
        return ("stable_baselines3" if self.synchronous else "sample_factory", "rllib")

    def spec(self, precision: str) -> dict[str, Any]:
        algorithm = {"envs": self.envs, "rollout": self.rollout, "epochs": self.epochs}
        algorithm |= {"minibatches": self.batch // self.minibatch}
        if not self.synchronous:
            algorithm |= {"name": "appo", "batch_envs": self.batch // self.rollout}
        return {
            "env": f"{self.family}/{self.game}",
            "algorithm": algorithm,
            "network": self.network,
            "precision": precision,
            "resources": {"device": "cpu", "shard_size": 32},
        }

    def rate(self, marks: Marks) -> float | None:
        """Steps a second after warm-up, once there are enough marks to say.

        A synchronous run warms up for one update. An asynchronous one takes four, so that what its
        queues gathered while the learner started is not counted as speed.
        """
        warm_up, seconds = (1, 12) if self.synchronous else (4, 15)
        counted = marks[warm_up - 1 :]
        if len(counted) < 2 or counted[-1][0] - counted[0][0] < seconds:
            return None
        return (counted[-1][1] - counted[0][1]) / (counted[-1][0] - counted[0][0])


_SYNC: dict[str, Any] = {"rollout": 256, "epochs": 3, "batch": 16_384, "minibatch": 2048}
# With the same work for each step, an update of the peers takes half a minute, and not four.
_SHORT_SYNC = _SYNC | {"rollout": 32, "batch": 2048}
_ASYNC: dict[str, Any] = {"rollout": 32, "epochs": 1, "batch": 1024, "minibatch": 1024}
WORKLOADS = (
    Workload("procgen", "starpilot", "nature", True, (2, 3), **_SYNC),
    Workload("procgen", "starpilot", "impala", True, (3, 4.5), **_SHORT_SYNC),
    Workload("procgen", "maze", "nature", True, (3, 4), **_SYNC),
    Workload("procgen", "starpilot", "nature", False, (1.5, 2), **_ASYNC),
    Workload("atari", "pong", "nature", False, (1.3, 1.6), **_ASYNC),
)
