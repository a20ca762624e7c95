"""The unrolls of one update, merged so that each distinct observation is held once."""

from collections.abc import Sequence

import numpy as np

from levelfleet.unroll import FrameTable, Unroll


class Batch:
    """Arrays are [envs, steps], as in `Unroll`, with observations replaced by numbers.

    `observations` is [envs, steps + 1], and `final_observations` has one entry for each truncated
    step. Equal numbers mean equal stacks.
    """

    def __init__(self, unrolls: Sequence[Unroll]) -> None:
        self._unrolls = unrolls
        self.frames = FrameTable()
        stacks, finals = [], []
        for unroll in unrolls:
            rows = self.frames.add(unroll.arrays["frames"])
            stacks.append(rows[unroll.arrays["stacks"]])
            finals.append(rows[unroll.arrays["final_stacks"]])
        envs, times, depth = np.concatenate(stacks).shape
        every = np.concatenate([*(stack.reshape(-1, depth) for stack in stacks), *finals])
        self.stacks, numbers = np.unique(every, axis=0, return_inverse=True)
        self.observations = numbers[: envs * times].reshape(envs, times)
        self.final_observations = numbers[envs * times :]
        slots = envs // len(unrolls)
        self.envs = np.concatenate([unroll.shard * slots + np.arange(slots) for unroll in unrolls])

    def sample_stacks(self, count: int) -> np.ndarray:
        """Up to `count` distinct observations, spread evenly over the batch."""
        return self.frames.gather(self.stacks[:: -(-len(self.stacks) // count)])

    def __getitem__(self, name: str) -> np.ndarray:
        return np.concatenate([unroll.arrays[name] for unroll in self._unrolls])
