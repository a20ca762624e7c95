"""Methods that are known by a name of their own, and are an agent with a part."""

from typing import Any, ClassVar

from levelfleet.algorithms.daac.spec import DAACSpec
from levelfleet.algorithms.ppo.spec import PPOSpec


def _combine(agent: type[PPOSpec], part: str, summary: str, **options: Any) -> type[PPOSpec]:
    class Combined(agent):  # type: ignore[misc,valid-type]
        __doc__ = summary
        with_parts: ClassVar = {part: options}

    return Combined


_CLIPS = {"window": 10, "clips": 32}

PPO_PSE = _combine(PPOSpec, "pse", "PPO with policy similarity embeddings (Agarwal et al., 2021).")
PPO_RND = _combine(PPOSpec, "rnd", "PPO with random network distillation (Burda et al., 2018).")
PPO_DIAYN = _combine(PPOSpec, "diayn", "PPO that learns diverse skills (Eysenbach et al., 2018).")
PPO_CURL = _combine(PPOSpec, "curl", "PPO with a contrastive loss (Srinivas et al., 2020).")
PPO_BISIMULATION = _combine(PPOSpec, "bisimulation", "PPO with bisimulation (Zhang et al., 2020).")
DRAC = _combine(PPOSpec, "drac", "PPO that ignores augmentations (Raileanu et al., 2020).")
PPO_CTRL = _combine(
    PPOSpec, "clustering", "PPO with cross-trajectory representations (Mazoure et al., 2021).",
    **_CLIPS, predict="next_cluster", iterations=1,
)  # fmt: skip
PPO_GOAL = _combine(
    PPOSpec, "clustering", "PPO whose clips predict the nearest ones.", window=2, predict="nearest"
)
PPG_CLUSTER = _combine(DAACSpec, "clustering", "DAAC with clustered frames.")
PPG_SSL = _combine(
    DAACSpec, "clustering", "DAAC with clustered clips.",
    **_CLIPS, mixing="convolution", weight={"start": 0.1, "end": 0},
)  # fmt: skip
