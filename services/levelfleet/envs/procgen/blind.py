"""Procgen without its pictures, for search."""

import ctypes

from levelfleet.envs.procgen.batch import MAX_STATE_BYTES, Games
from levelfleet.envs.procgen.library import blind_library
from levelfleet.envs.procgen.spec import ProcgenSpec


class BlindGames(Games):
    """They play as the real ones do. `get_state` gives bare states, and `set_state` takes whole
    ones; see `state.py`."""

    def __init__(self, spec: ProcgenSpec, level: int, slots: int) -> None:
        super().__init__(spec, level, slots)
        self._room = ctypes.create_string_buffer(MAX_STATE_BYTES)

    def _load(self, game: str) -> ctypes.CDLL:
        return blind_library()

    def get_state(self, slot: int) -> bytes:
        length = self._library.get_state(self._handle, slot, self._room, MAX_STATE_BYTES)
        return ctypes.string_at(self._room, length)
