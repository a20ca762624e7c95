"""Methods that are known by a name of their own, and are an agent with a part."""

from typing import ClassVar

from levelfleet.algorithms.daac.spec import DAACSpec
from levelfleet.algorithms.ppo.spec import PPOSpec

_CLIPS = {"window": 10, "clips": 32}
_FADING = {"start": 0.1, "end": 0}


class PPOWithPSE(PPOSpec):
    """PPO with policy similarity embeddings (Agarwal et al., 2021)."""

    with_parts: ClassVar = {"pse": {}}


class PPOWithRND(PPOSpec):
    """PPO with random network distillation (Burda et al., 2018)."""

    with_parts: ClassVar = {"rnd": {}}


class PPOWithDIAYN(PPOSpec):
    """PPO that learns diverse skills (Eysenbach et al., 2018)."""

    with_parts: ClassVar = {"diayn": {}}


class PPOWithCURL(PPOSpec):
    """PPO with a contrastive loss on crops of frames (Srinivas et al., 2020)."""

    with_parts: ClassVar = {"curl": {}}


class PPOWithBisimulation(PPOSpec):
    """PPO with a bisimulation loss (Zhang et al., 2020)."""

    with_parts: ClassVar = {"bisimulation": {}}


class PPOWithDrAC(PPOSpec):
    """PPO that learns to ignore augmentations (Raileanu et al., 2020)."""

    with_parts: ClassVar = {"drac": {}}


class PPOWithCTRL(PPOSpec):
    """PPO with cross-trajectory representation learning (Mazoure et al., 2021)."""

    with_parts: ClassVar = {"clustering": _CLIPS | {"predict": "next_cluster", "iterations": 1}}


class PPOWithNearestClips(PPOSpec):
    """PPO with clustered clips of two steps, which predict the nearest ones."""

    with_parts: ClassVar = {"clustering": {"window": 2, "predict": "nearest"}}


class DAACWithFrameClusters(DAACSpec):
    """DAAC with clustered frames."""

    with_parts: ClassVar = {"clustering": {}}


class DAACWithClipClusters(DAACSpec):
    """DAAC with clustered clips."""

    with_parts: ClassVar = {"clustering": _CLIPS | {"mixing": "convolution", "weight": _FADING}}
