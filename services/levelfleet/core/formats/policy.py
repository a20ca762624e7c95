"""The containers of policies and checkpoints, which the coordinator opens without torch."""

from typing import Any

import numpy as np

from levelfleet.core.formats.tensors import TensorFormat, under
from levelfleet.core.levels import LevelSet

_ARCHIVE = "code.zip"


class _PolicyFormat(TensorFormat):
    """The bytes of `header["code"]["archive"]` are stored as an array, and are no weights."""

    def dumps(self, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> bytes:
        if code := dict(header.get("code", {})):
            arrays = arrays | {_ARCHIVE: np.frombuffer(code.pop("archive"), np.uint8)}
            header = header | {"code": code}
        return super().dumps(header, arrays)

    def loads(self, data: bytes) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        header, arrays = super().loads(data)
        if _ARCHIVE in arrays and isinstance(header.get("code"), dict):
            header["code"]["archive"] = arrays.pop(_ARCHIVE).tobytes()
        return header, arrays


POLICY_FORMAT = _PolicyFormat("policy", 1)
CHECKPOINT_FORMAT = TensorFormat("checkpoint", 1)
EXPERIENCE_FORMAT = TensorFormat("experience", 1)
SEARCH_FORMAT = TensorFormat("search checkpoint", 1)


def policy_weights(agent: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """From an agent's state. They are those that act, unless the agent keeps others."""
    return under("policy", agent) or under("network", agent)


def levels_trained_on(header: dict[str, Any]) -> dict[str, LevelSet]:
    """By game. An expert's file lists none, as it was trained on its env's one level."""
    written = header.get("trained_levels") or {header["env"]["id"]: header["env"]["levels"]}
    return {game: LevelSet.parse(levels) for game, levels in written.items()}
