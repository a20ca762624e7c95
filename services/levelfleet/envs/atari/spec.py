"""Atari's options, and the two protocols."""

import re
from collections.abc import Collection
from typing import Annotated, Any, ClassVar

from pydantic import Field, model_validator

from levelfleet.core.spaces import Spaces
from levelfleet.envs.atari.games import ATARI_GAMES
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.values import (
    FieldProblem,
    Fraction,
    Whole,
    one_of,
)

_ATARI_PROTOCOLS = {
    "noop30": {
        "sticky_actions": 0.0,
        "noop_max": 30,
        "full_action_space": False,
        "fire_on_reset": True,
        "fire_on_life": True,
        "life_signal": True,
    },
    "machado": {
        "sticky_actions": 0.25,
        "noop_max": 0,
        "full_action_space": True,
        "fire_on_reset": False,
        "fire_on_life": False,
        "life_signal": False,
    },
}
_ATARI_BY_LETTERS = {game.replace("_", ""): game for game in ATARI_GAMES}


class AtariSpec(EnvSpec):
    """The Arcade Learning Environment."""

    family: ClassVar[str] = "atari"
    libraries: ClassVar[tuple[str, ...]] = ("ale-py",)
    off_unless_stored: ClassVar[tuple[str, ...]] = ("fire_on_life",)
    slot_bytes: ClassVar[float] = 1e6
    episodes_per_task: ClassVar[tuple[int, int]] = (4, 32)

    protocol: Annotated[str, one_of(*_ATARI_PROTOCOLS)] = "noop30"
    mode: Whole | None = None
    difficulty: Whole | None = None
    frame_skip: Annotated[Whole, Field(ge=1, le=64)] = 4
    sticky_actions: Fraction
    noop_max: Annotated[Whole, Field(ge=0, le=1000)]
    full_action_space: bool
    fire_on_reset: bool
    fire_on_life: bool
    life_signal: bool

    @property
    def has_unseen_starts(self) -> bool:
        return False  # a seed only picks the number of no-ops, and which actions stick

    @property
    def variant(self) -> object:
        return self.mode, self.difficulty

    @property
    def is_variant(self) -> bool:
        return self.mode is not None or self.difficulty is not None

    @property
    def spaces(self) -> Spaces:
        actions = 18 if self.full_action_space else ATARI_GAMES[self.game]
        return Spaces((84, 84, 1), "uint8", actions)

    @property
    def default_steps(self) -> int:
        return 10_000_000

    def score_warning(self) -> str | None:
        usual = {"sticky_actions": 0, "noop_max": 30, "frame_skip": 4, "max_episode_steps": None}
        changed = [name for name, value in usual.items() if getattr(self, name) != value]
        if not (changed or self.is_variant):
            return None
        return (
            f"{', '.join(changed) or 'mode or difficulty'}: the human and random scores were "
            "measured under the noop30 protocol, so normalised scores here are not comparable "
            "with published ones"
        )

    def unlike(self, other: "AtariSpec") -> str | None:
        if self.full_action_space != other.full_action_space:
            return "one has full_action_space, and the other has not"
        if self.id != other.id and not self.full_action_space:
            return "their actions differ, unless both have full_action_space: true"
        return None

    def changed(self, changes: dict[str, Any]) -> dict[str, Any]:
        implied = set(_ATARI_PROTOCOLS["noop30"] if "protocol" in changes else ())
        implied |= {"fire_on_life"} if "fire_on_reset" in changes else set()
        return self.model_dump(mode="json", exclude=implied) | changes

    @classmethod
    def games(cls) -> Collection[str]:
        return ATARI_GAMES

    @classmethod
    def find_game(cls, name: str) -> str:
        return _ATARI_BY_LETTERS.get(re.sub(r"[-_ ]", "", name)) or super().find_game(name)

    @classmethod
    def read_foreign_id(cls, text: str) -> dict[str, Any] | None:
        spellings: dict[str, dict[str, Any]] = {
            r"(?:gym/)?ale/(\w+)-v5": {"protocol": "machado", "full_action_space": False},
            r"(?:gym/|atari/)?(\w+)noframeskip-v0": {"sticky_actions": 0.25},
            r"(?:gym/|atari/)?(\w+)noframeskip-v4": {},
            r"ale/(.*)": {},
        }
        for pattern, implied in spellings.items():
            if match := re.fullmatch(pattern, text):
                return implied | {"id": f"atari/{cls.find_game(match[1])}"}
        if game := _ATARI_BY_LETTERS.get(re.sub(r"(deterministic)?-v\d+$", "", text)):
            raise ValueError(f"unknown env {text!r}; did you mean 'atari/{game}'?")
        return None

    @classmethod
    def preset(cls, written: dict[str, Any]) -> dict[str, Any]:
        protocol = str(written.get("protocol")).strip().lower()
        preset = _ATARI_PROTOCOLS.get(protocol, _ATARI_PROTOCOLS["noop30"])
        fires = written.get("fire_on_reset", preset["fire_on_reset"])
        return preset | {"frame_stack": 4, "fire_on_life": fires}

    @model_validator(mode="after")
    def _check_variant(self) -> "AtariSpec":
        if not self.is_variant:
            return self
        from ale_py import ALEInterface, LoggerMode, roms  # only the ROM knows its variants

        ALEInterface.setLoggerMode(LoggerMode.Error)
        console = ALEInterface()
        console.loadROM(str(roms.get_rom_path(self.game)))
        for field, value, known in (
            ("mode", self.mode, console.getAvailableModes()),
            ("difficulty", self.difficulty, console.getAvailableDifficulties()),
        ):
            if value is not None and value not in known:
                choices = ", ".join(map(str, known))
                raise FieldProblem(
                    field, f"{self.game} has no {field} {value}; choose from {choices}"
                )
        return self
