"""A shard's rollout as it grows, step by step."""

import numpy as np

from levelfleet.envs.base import Arrays, Step
from levelfleet.stacking import push
from levelfleet.unroll import FrameTable


class Recording:
    def __init__(self, stacks: np.ndarray, first: np.ndarray, memory: np.ndarray) -> None:
        self._memories = [memory]
        self.frames = FrameTable()
        self._blank = int(self.frames.add(np.zeros_like(stacks[0, :1]))[0])
        rows = self.frames.add(stacks.reshape(-1, *stacks.shape[2:]))
        self.stacks = [rows.reshape(stacks.shape[:2])]
        self.first = [first]
        self._finals: list[np.ndarray] = []
        self._columns: list[Arrays] = []
        self._features: dict[bytes, np.ndarray] = {}
        self._keys: list[bytes] = []
        self._unseen: dict[bytes, int] = {}

    def unseen_stacks(self) -> np.ndarray:
        """Those of the newest observations that the encoder has yet to see in this rollout."""
        self._keys = [stack.tobytes() for stack in self.stacks[-1]]
        self._unseen = {k: slot for slot, k in enumerate(self._keys) if k not in self._features}
        return self.frames.gather(self.stacks[-1][list(self._unseen.values())])

    def features(self, of_unseen: np.ndarray) -> np.ndarray:
        """Those of every newest observation, given those of `unseen_stacks`."""
        self._features.update(zip(self._unseen, of_unseen, strict=True))
        if len(of_unseen) == len(self._keys):
            return of_unseen
        return np.array([self._features[key] for key in self._keys])

    def add(self, choice: Arrays, step: Step, next_frames: np.ndarray, memory: np.ndarray) -> None:
        self._memories.append(memory)
        before = self.stacks[-1]
        final = np.zeros_like(before)
        if (cut := step.truncated).any():
            newest = self.frames.add(step.last_frames[cut])
            final[cut] = push(before[cut], newest, np.zeros(len(newest), bool))
        self._finals.append(final)
        self.stacks.append(push(before, self.frames.add(next_frames), step.ended, self._blank))
        self.first.append(step.ended)
        kept = ("rewards", "levels", "life_lost", "truncated", "returns", "lengths", "completed")
        self._columns.append(choice | {name: getattr(step, name) for name in kept})
        if step.info is not None and step.info.size:
            info = step.info.astype(np.float32)
            present = np.isfinite(info)
            self._columns[-1] |= {"info": np.where(present, info, 0), "has_info": present}

    def arrays(self, with_frames: bool = True) -> Arrays:
        arrays = {
            name: np.stack([column[name] for column in self._columns], axis=1)
            for name in self._columns[0]
        }
        arrays["first"] = np.stack(self.first, axis=1)
        ended = arrays["first"][:, 1:]
        arrays["episode_levels"] = arrays["levels"][ended]
        for name in ("returns", "lengths", "completed"):
            arrays[f"episode_{name}"] = arrays.pop(name)[ended]
        if self._memories[0].size:
            arrays["memory"], arrays["last_memory"] = self._memories[0], self._memories[-1]
            arrays["final_memory"] = np.stack(self._memories[1:], axis=1)[arrays["truncated"]]

        # One slot's frames resemble each other, so side by side they compress many times better.
        stacks = np.stack(self.stacks, axis=1)
        finals = np.stack(self._finals, axis=1)[arrays["truncated"]]
        if not with_frames:
            stacks[:] = finals[:] = self._blank
        used = np.concatenate([stacks.ravel(), finals.ravel()])
        order = used[np.sort(np.unique(used, return_index=True)[1])]
        renumbered = np.zeros(len(self.frames), np.int32)
        renumbered[order] = np.arange(len(order))
        return arrays | {
            "frames": self.frames.gather(order),
            "stacks": renumbered[stacks],
            "final_stacks": renumbered[finals],
        }
