"""The `env` section."""

import re
from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from levelfleet.core.errors import SpecError
from levelfleet.core.levels import ALL_LEVELS
from levelfleet.core.spaces import Spaces
from levelfleet.core.versions import build_of
from levelfleet.spec import registry
from levelfleet.spec.values import (
    Levels,
    Section,
    Steps,
    Whole,
    blame,
    check,
    choose,
    suggest,
)


class EnvSpec(Section):
    """The options of an env family, and what the rest of the system asks about it."""

    family: ClassVar[str]
    """Its name in the registry, with which each of its ids begins."""
    preset_family: ClassVar[str] = "gym"
    """Whose presets an agent takes, if it has none for this family."""
    libraries: ClassVar[tuple[str, ...]] = ()
    """The distributions whose versions make up the simulator's build."""
    other_builds: ClassVar[str | None] = None
    """Where its builds draw different pixels: how to get another. A policy then plays only one."""
    off_unless_stored: ClassVar[tuple[str, ...]] = ()
    """Options that are off in a stored env which does not mention them."""
    reports_levels: ClassVar[bool] = False
    """Whether its simulator may say that it played another level than the seed that it got."""
    slot_bytes: ClassVar[float] = 0
    episodes_per_task: ClassVar[tuple[int, int]] = (32, 256)
    """The fewest and the most that one task of an evaluation plays."""
    default_gamma: ClassVar[float] = 0.99
    image_network: ClassVar[str] = "nature"
    """The default for a train job on images."""

    id: str
    levels: Levels = ALL_LEVELS
    frame_stack: Annotated[Whole, Field(ge=1, le=16)] = 1
    max_episode_steps: Steps | None = None

    @property
    def game(self) -> str:
        return self.id.partition("/")[2]

    @property
    @abstractmethod
    def spaces(self) -> Spaces:
        """Checking a spec asks for them, so they should be cheap."""

    @property
    def is_continuous(self) -> bool:
        return self.spaces.bounds is not None

    @property
    def has_images(self) -> bool:
        return self.spaces.has_images

    @property
    def title(self) -> str:
        """Tells it from the envs whose scores are not comparable with its own."""
        return self.id

    @property
    def build(self) -> str:
        return build_of(self.libraries)

    @property
    def default_steps(self) -> int:
        return 500_000

    @property
    def timeouts_are_endings(self) -> bool:
        """Whether its published results do not bootstrap at a time limit."""
        return False

    @property
    def has_fixed_level(self) -> bool:
        """Whether its other options choose its one level."""
        return False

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

    def preload(self) -> None:
        """Does ahead of time what its first simulator in a process would have to."""

    def warnings(self) -> list[str]:
        """For a job that trains on it."""
        return []

    def score_warning(self) -> str | None:
        """Why its normalised scores are not comparable with published ones."""
        return None

    def unlike(self, other: Any) -> str | None:
        """Why one network cannot play both this and another env of its family."""
        return None if self.spaces == other.spaces else "their observations or their actions differ"

    def changed(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Its fields with these changes, less those whose defaults the changes decide."""
        return self.model_dump(mode="json") | changes

    def without_levels(self) -> "EnvSpec":
        return self.model_copy(update={"levels": ALL_LEVELS})

    def fields_but_levels(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"levels"})

    @classmethod
    @abstractmethod
    def games(cls) -> Collection[str]: ...

    @classmethod
    def find_game(cls, name: str) -> str:
        return choose(name, cls.games(), "game")

    @classmethod
    def read_foreign_id(cls, text: str) -> dict[str, Any] | None:
        """The fields that an id of another library implies, if it is one of this family's."""
        return None

    @classmethod
    def preset(cls, written: dict[str, Any]) -> dict[str, Any]:
        """Defaults that depend on the other fields."""
        return {}


def env_family(name: str) -> type[EnvSpec]:
    return registry.section("env_families", name, EnvSpec)  # type: ignore[type-abstract]


def resolve_env(written: Any, preset: Mapping[str, Any] = {}) -> EnvSpec:
    if isinstance(written, str):
        written = {"id": written}
    if not isinstance(written, dict) or not isinstance(written.get("id"), str):
        raise SpecError("env.id: this field is required; for example, env: {id: procgen/coinrun}")
    with blame("env.id"):
        implied = _read_id(written["id"].strip()[:100])
    section = env_family(implied["id"].partition("/")[0])
    written = implied | written | {"id": implied["id"]}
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
        family = str(value.get("id")).partition("/")[0]
        is_known = family in registry.names("env_families", family)
        return (
            dict.fromkeys(env_family(family).off_unless_stored if is_known else (), False) | value
        )
    return {name: as_stored(inner) for name, inner in value.items()}


def vary_env(env: EnvSpec, changes: Any, path: str) -> EnvSpec:
    """The env with some fields changed, as long as one network fits both."""
    changes = {"id": changes} if isinstance(changes, str) else changes
    if not isinstance(changes, dict):
        raise SpecError(f"{path}: must be a mapping of env fields")
    try:
        varied = resolve_env(env.changed(changes))
    except SpecError as error:
        raise SpecError(re.sub(r"^env\b", path, str(error), flags=re.MULTILINE)) from None
    if varied.frame_stack != env.frame_stack:
        raise SpecError(f"{path}.frame_stack: must be {env.frame_stack}, as the network expects")
    if reason := unlike_spaces(env, varied):
        raise SpecError(f"{path}: one network cannot play {env.id} and {varied.id}: {reason}")
    return varied


def unlike_spaces(one: EnvSpec, other: EnvSpec) -> str | None:
    """Why the two differ in their frames or their actions, if they do."""
    return one.unlike(other) if one.family == other.family else "their observations differ"


def _read_id(text: str) -> dict[str, Any]:
    """Our own id for it, and the other fields that this spelling implies."""
    family, slash, game = (lower := text.lower()).partition("/")
    names = registry.names("env_families", family)
    for section in map(env_family, registry.BUILT_IN["env_families"]):
        if implied := section.read_foreign_id(lower):
            return implied
    if slash:
        section = env_family(choose(family, names, "family"))
        return {"id": f"{section.family}/{section.find_game(game)}"}
    *others, last = (f"{name}/" for name in names)
    if "-v" in lower:
        hint = f"did you mean 'gym/{text}'?"
    else:
        ids = [f"{name}/{game}" for name in names for game in env_family(name).games()]
        hint = suggest(
            next((i for i in ids if i.endswith(f"/{lower}")), f"{names[0]}/{lower}"), ids
        )
    raise ValueError(f"{text!r} names no family ({', '.join(others)} or {last}); {hint}")
