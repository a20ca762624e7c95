"""Replays as RLlib's offline data: Parquet, with a row for each step."""

from typing import BinaryIO

import numpy as np
import pyarrow
import pyarrow.parquet

from levelfleet.core.errors import BadInput
from levelfleet.envs.replays import Replays, Trajectory
from levelfleet.spec.envs import EnvSpec

_ROWS_PER_GROUP = 1024


def episodes_of(replays: Replays, level: int | None) -> list[int]:
    wanted = [i for i, played in enumerate(replays.episodes) if level in (None, played.level)]
    if not wanted:
        raise BadInput(f"there is no replay of level {level}")
    return wanted


def write_offline_data(replays: Replays, env: EnvSpec, level: int | None, file: BinaryIO) -> None:
    tables = (
        _table(trajectory, env, start)
        for trajectory in map(replays.__getitem__, episodes_of(replays, level))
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
        "obs": observations_at(trajectory, env, steps),
        "new_obs": observations_at(trajectory, env, steps + 1),
        "actions": actions.astype(np.float32 if actions.dtype.kind == "f" else np.int64),
        "rewards": trajectory.rewards[steps],
        "terminateds": (steps == last) & (not trajectory.truncated),
        "truncateds": (steps == last) & trajectory.truncated,
        "eps_id": np.full(len(steps), f"{trajectory.level}-{trajectory.episode}"),
        "t": steps,
        "level": np.full(len(steps), trajectory.level),
    }
    if (masks := masks_at(trajectory, steps)) is not None:
        columns["action_mask"] = masks
    tensors = pyarrow.FixedShapeTensorArray.from_numpy_ndarray
    return pyarrow.table({name: tensors(v) if v.ndim > 1 else v for name, v in columns.items()})


def observations_at(trajectory: Trajectory, env: EnvSpec, steps: np.ndarray) -> np.ndarray:
    """As `gymnasium_env` gives them. There is one more than there are actions."""
    frames, last = trajectory.frames, trajectory.last_frame
    if not env.gives_stacks:
        return _at(frames, last, steps)
    rows = steps[:, None] + np.arange(1 - env.frame_stack, 1)
    return _at(frames, last, rows.clip(min=0))[..., 0] * (rows >= 0)[..., None, None]


def masks_at(trajectory: Trajectory, steps: np.ndarray) -> np.ndarray | None:
    masks = trajectory.action_masks
    return None if masks is None else _at(masks, trajectory.last_action_mask, steps).astype(np.int8)


def _at(values: np.ndarray, last: np.ndarray | None, steps: np.ndarray) -> np.ndarray:
    """Where a replay holds nothing after its last action, the step before stands in."""
    found = values.take(steps, axis=0, mode="clip")
    if last is not None:
        found[steps == len(values)] = last
    return found
