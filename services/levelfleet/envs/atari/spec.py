"""Atari's options, and the two protocols."""

# Properties override class variables here, which mypy takes for writeable.
# mypy: disable-error-code="override"

import re
from collections.abc import Collection
from importlib.util import find_spec
from typing import Annotated, Any, ClassVar

from pydantic import Field, model_validator

from levelfleet.core.spaces import Spaces
from levelfleet.envs.atari.games import ATARI_GAMES, FRAME_SHAPE, FULL_ACTIONS, SCORE_RANGES
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.registry import implementation
from levelfleet.spec.values import FieldProblem, Fraction, Whole, one_of

_PROTOCOLS = {
    "noop30": {
        "sticky_actions": 0.0, "noop_max": 30, "full_action_space": False,
        "fire_on_reset": True, "fire_on_life": True, "life_signal": True,
    },
    "machado": {
        "sticky_actions": 0.25, "noop_max": 0, "full_action_space": True,
        "fire_on_reset": False, "fire_on_life": False, "life_signal": False,
    },
}  # fmt: skip
_ATARI_BY_LETTERS = {game.replace("_", ""): game for game in ATARI_GAMES}


class AtariSpec(EnvSpec):
    """The Arcade Learning Environment."""

    family = "atari"
    libraries = ("ale-py",)
    accepts_unseeded = gives_stacks = True
    reseeds_episodes = True  # a seed fixes all chance, so they would otherwise be one episode
    has_unseen_starts = False  # a seed only picks no-ops, and which actions stick
    default_steps = 10_000_000
    off_unless_stored = ("fire_on_life",)
    unscored_fields = ("protocol", "life_signal")
    joint_preset: ClassVar = {"full_action_space": True}
    slot_bytes = 1e6
    episodes_per_task = (4, 32)

    protocol: Annotated[str, one_of(*_PROTOCOLS)] = "noop30"
    """`noop30` or `machado`. It gives the defaults of `sticky_actions` and the fields after it."""
    mode: Whole | None = None
    """A variant of the game, by ALE's number. Such a job steps one emulator for each slot."""
    difficulty: Whole | None = None
    """The console's difficulty switches, by ALE's number. It too takes an emulator per slot."""
    frame_skip: Annotated[Whole, Field(ge=1, le=64)] = 4
    """For how many of the emulator's frames each action is held."""
    sticky_actions: Fraction
    """The chance that a frame repeats the previous action: 0 in noop30, and 0.25 in machado."""
    noop_max: Annotated[Whole, Field(ge=0, le=1000)]
    """The most no-ops that begin an episode: 30 in noop30, and 0 in machado."""
    full_action_space: bool
    """Offers all legal actions (usually 18), not only those that the game uses. On in machado,
    and for a list of games."""
    fire_on_reset: bool
    """Presses FIRE when an episode begins. On in noop30."""
    fire_on_life: bool
    """Plays FIRE in place of the first action after a lost life. It follows `fire_on_reset`."""
    life_signal: bool
    """A lost life cuts the value target, and the game goes on. On in noop30."""

    @property
    def simulator(self) -> str:
        return f"{__package__}.{'variant:AtariVariantEnv' if self.is_variant else 'env:AtariEnv'}"

    @classmethod
    def score_range(cls, game: str, mode: str) -> tuple[float, float] | None:
        return SCORE_RANGES.get(game)

    @property
    def variant(self) -> object:
        return self.mode, self.difficulty

    @property
    def is_variant(self) -> bool:
        return self.mode is not None or self.difficulty is not None

    @property
    def spaces(self) -> Spaces:
        actions = (FULL_ACTIONS if self.full_action_space else ATARI_GAMES).get(self.game, 18)
        return Spaces(FRAME_SHAPE, "uint8", actions)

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
        return super().unlike(other)

    def changed(self, changes: dict[str, Any]) -> dict[str, Any]:
        implied = set(_PROTOCOLS["noop30"] if "protocol" in changes else ())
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
        text = re.sub(r"^(gym/)?ale_py:", "", text)
        spellings: dict[str, dict[str, Any]] = {
            r"(?:gym/)?ale/(\w+)-v5": {"protocol": "machado", "full_action_space": False},
            r"(?:gym/|atari/)?(\w+)noframeskip-v0": {"sticky_actions": 0.25},
            r"(?:gym/|atari/)?(\w+)noframeskip-v4": {},
            r"ale/(.*)": {},
        }
        for pattern, implied in spellings.items():
            if match := re.fullmatch(pattern, text):
                return implied | {"id": f"atari/{cls.find_game(match[1])}"}
        # `gym/Tetris-v0` is more likely someone's own env.
        match = re.fullmatch(r"(?:atari/|gym/(?=.*4$))?(\w+?)(deterministic)?-v([04])", text)
        if match and (game := _ATARI_BY_LETTERS.get(match[1])):
            # These ids skip 2 to 4 frames at random. No-ops are our nearest source of chance.
            plain = {"frame_skip": 3, "fire_on_reset": False, "life_signal": False}
            if match[2]:
                plain |= {"frame_skip": 3 if game == "space_invaders" else 4, "noop_max": 0}
            sticky = 0.25 if match[3] == "0" else 0.0
            return plain | {"id": f"atari/{game}", "sticky_actions": sticky}
        if game := _ATARI_BY_LETTERS.get(text.removesuffix("-v5")):
            raise ValueError(f"unknown env {text!r}; did you mean 'atari/{game}'?")
        return None

    @classmethod
    def preset(cls, written: dict[str, Any]) -> dict[str, Any]:
        protocol = str(written.get("protocol")).strip().lower()
        preset = _PROTOCOLS.get(protocol, _PROTOCOLS["noop30"])
        fires = written.get("fire_on_reset", preset["fire_on_reset"])
        return preset | {"frame_stack": 4, "fire_on_life": fires}

    @model_validator(mode="after")
    def _check_variant(self) -> "AtariSpec":
        # Only the ROM knows its variants. A client without ale-py leaves this check to the cluster.
        if not (self.is_variant and find_spec("ale_py")):
            return self
        for field, known in implementation(f"{__package__}.variant:variants_of")(self.game).items():
            if (value := getattr(self, field)) not in (None, *known):
                choices = f"choose from {', '.join(map(str, known))}"
                raise FieldProblem(field, f"{self.game} has no {field} {value}; {choices}")
        return self
