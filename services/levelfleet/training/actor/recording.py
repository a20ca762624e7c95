"""A shard's rollout as it grows, step by step."""

from collections.abc import Callable

import numpy as np

from levelfleet.core.actions import action_dtype
from levelfleet.core.formats.tensors import Arrays
from levelfleet.core.unroll import UnrollLayout
from levelfleet.envs.base import Step
from levelfleet.policies.inference import Inputs

Allocate = Callable[[tuple[int, ...], str], np.ndarray]
"""As `np.empty`."""
_BLANK = 0
_KEPT = ("rewards", "levels", "life_lost", "truncated", "returns", "lengths", "completed")


class UnrollBuilder:
    """Each frame is copied once, to where the learner will read it.

    First comes a blank frame, then each slot's frames side by side, and then the last frames of
    truncated episodes. Most of the room for those is never touched, and so takes no memory.
    """

    def __init__(self, layout: UnrollLayout, start: Inputs, allocate: Allocate | None) -> None:
        """Without `allocate`, it keeps no frames."""
        self._layout, self._first, self._memories = layout, [start.first], [start.memory]
        self._choices: list[Arrays] = []
        self._columns: dict[str, list[np.ndarray]] = {name: [] for name in _KEPT}
        self._infos: list[np.ndarray] = []
        self._reported: set[int] = set()
        self._final_rows = np.zeros((layout.slots, layout.steps), np.int32)
        self._by_slot: np.ndarray | None = None
        shape, dtype = layout.spaces.packed_shape, layout.spaces.frame_dtype
        if not allocate:
            self._frames, self._used = np.zeros((1, *shape), dtype), 1
            return
        self._used = 1 + layout.slots * (layout.frame_stack + layout.steps)
        self._frames = allocate((self._used + layout.slots * layout.steps, *shape), dtype)
        self._by_slot = self._frames[1 : self._used].reshape(layout.slots, -1, *shape)
        self._frames[_BLANK], self._by_slot[:, : layout.frame_stack] = 0, start.observation

    def room(self) -> np.ndarray | None:
        """Where the env should put its next frames. The last are its own, as they outlive this."""
        time = len(self._choices)
        if self._by_slot is None or time + 1 == self._layout.steps:
            return None
        return self._by_slot[:, self._layout.frame_stack + time]

    def add(self, choice: Arrays, step: Step, next_frames: np.ndarray, memory: np.ndarray) -> None:
        time = len(self._choices)
        self._choices.append(choice)
        self._memories.append(memory)
        self._first.append(step.ended)
        for name, column in self._columns.items():
            column.append(getattr(step, name))
        if step.reported_levels is not None:
            self._reported.update(step.reported_levels.tolist())
        if step.info is not None:
            self._infos.append(step.info)
        if self._by_slot is None:
            return
        if time + 1 == self._layout.steps:
            self._by_slot[:, -1] = next_frames
        is_kept = step.ended if self._layout.has_endings else step.truncated
        if count := np.count_nonzero(is_kept):
            rows = np.arange(self._used, self._used + count)
            self._frames[rows] = step.last_frames[is_kept]
            self._final_rows[is_kept, time], self._used = rows, self._used + count

    def arrays(self) -> Arrays:
        layout, first = self._layout, _by_slot(self._first)
        arrays = dict.fromkeys(("log_probs", "values"), np.zeros(first[:, 1:].shape, np.float32))
        arrays |= {name: _by_slot([c[name] for c in self._choices]) for name in self._choices[0]}
        arrays |= {name: _by_slot(column) for name, column in self._columns.items()}
        arrays["actions"] = arrays["actions"].astype(action_dtype(layout.spaces))
        ended, cut = first[:, 1:], arrays["truncated"]
        arrays["episode_levels"] = arrays["levels"][ended]
        for name in ("returns", "lengths", "completed"):
            arrays[f"episode_{name}"] = arrays.pop(name)[ended]
        if self._infos:
            info = _by_slot(self._infos).astype(np.float32)
            arrays |= {"info": np.where(np.isfinite(info), info, 0), "has_info": np.isfinite(info)}
        if reported := sorted(level for level in self._reported if level >= 0):
            arrays["reported_levels"] = np.array(reported, np.int32)
        if layout.memory:
            memories = _by_slot(self._memories)[..., : layout.memory]
            arrays["memory"], arrays["last_memory"] = memories[:, 0].copy(), memories[:, -1].copy()
            arrays["final_memory"] = memories[:, 1:][cut]
        stacks = self._stacks(first)
        lasts = {"final_stacks": cut} | (
            {"terminal_stacks": ended & ~cut} if layout.has_endings else {}
        )
        for name, steps in lasts.items():
            arrays[name] = np.column_stack([stacks[:, :-1, 1:][steps], self._final_rows[steps]])
        return arrays | {"first": first, "frames": self._frames[: self._used], "stacks": stacks}

    def _stacks(self, first: np.ndarray) -> np.ndarray:
        """The rows of each observation. What came before its episode is blank."""
        slots, times, depth = *first.shape, self._layout.frame_stack
        places = np.arange(times)[:, None] + np.arange(depth)
        rows = 1 + np.arange(slots)[:, None, None] * (times + depth - 1) + places
        begins = np.maximum.accumulate(first * places[:, -1], axis=1)
        is_kept = (places >= begins[..., None]) & (self._by_slot is not None)
        return np.where(is_kept, rows, _BLANK).astype(np.int32)


def _by_slot(steps: list[np.ndarray]) -> np.ndarray:
    return np.ascontiguousarray(np.array(steps).swapaxes(0, 1))
