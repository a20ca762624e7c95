"""The containers of policies and checkpoints, which the coordinator opens without torch."""

from typing import Any

from levelfleet.levels.sets import LevelSet
from levelfleet.tensor_files import TensorFormat

POLICY_FORMAT = TensorFormat("policy", 1)
CHECKPOINT_FORMAT = TensorFormat("checkpoint", 1)


def levels_trained_on(header: dict[str, Any]) -> dict[str, LevelSet]:
    """By game. A file that does not list them was trained on its env's levels alone."""
    written = header.get("trained_levels") or {header["env"]["id"]: header["env"]["levels"]}
    return {game: LevelSet.parse(levels) for game, levels in written.items()}
