"""Trajectories from outside the rollouts, laid out so that the engine can encode them."""

import json
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from levelfleet.algorithms.batch import Frames
from levelfleet.core.layout import INPUTS_INDEX, inputs_folder
from levelfleet.envs.replays import Trajectory


class Demonstrations:
    """Steps are numbered through all the trajectories, and `stacks` has a row for each."""

    def __init__(self, trajectories: Iterable[Trajectory], frame_stack: int) -> None:
        self.spans: list[np.ndarray] = []
        """The steps of each trajectory, in order of time."""
        blocks, stacks, choices, steps = [], [], [], 0
        blank, count = np.zeros(frame_stack - 1, np.int64), 1
        for trajectory in trajectories:
            blocks.append(trajectory.frames)
            rows = np.concatenate([blank, np.arange(count, count := count + len(blocks[-1]))])
            stacks.append(np.lib.stride_tricks.sliding_window_view(rows, frame_stack))
            choices.append(trajectory.choices)
            self.spans.append(np.arange(steps, steps := steps + len(trajectory.choices)))
        self.frames = Frames([np.zeros_like(blocks[0][:1]), *blocks])
        self.stacks, self.choices = np.concatenate(stacks), np.concatenate(choices)

    def stacks_of(self, observations: np.ndarray) -> np.ndarray:
        return self.frames.gather(self.stacks[observations])


def input_paths(job_id: str, read: Callable[[str], bytes]) -> Iterator[str]:
    folder = inputs_folder(job_id)
    return (f"{folder}/{name}" for name in json.loads(read(f"{folder}/{INPUTS_INDEX}")))
