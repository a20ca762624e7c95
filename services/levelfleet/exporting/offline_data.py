"""Replays as RLlib's offline data: Parquet, with a row for each step."""

from typing import BinaryIO

import numpy as np
import pyarrow
import pyarrow.parquet

from levelfleet.core.errors import BadInput
from levelfleet.envs.replays import Replays, Trajectory
from levelfleet.spec.envs import EnvSpec

_ROWS_PER_GROUP = 1024


def write_offline_data(replays: Replays, env: EnvSpec, level: int | None, file: BinaryIO) -> None:
    wanted = [i for i, played in enumerate(replays.episodes) if level in (None, played.level)]
    if not wanted:
        raise BadInput(f"there is no replay of level {level}")
    tables = (
        _table(trajectory, env, start)
        for trajectory in map(replays.__getitem__, wanted)
        for start in range(0, len(trajectory.actions), _ROWS_PER_GROUP)
    )
    first = next(tables)
    with pyarrow.parquet.ParquetWriter(file, first.schema, compression="zstd") as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _table(trajectory: Trajectory, env: EnvSpec, start: int) -> pyarrow.Table:
    last = len(trajectory.actions) - 1
    steps = np.arange(start, min(start + _ROWS_PER_GROUP, last + 1))
    actions = trajectory.actions[steps]
    columns = {
        "obs": _observations(trajectory, env, steps),
        # A replay holds no frame after its last action, so the one before stands in.
        "new_obs": _observations(trajectory, env, np.minimum(steps + 1, last)),
        "actions": actions.astype(np.float32 if actions.dtype.kind == "f" else np.int64),
        "rewards": trajectory.rewards[steps],
        "terminateds": (steps == last) & (not trajectory.truncated),
        "truncateds": (steps == last) & trajectory.truncated,
        "eps_id": np.full(len(steps), f"{trajectory.level}-{trajectory.episode}"),
        "t": steps,
        "level": np.full(len(steps), trajectory.level),
    }
    if (masks := trajectory.action_masks) is not None:
        columns["action_mask"] = masks[steps].astype(np.int8)
    tensors = pyarrow.FixedShapeTensorArray.from_numpy_ndarray
    return pyarrow.table({name: tensors(v) if v.ndim > 1 else v for name, v in columns.items()})


def _observations(trajectory: Trajectory, env: EnvSpec, steps: np.ndarray) -> np.ndarray:
    if not env.gives_stacks:
        return trajectory.frames[steps]
    rows = steps[:, None] + np.arange(1 - env.frame_stack, 1)
    return trajectory.frames[rows.clip(min=0), :, :, 0] * (rows >= 0)[..., None, None]
