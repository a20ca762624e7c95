"""Trajectories from outside the rollouts, laid out so that the engine can encode them."""

import json
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from levelfleet.algorithms.batch import Frames
from levelfleet.algorithms.engine import Engine
from levelfleet.algorithms.steps import Steps
from levelfleet.core.layout import INPUTS_INDEX, inputs_folder
from levelfleet.core.masks import pack
from levelfleet.envs.replays import Trajectory


class Demonstrations:
    """Steps are numbered through all the trajectories, and `stacks` has a row for each."""

    def __init__(
        self, trajectories: Iterable[Trajectory], frame_stack: int, mask_size: int = 0
    ) -> None:
        """Given a `mask_size`, episodes that were played without masks allow every action."""
        self.spans: list[np.ndarray] = []
        """The steps of each trajectory, in order of time."""
        blocks, stacks, choices, columns, steps = [], [], [], [], 0
        blank, count = np.zeros(frame_stack - 1, np.int64), 1
        for trajectory in trajectories:
            masks = trajectory.action_masks
            if masks is None and mask_size:
                masks = np.ones((len(trajectory.frames), mask_size), bool)
            blocks.append(pack(trajectory.frames, masks))
            rows = np.concatenate([blank, np.arange(count, count := count + len(blocks[-1]))])
            stacks.append(np.lib.stride_tricks.sliding_window_view(rows, frame_stack))
            choices.append(trajectory.choices)
            columns.append(_columns(trajectory))
            self.spans.append(np.arange(steps, steps := steps + len(trajectory.choices)))
        self.frames = Frames([np.zeros_like(blocks[0][:1]), *blocks])
        self.stacks, self.choices = np.concatenate(stacks), np.concatenate(choices)
        self._columns = {n: np.concatenate([each[n] for each in columns]) for n in columns[0]}

    def stacks_of(self, observations: np.ndarray) -> np.ndarray:
        return self.frames.gather(self.stacks[observations])

    def take(self, steps: np.ndarray, engine: Engine) -> Steps:
        """No frame is recorded after an episode's last step."""
        columns = {name: engine.tensor(each[steps]) for name, each in self._columns.items()}
        return Steps(steps, steps + ~self._columns["dones"][steps], columns, source=self)


def _columns(trajectory: Trajectory) -> dict[str, np.ndarray]:
    dones = np.arange(count := len(trajectory.actions)) == count - 1
    return {
        "actions": trajectory.actions,
        "rewards": trajectory.rewards.astype(np.float32),
        "levels": np.full(count, trajectory.level),
        "dones": dones,
        "terminated": dones & (not trajectory.truncated),
    }


def input_paths(job_id: str, read: Callable[[str], bytes]) -> Iterator[str]:
    folder = inputs_folder(job_id)
    return (f"{folder}/{name}" for name in json.loads(read(f"{folder}/{INPUTS_INDEX}")))
