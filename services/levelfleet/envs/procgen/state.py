"""Reads the part of a saved Procgen state that all 16 games have in common.

A state is little-endian words of four bytes, and strings that start with their length:

    version, game's name, 17 words of options, 2 random generators (a word and a string each),
    15 words about the episode (the 4th is the last action), grid size,
    entity count, 31 words for each entity (the agent's come first, starting with x and y),
    19 words about the view and the last action, a third generator, and so on.
"""

import struct
from typing import NamedTuple

_WORD = 4
_ENTITY_WORDS = 31
# Of the 19 words: last move, move, special action, and the three speeds that it asked for.
_ECHOES = (5, 6, 7, 11, 12, 13)
_length = struct.Struct("<i").unpack_from
_count_and_position = struct.Struct("<iff").unpack_from


class Scene(NamedTuple):
    entities: int
    x: float
    y: float
    """The agent's position, in tiles."""


def scene_of(state: bytes) -> Scene:
    return Scene(*_count_and_position(state, _episode_offset(state) + 16 * _WORD))


def without_action(state: bytes) -> bytearray:
    """The state with its copies of the last action blanked, so that only the effects remain."""
    episode = _episode_offset(state)
    after_entities = episode + (17 + _ENTITY_WORDS * scene_of(state).entities) * _WORD
    blanked = bytearray(state)
    for offset in (episode + 3 * _WORD, *(after_entities + word * _WORD for word in _ECHOES)):
        blanked[offset : offset + _WORD] = bytes(_WORD)
    return blanked


def without_idle_generators(state: bytes) -> bytes:
    """The state without the two generators that never matter to a slot that plays one level.

    One draws the next level. The other is seeded before each use. Parsing their text is more than
    half of what setting a state costs, and Procgen leaves a generator alone if its text is empty.
    """
    levels = _past_string(state, _WORD) + 18 * _WORD
    entities = _ENTITY_WORDS * scene_of(state).entities
    assets = _episode_offset(state) + (17 + entities + 20) * _WORD
    between = state[_past_string(state, levels) : assets]
    return bytes(_WORD).join((state[:levels], between, state[_past_string(state, assets) :]))


def _episode_offset(state: bytes) -> int:
    offset = _past_string(state, _WORD) + 17 * _WORD
    return _past_string(state, _past_string(state, offset + _WORD) + _WORD)


def _past_string(state: bytes, offset: int) -> int:
    return offset + _WORD + _length(state, offset)[0]
