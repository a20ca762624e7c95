"""The `env` section."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, model_validator

from levelfleet.errors import SpecError
from levelfleet.levels.sets import ALL_LEVELS, LevelSet
from levelfleet.spaces import Spaces
from levelfleet.spec import gym_envs
from levelfleet.spec.games import ATARI_GAMES, EXPLORATION_LEVELS, PROCGEN_GAMES, PROCGEN_MODES
from levelfleet.spec.values import (
    FieldProblem,
    Fraction,
    Levels,
    Section,
    Steps,
    Whole,
    as_list,
    blame,
    check,
    choose,
    one_of,
    suggest,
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
OFF_UNLESS_STORED = {"atari": "fire_on_life", "gym": "fit_spaces"}
"""By family: the option that is off in a stored env which does not mention it."""
_ATARI_BY_LETTERS = {game.replace("_", ""): game for game in ATARI_GAMES}


class EnvSpec(Section):
    family: ClassVar[str]

    id: str
    levels: Levels = ALL_LEVELS
    frame_stack: Annotated[Whole, Field(ge=1, le=16)] = 1
    max_episode_steps: Steps | None = None

    @property
    def game(self) -> str:
        return self.id.partition("/")[2]

    @property
    def is_continuous(self) -> bool:
        return False

    @property
    def has_images(self) -> bool:
        return True

    @property
    def has_levels(self) -> bool:
        """Whether a seed makes a task of its own, which can be completed and held out."""
        return False

    @property
    def has_unseen_starts(self) -> bool:
        """Whether other seeds begin other episodes than those that training has met."""
        return True

    @property
    def variant(self) -> object:
        """What, beside its id and a seed, decides how an episode starts."""
        return None

    @property
    def is_endless(self) -> bool:
        """Whether it is not known to end each episode."""
        return False

    @property
    def logged_info(self) -> tuple[str, ...]:
        return ()

    def without_levels(self) -> "EnvSpec":
        return self.model_copy(update={"levels": ALL_LEVELS})

    def fields_but_levels(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"levels"})

    @classmethod
    def preset(cls, written: dict[str, Any]) -> dict[str, Any]:
        """Defaults that depend on the other fields."""
        return {}


class ProcgenSpec(EnvSpec):
    """Sixteen games with generated levels."""

    family: ClassVar[str] = "procgen"

    mode: Annotated[str, one_of(*PROCGEN_MODES)] = "easy"
    center_agent: bool = True
    use_backgrounds: bool = True
    use_monochrome_assets: bool = False
    use_generated_assets: bool = False
    restrict_themes: bool = False
    paint_vel_info: bool = False

    @property
    def has_levels(self) -> bool:
        return True

    @classmethod
    def preset(cls, written: dict[str, Any]) -> dict[str, Any]:
        mode = str(written.get("mode", "easy")).strip().lower()
        if mode == "exploration":
            return {"levels": [EXPLORATION_LEVELS.get(written["id"].partition("/")[2], 0)]}
        return {"levels": "0-199" if mode == "easy" else "0-499"}

    @model_validator(mode="after")
    def _check_mode(self) -> "ProcgenSpec":
        if self.game not in PROCGEN_MODES[self.mode]:
            modes = ", ".join(mode for mode, games in PROCGEN_MODES.items() if self.game in games)
            raise FieldProblem("mode", f"{self.game} has no {self.mode} mode; choose from {modes}")
        if self.mode == "exploration" and self.levels != LevelSet.parse(
            [EXPLORATION_LEVELS[self.game]]
        ):
            raise FieldProblem("levels", "exploration mode is one fixed level; leave levels out")
        return self


class AtariSpec(EnvSpec):
    """The Arcade Learning Environment."""

    family: ClassVar[str] = "atari"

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


class GymSpec(EnvSpec):
    """Any registered Gymnasium env, MiniGrid included."""

    family: ClassVar[str] = "gym"

    options: gym_envs.Options = Field({}, validate_default=True)
    info: Annotated[
        tuple[Annotated[str, Field(min_length=1, max_length=60)], ...],
        BeforeValidator(as_list),
        Field(max_length=32),
    ] = ()
    fit_spaces: bool = True
    """Whether the network follows the spaces' bounds, and finds images in any layout."""

    @property
    def spaces(self) -> Spaces:
        found = gym_envs.probe(self.game, self.options).spaces
        return found if self.fit_spaces else replace(found, is_fitted=False, ranges=())

    @property
    def is_continuous(self) -> bool:
        return self.spaces.bounds is not None

    @property
    def has_images(self) -> bool:
        return self.spaces.has_images

    @property
    def has_levels(self) -> bool:
        return gym_envs.is_minigrid(self.game)

    @property
    def logged_info(self) -> tuple[str, ...]:
        return self.info

    @property
    def has_unseen_starts(self) -> bool:
        return gym_envs.probe(self.game, self.options).has_unseen_starts

    @property
    def variant(self) -> object:
        return self.options

    @property
    def is_endless(self) -> bool:
        return not (self.max_episode_steps or gym_envs.probe(self.game, self.options).time_limit)

    @property
    def unseen_fields(self) -> str:
        return ", ".join(gym_envs.probe(self.game, self.options).left_out)

    @model_validator(mode="after")
    def _check_can_be_made(self) -> "GymSpec":
        try:
            gym_envs.probe(self.game, self.options)
        except ValueError as error:
            raise FieldProblem("options" if self.options else "id", str(error)) from None
        return self


