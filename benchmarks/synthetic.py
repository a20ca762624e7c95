"""Unrolls of noise, for measuring and testing a learner on a machine with no simulator."""

import numpy as np

from levelfleet.core.unroll import Unroll
from levelfleet.training.task import Task


def synthetic_unrolls(task: Task, seed: int = 0) -> list[Unroll]:
    """One update's worth. No frame repeats, and each slot has one episode end at a time limit."""
    layout, rng = task.layout, np.random.default_rng(seed)
    slots, steps, depth = layout.slots, layout.steps, layout.frame_stack
    unrolls = []
    for shard in range(task.spec.algorithm.envs_per_update // slots):
        count = slots * (steps + depth)
        frames = rng.integers(256, size=(count, *layout.spaces.frame_shape), dtype=np.uint8)
        rows = np.arange(count, dtype=np.int32).reshape(slots, -1)
        stacks = np.lib.stride_tricks.sliding_window_view(rows, depth, axis=1).copy()
        first = np.tile(np.arange(steps + 1) == steps // 2 + 1, (slots, 1))
        arrays = {
            "frames": frames,
            "stacks": stacks,
            "first": first,
            "actions": rng.integers(layout.spaces.actions, size=(slots, steps), dtype=np.int32),
            "log_probs": np.full((slots, steps), -np.log(layout.spaces.actions), np.float32),
            "values": rng.normal(0, 0.1, (slots, steps)).astype(np.float32),
            "rewards": (rng.random((slots, steps)) < 0.1).astype(np.float32),
            "levels": np.zeros((slots, steps), np.int32),
            "life_lost": np.zeros((slots, steps), bool),
            "truncated": first[:, 1:],
            "final_stacks": stacks[:, steps // 2],
            "episode_levels": np.zeros(slots, np.int32),
            "episode_returns": np.zeros(slots),
            "episode_lengths": np.full(slots, steps // 2 + 1),
            "episode_completed": np.zeros(slots, bool),
        }
        if layout.memory:
            for name in ("memory", "last_memory", "final_memory"):
                arrays[name] = rng.normal(0, 0.1, (slots, layout.memory)).astype(np.float32)
        like = {"int32": arrays["actions"], "float32": arrays["values"]}
        arrays |= {name: like[dtype] for name, dtype in layout.columns.items()}
        frames.flags.writeable = False  # as an actor's are
        layout.check(arrays)
        unrolls.append(Unroll(shard, 0, 0, arrays))
    return unrolls
