"""Reads the part of a saved Procgen state that all 16 games have in common.

A state is little-endian words of four bytes, and strings that start with their length:

    version, game's name, 17 words of options (the 6th says that the view follows the agent),
    2 random generators (a word and a string each),
    15 words about the episode (the 4th is the last action), grid size,
    entity count, 31 words for each entity (the agent's come first; x, y and their speeds lead),
    19 words about the view and the last action, a third generator, 3 words about the grid,
    the pixels in a tile, the view's height in tiles, its two offsets in pixels, and so on.

A bare state is one without the three generators, as a blind game saves it.
"""

import struct
from typing import NamedTuple

import zstandard

_WORD = 4
_ENTITY_WORDS = 31
# Of the 19 words: last move, move, special action, and the three speeds that it asked for.
_ECHOES = (5, 6, 7, 11, 12, 13)
_ENTITY_BYTES = _ENTITY_WORDS * _WORD
_KEPT = struct.pack("<ii", 1, 0)  # a generator that is seeded, and has no text
_velocity = struct.Struct("<ff").unpack_from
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


def bare(state: bytes) -> bytes:
    head, episode = _past_options(state), _episode_offset(state)
    assets = episode + (36 + _ENTITY_WORDS * scene_of(state).entities) * _WORD
    return state[:head] + state[episode:assets] + state[_past_string(state, assets + _WORD) :]


def with_generators(state: bytes, chance: str = "") -> bytes:
    """From a bare one. `chance` is the text of the game's generator; without it, a slot keeps its
    own."""
    head = _past_options(state)
    assets = head + (36 + _ENTITY_WORDS * _length(state, head + 16 * _WORD)[0]) * _WORD
    games = struct.pack("<ii", 1, len(chance)) + chance.encode()
    return b"".join((state[:head], _KEPT, games, state[head:assets], _KEPT, state[assets:]))


def surroundings(state: bytes) -> Scene:
    """Of a bare state. It counts only the other entities that are at rest, such as keys."""
    count, x, y = _count_and_position(state, offset := _past_options(state) + 16 * _WORD)
    speeds = range(offset + 3 * _WORD, offset + count * _ENTITY_BYTES, _ENTITY_BYTES)
    return Scene(sum([_velocity(state, at) == (0, 0) for at in speeds[1:]]), x, y)


def view_of(state: bytes) -> tuple[float, float, float]:
    """From a bare state whose frame has been drawn: the agent's row and column, and how many
    pixels it moves for each tile. That is none if the view follows it."""
    count, x, y = _count_and_position(state, offset := _past_options(state) + 16 * _WORD)
    view = offset + 23 * _WORD + count * _ENTITY_BYTES
    unit, height, left, top = struct.unpack_from("<4f", state, view)
    (follows,) = _length(state, _past_string(state, _WORD) + 5 * _WORD)
    return (height - y) * unit + top, x * unit - left, 0 if follows else unit


class StatePacker:
    """States of one level differ little, so the opening state is a good dictionary."""

    def __init__(self, opening: bytes) -> None:
        dictionary = zstandard.ZstdCompressionDict(opening, zstandard.DICT_TYPE_RAWCONTENT)
        self._compress = zstandard.ZstdCompressor(1, dictionary).compress
        self.unpack = zstandard.ZstdDecompressor(dictionary).decompress

    def pack(self, state: bytes) -> bytes:
        return bytes(memoryview(self._compress(state)))  # a copy drops zstd's spare room


def _past_options(state: bytes) -> int:
    return _past_string(state, _WORD) + 17 * _WORD


def _episode_offset(state: bytes) -> int:
    return _past_string(state, _past_string(state, _past_options(state) + _WORD) + _WORD)


def _past_string(state: bytes, offset: int) -> int:
    return offset + _WORD + _length(state, offset)[0]