FAMILIES = {spec.family: spec for spec in (ProcgenSpec, AtariSpec, GymSpec)}


def resolve_env(written: Any, preset: Mapping[str, Any] = {}) -> EnvSpec:
    if isinstance(written, str):
        written = {"id": written}
    if not isinstance(written, dict) or not isinstance(written.get("id"), str):
        raise SpecError("env.id: this field is required; for example, env: {id: procgen/coinrun}")
    with blame("env.id"):
        family, game, implied = _read_id(written["id"].strip()[:100])
    section = FAMILIES[family]
    written = implied | written | {"id": f"{family}/{game}"}
    return check(section, {**section.preset(written), **preset, **written}, "env")


def stored_env(fields: dict[str, Any]) -> EnvSpec:
    """That of a replay, a policy or a plan."""
    return resolve_env(as_stored(fields))


def as_stored(value: Any) -> Any:
    """A stored spec, or part of one, in which each env says what it ran with."""
    if isinstance(value, list):
        return list(map(as_stored, value))
    if not isinstance(value, dict):
        return value
    if "frame_stack" in value:
        option = OFF_UNLESS_STORED.get(str(value.get("id")).partition("/")[0])
        return {option: False} | value if option else value
    return {name: as_stored(inner) for name, inner in value.items()}


def vary_env(env: EnvSpec, changes: Any, path: str) -> EnvSpec:
    """The env with some fields changed, as long as one network fits both."""
    changes = {"id": changes} if isinstance(changes, str) else changes
    if not isinstance(changes, dict):
        raise SpecError(f"{path}: must be a mapping of env fields")
    kept = env.model_dump(mode="json")
    if "exploration" in (kept.get("mode"), str(changes.get("mode")).strip().lower()):
        del kept["levels"]  # that mode has one level of its own
    if "protocol" in changes:
        kept = {k: v for k, v in kept.items() if k not in _ATARI_PROTOCOLS["noop30"]}
    if "fire_on_reset" in changes:
        kept.pop("fire_on_life", None)
    if isinstance(changes.get("options"), dict) and "id" not in changes:
        changes = changes | {"options": kept.get("options", {}) | changes["options"]}
    try:
        varied = resolve_env(kept | changes)
    except SpecError as error:
        raise SpecError(re.sub(r"^env\b", path, str(error), flags=re.MULTILINE)) from None
    if varied.frame_stack != env.frame_stack:
        raise SpecError(f"{path}.frame_stack: must be {env.frame_stack}, as the network expects")
    if reason := unlike_spaces(env, varied):
        raise SpecError(f"{path}: one network cannot play {env.id} and {varied.id}: {reason}")
    return varied


def unlike_spaces(one: EnvSpec, other: EnvSpec) -> str | None:
    """Why the two differ in their frames or their actions, if they do."""
    if one.family != other.family:
        return "their observations differ"
    if isinstance(one, GymSpec) and isinstance(other, GymSpec) and one.spaces != other.spaces:
        return "their observations or their actions differ"
    if isinstance(one, AtariSpec) and isinstance(other, AtariSpec):
        if one.full_action_space != other.full_action_space:
            return "one has full_action_space, and the other has not"
        if one.id != other.id and not one.full_action_space:
            return "their actions differ, unless both have full_action_space: true"
    return None


def _read_id(text: str) -> tuple[str, str, dict[str, Any]]:
    """The family, the game, and the settings that this spelling of the id implies."""
    lower = text.lower()
    family, slash, game = lower.partition("/")
    if match := re.fullmatch(r"(?:gym/)?(?:procgen:)?procgen-(\w+)-v0", lower):
        # Procgen's Gym ids take its constructor's defaults, which are not the benchmark's.
        return "procgen", choose(match[1], PROCGEN_GAMES, "game"), {"mode": "hard", "levels": "all"}
    if match := re.fullmatch(r"(?:gym/)?ale/(\w+)-v5", lower):
        return "atari", _atari_game(match[1]), {"protocol": "machado", "full_action_space": False}
    if match := re.fullmatch(r"(?:gym/|atari/)?(\w+)noframeskip-v([04])", lower):
        return "atari", _atari_game(match[1]), {"sticky_actions": 0.25} if match[2] == "0" else {}
    if not slash:
        if (stem := re.sub(r"(deterministic)?-v\d+$", "", lower)) in _ATARI_BY_LETTERS:
            raise ValueError(f"unknown env {text!r}; did you mean 'atari/{_atari_game(stem)}'?")
        ids = [f"procgen/{g}" for g in PROCGEN_GAMES] + [f"atari/{g}" for g in ATARI_GAMES]
        meant = next((i for i in ids if i.endswith(f"/{lower}")), f"procgen/{lower}")
        hint = f"did you mean 'gym/{text}'?" if "-v" in lower else suggest(meant, ids)
        raise ValueError(f"{text!r} names no family (procgen/, atari/ or gym/); {hint}")
    family = choose("atari" if family == "ale" else family, FAMILIES, "family")
    if family == "procgen":
        return family, choose(game, PROCGEN_GAMES, "game"), {}
    return family, _atari_game(game) if family == "atari" else gym_envs.find_id(game), {}


def _atari_game(name: str) -> str:
    letters = re.sub(r"[-_ ]", "", name)
    return _ATARI_BY_LETTERS.get(letters) or choose(name, ATARI_GAMES, "game")
