"""A batch of Procgen games, through the C interface. gym3 would copy each frame once more."""

import ctypes
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np

from levelfleet.envs.procgen.games import SPACES
from levelfleet.envs.procgen.library import library_for, make_handle
from levelfleet.envs.procgen.spec import ProcgenSpec

MAX_STATE_BYTES = 2**20

_PICTURE_SHAPE = (512, 512, 3)
_MODES = {"easy": 0, "hard": 1, "extreme": 2, "memory": 10}
_VISUAL_OPTIONS = {
    "center_agent", "use_backgrounds", "use_monochrome_assets", "use_generated_assets",
    "restrict_themes", "paint_vel_info",
}  # fmt: skip


def game_options(spec: ProcgenSpec, level: int) -> dict[str, Any]:
    """Those of Procgen's constructor that make every slot play one level."""
    return {name: getattr(spec, name) for name in _VISUAL_OPTIONS} | {
        "env_name": spec.game,
        # Exploration is hard mode on a fixed level, which the spec has already filled in.
        "distribution_mode": "hard" if spec.mode == "exploration" else spec.mode,
        "start_level": int(level),
        "num_levels": 1,
        "rand_seed": 0,
    }


class Games:
    """Procgen reads and writes the arrays in place. Touch none between `act` and `wait`.

    With `threads`, `act` returns at once. Without, it takes the step itself.
    """

    def __init__(
        self, spec: ProcgenSpec, level: int, slots: int = 1, threads: int = 0, renders: bool = False
    ) -> None:
        self.actions = np.zeros(slots, np.int32)
        self.frames = np.empty((slots, *SPACES.frame_shape), np.uint8)
        self.rewards = np.zeros(slots, np.float32)
        self.ended, self.completed = np.zeros(slots, bool), np.zeros(slots, bool)
        self.pictures = np.empty((slots if renders else 0, *_PICTURE_SHAPE), np.uint8)
        """As people see the game, if `renders`."""

        options = game_options(spec, level)
        options["distribution_mode"] = _MODES[options["distribution_mode"]]
        options |= {"num_actions": SPACES.actions, "num_threads": threads, "render_human": renders}
        self._library = library = self._load(spec.game)
        with _batch_threads() if threads else nullcontext():
            self._handle = handle = make_handle(library, slots, **options)
        info = np.zeros(slots, np.int32), self.completed, np.zeros(slots, np.int32), self.pictures
        tables = [_rows(self.frames), _rows(*info), _rows(self.actions)]
        arrays = tables[0], self.rewards, self.ended, tables[1], tables[2]
        buffers = np.array([array.ctypes.data for array in arrays], np.uintp)
        # The arrays must outlive the threads that write to them.
        kept = self.frames, self.actions, info, arrays
        self._free = weakref.finalize(self, _free, library, handle, kept)
        self._free.atexit = False  # another thread may still be playing
        library.libenv_set_buffers(handle, buffers.ctypes.data)
        self.wait()

    def _load(self, game: str) -> ctypes.CDLL:
        return library_for(game)

    def act(self) -> None:
        self._library.libenv_act(self._handle)

    def wait(self) -> None:
        self._library.libenv_observe(self._handle)

    def get_state(self, slot: int) -> bytes:
        room = np.empty(MAX_STATE_BYTES, np.uint8)  # only the pages that are written cost anything
        length = self._library.get_state(self._handle, slot, room.ctypes.data, len(room))
        return room[:length].tobytes()

    def set_state(self, slot: int, state: bytes) -> None:
        """Also draws the slot's frame. Different threads may get and set different slots."""
        self._library.set_state(self._handle, slot, state, len(state))

    def close(self) -> None:
        vars(self).pop("_handle", None)  # so that a later call raises, and does not crash
        self._free()


@contextmanager
def _batch_threads() -> Iterator[None]:
    """Threads started here do not take the core of the one that wakes them, which has to act."""
    before = os.sched_getscheduler(0), os.sched_getparam(0)
    with suppress(OSError):  # some sandboxes have one policy only
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, *before)


def _rows(*arrays: np.ndarray) -> np.ndarray:
    """The address of each row of each array."""
    spans = ((array.ctypes.data, array.strides[0], len(array)) for array in arrays)
    return np.array([at + row * size for at, size, rows in spans for row in range(rows)], np.uintp)


def _free(library: ctypes.CDLL, handle: int, kept: object) -> None:
    library.libenv_close(handle)
