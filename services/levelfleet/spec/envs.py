"""The `env` section: the spec side of an env family. `envs/base.py` has the other side."""

import re
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field, PrivateAttr, field_serializer

from levelfleet.code.names import is_code_name
from levelfleet.code.running import refuse_misspelt
from levelfleet.core.errors import MissingLibrary, SpecError
from levelfleet.core.levels import ALL_LEVELS
from levelfleet.core.spaces import Spaces
from levelfleet.core.versions import build_of, track_versions
from levelfleet.spec import registry
from levelfleet.spec.code import probed, unless_empty
from levelfleet.spec.values import Levels, Section, Steps, Whole, as_list, blame, check, choose
from levelfleet.spec.wrappers import Probe, WithWrappers, Wrappers, probed_id, read_probe

MAX_GAMES = 128
A_JOB_FOR_EACH = "for a job on each, list them in a matrix, as in matrix: {env.id: [...]}"
_ALL = "all"
_UNPROBED = {"levels", "frame_stack", "max_episode_steps", "probed"}
_OF_THE_METHOD = ("wrappers", "action_masks", "probed")


class Published(NamedTuple):
    """The returns of a published baseline."""

    label: str
    source: str
    steps: int
    train: float
    held_out: float
    early: Sequence[tuple[int, float, float]]
    """Steps, each with the lowest and the highest training return of its runs."""


class EnvSpec(Section):
    """The options of an env family, and what the rest of the system asks about it.

    A family must give `family`, `games`, `spaces` and `simulator`; all else has a default. A client
    imports its module to check a spec, so it names heavy code as "module:name" and imports none.
    A class variable may be overridden by a property, where its value depends on the options.

    An env of several games answers as its first does. Whatever plays or scores takes `per_game`.
    """

    family: ClassVar[str]
    """Its name in the registry, with which each of its ids begins."""
    spaces: ClassVar[Spaces]
    """Checking a spec asks for them, so they should be cheap."""
    simulator: ClassVar[str]
    """Its subclass of `BatchedEnv`, as "module:name"."""

    id: str
    """The family and the game, as in `procgen/coinrun`, `atari/pong` or `gym/CartPole-v1`. A list,
    or `procgen/all`, is one policy on several games."""
    levels: Levels = ALL_LEVELS
    """The set of seeds to play: `0-199`, `[7, 3]`, `"0-9,500"`, `{start: 0, count: 200}` or `all`.
    Procgen's default is 0-199 in easy mode, and 0-499 in others. A bare number is refused."""
    frame_stack: Annotated[Whole, Field(ge=1, le=16)] = 1
    """How many recent frames the policy sees, oldest first. It is 4 on Atari and for `search`."""
    max_episode_steps: Steps | None = None
    """Truncates episodes at this length. It replaces a Gymnasium env's registered limit."""
    wrappers: Wrappers | None = Field(None, exclude_if=lambda value: value is None)
    """Gymnasium wrappers, innermost first, each as `"idea:Shaping"` or `{"idea:Shaping": {scale:
    2}}`. The agent learns from their rewards, and returns and scores stay the game's own."""
    action_masks: bool | None = Field(None, exclude_if=lambda value: value is None)
    """Whether only legal actions are played. By default they are, if the env is seen to give masks
    and `fit_spaces` is not false. `true` insists on masks, and `false` ignores them."""
    probed: str = unless_empty("")
    """What a trial of users' code has shown."""
    _ids: tuple[str, ...] = PrivateAttr(())

    @classmethod
    @abstractmethod
    def games(cls) -> Collection[str]:
        """What may follow the slash in an id."""

    # Several games

    has_all: ClassVar[bool] = False
    """Whether one policy can play all its games, so that `family/all` names them."""
    joint_preset: ClassVar[dict[str, Any]] = {}
    """Defaults that let one policy play several of its games."""

    @property
    def ids(self) -> tuple[str, ...]:
        return self._ids or (self.id,)

    @property
    def has_several_games(self) -> bool:
        return bool(self._ids)

    @property
    def label(self) -> str:
        """Its ids as one, such as `procgen/heist+maze`."""
        games = [each.partition("/")[2] for each in self.ids]
        is_all = self._ids and self.has_all and set(games) == set(self.games())
        others = (
            i if "/" in game else game for i, game in zip(self.ids[1:], games[1:], strict=True)
        )
        return f"{self.family}/{_ALL}" if is_all else "+".join([self.id, *others])

    @property
    def short_name(self) -> str:
        """For the name of a job."""
        name = self.label.partition("/")[2]
        is_unwieldy = self._ids and (name == _ALL or len(name) > 40)
        return f"{len(self._ids)}-games" if is_unwieldy else name

    @property
    def per_game(self) -> tuple["EnvSpec", ...]:
        probes = _by_id(self.probed) if self._ids else {}
        envs = [self.model_copy(update={"id": i, "probed": probes.get(i, "")}) for i in self._ids]
        for env in envs:
            env._ids = ()
        return tuple(envs) or (self,)

    @field_serializer("id")
    def _id_as_written(self, value: str) -> str | list[str]:
        return list(self._ids) or value

    # Levels

    accepts_unseeded: ClassVar[bool] = False
    """Whether, with `levels: all`, its simulator gets `UNSEEDED` and draws seeds for itself."""
    reseeds_episodes: ClassVar[bool] = False
    """Whether an evaluation's further episodes of a level each get a seed of their own."""
    reports_levels: ClassVar[bool] = False
    """Whether its simulator may say that it played another level than the seed that it got."""
    has_levels: ClassVar[bool] = False
    """Whether a seed makes a task of its own, which can be completed and held out."""
    has_fixed_level: ClassVar[bool] = False
    """Whether its other options choose its one level."""
    has_unseen_starts: ClassVar[bool] = True
    """Whether other seeds begin other episodes than those that training has met."""
    variant: ClassVar[object] = None
    """What, beside its id and a seed, decides how an episode starts."""

    # Scores

    unscored_fields: ClassVar[tuple[str, ...]] = ()
    """Its options that may differ between jobs whose scores are compared."""
    score_mode: ClassVar[str] = ""
    """Stored with each score, to tell it from those of other envs with its id."""

    @classmethod
    def score_range(cls, game: str, mode: str) -> tuple[float, float] | None:
        """The returns that are 0 and 1 on the normalised scale. `mode` is a `score_mode`."""
        return None

    @classmethod
    def held_out_note(cls, game: str, mode: str) -> str | None:
        """What a reader of a held-out score should know."""
        return None

    @property
    def published(self) -> Published | None:
        """If training on it, with these options, follows a published protocol."""
        return None

    def score_warning(self) -> str | None:
        """Why its normalised scores are not comparable with published ones."""
        return None

    # Training

    preset_family: ClassVar[str] = "gym"
    """Whose presets an agent takes, if it has none for this family."""
    default_steps: ClassVar[int] = 500_000
    default_gamma: ClassVar[float] = 0.99
    image_network: ClassVar[str] = "nature"
    """The default for a train job on images."""
    slot_bytes: ClassVar[float] = 0
    """The memory that each slot of its simulator takes."""
    episodes_per_task: ClassVar[tuple[int, int]] = (32, 256)
    """The fewest and the most that one task of an evaluation plays."""
    stock_simulator: ClassVar[str | None] = None
    """A `StockSimulator`, in which an expert must complete its level again to count as solved."""
    robustify_simulator: ClassVar[str | None] = None
    """The `BatchedEnv` in which an expert that has a route learns to recover from mistakes."""
    timeouts_are_endings: ClassVar[bool] = False
    """Whether its published results do not bootstrap at a time limit."""
    is_endless: ClassVar[bool] = False
    """Whether it is not known to end each episode."""
    logged_info: ClassVar[tuple[str, ...]] = ()
    """The names of the columns of a step's `info`."""

    def preload(self) -> None:
        """Does ahead of time what its first simulator in a process would have to."""

    def warnings(self) -> list[str]:
        """For a job that trains on it."""
        return []

    # The library behind it

    libraries: ClassVar[tuple[str, ...]] = ()
    """The distributions whose versions make up the simulator's build."""
    install_hint: ClassVar[str | None] = None
    """What `levelfleet doctor` advises if its simulator does not start."""
    other_builds: ClassVar[str | None] = None
    """Where its builds draw different pixels: how to get another. A policy then plays only one."""
    gives_stacks: ClassVar[bool] = False
    """Whether the library's observations are stacks of grey frames, [stack, height, width]."""
    single_env: ClassVar[str | None] = None
    """If a slot is a Gymnasium env, which wrappers can take as it is: `make(spec, renders)`."""

    @classmethod
    def to_frames(cls, spaces: Spaces, observations: Any) -> Any:
        """From a batch of the library's own observations, as a user gives it to `Policy.act`."""
        if not spaces.is_fitted:
            return observations
        convert = registry.implementation("levelfleet.envs.gym.frames:frames_from_user")
        return convert(spaces, observations)  # those that wrappers have made

    # Users' code

    prober: ClassVar[str | None] = None
    """Where users' code decides the spaces: the function that tries a spec, and gives a `Probe`."""

    @property
    def probe(self) -> Probe:
        return read_probe(self.probed.partition("\n")[0])  # each game has a line

    def as_seen(self, spaces: Spaces) -> Spaces:
        """Probed spaces, as its options have a network see them."""
        return spaces

    def without_wrappers(self) -> "EnvSpec":
        return self

    @property
    def seeks_masks(self) -> bool:
        return self.action_masks is not False

    def without_masks(self) -> "EnvSpec":
        """As a policy that was trained without them knows it."""
        return self.model_copy(update={"action_masks": False}).tried() if self.spaces.mask else self

    def tried(self) -> "EnvSpec":
        """With `probed` up to date. Raises a `ValueError` if the env does not work."""
        text = ""
        if prober := self.prober:
            question = self.model_dump(mode="json", exclude=_UNPROBED | {*self.unscored_fields})
            question |= {"action_masks": [self.action_masks, self.seeks_masks]}
            text = probed(
                self.probed,
                [question, self.wrappers or ()],
                lambda: registry.implementation(prober)(self).to_json(self.id),
            )
        return self.model_copy(update={"probed": text})

    # Reading a spec

    off_unless_stored: ClassVar[tuple[str, ...]] = ()
    """Options that are off in a stored env which does not mention them."""

    @classmethod
    def preset(cls, written: dict[str, Any]) -> dict[str, Any]:
        """Defaults that depend on the other fields."""
        return {}

    @classmethod
    def find_game(cls, name: str) -> str:
        return choose(name, cls.games(), "game")

    @classmethod
    def read_foreign_id(cls, text: str) -> dict[str, Any] | None:
        """The fields that an id of another library implies, if it is one of this family's."""
        return None

    def changed(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Its fields with these changes, less those whose defaults the changes decide."""
        return self.model_dump(mode="json") | changes

    def unlike(self, other: Any) -> str | None:
        """Why one network cannot play both this and another env of its family."""
        return None if self.spaces == other.spaces else "their observations or their actions differ"

    @property
    def title(self) -> str:
        """Tells it from the envs whose scores are not comparable with its own."""
        return self.id

    # The same for every family

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        track_versions(cls.libraries)
        # Returns are the game's own, so wrappers are a part of the method and not of the test.
        cls.unscored_fields = tuple(dict.fromkeys((*cls.unscored_fields, *_OF_THE_METHOD)))

    @property
    def game(self) -> str:
        return self.id.partition("/")[2]

    def normalised(self, score: float) -> float | None:
        ends = self.score_range(self.game, self.score_mode)
        return None if ends is None else (score - ends[0]) / (ends[1] - ends[0])

    @property
    def is_continuous(self) -> bool:
        return self.spaces.bounds is not None

    @property
    def has_images(self) -> bool:
        return self.spaces.has_images

    @property
    def build(self) -> str:
        return build_of(self.libraries)

    def without_levels(self) -> "EnvSpec":
        return self.model_copy(update={"levels": ALL_LEVELS})

    def fields_but_levels(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"levels"})


def env_family(name: str) -> type[EnvSpec]:
    family = registry.section("env_families", name, EnvSpec)  # type: ignore[type-abstract]
    if lacking := [each for each in ("family", "spaces", "simulator") if not hasattr(family, each)]:
        raise ValueError(f"the env family {name} must give {' and '.join(lacking)}")
    return family


def family_of(env_id: str | list[str]) -> type[EnvSpec]:
    """For reading stored files: if the id's plug-in is not here, `EnvSpec` gives the defaults."""
    with suppress(LookupError, ValueError):
        return env_family(as_list(env_id)[0].partition("/")[0])
    return EnvSpec


def resolve_env(written: Any, preset: Mapping[str, Any] = {}) -> EnvSpec:
    if isinstance(written, str | list):
        written = {"id": written}
    if not isinstance(written, dict) or not isinstance(written.get("id"), str | list):
        raise SpecError("env.id: this field is required; for example, env: {id: procgen/coinrun}")
    probes = _by_id(written.get("probed"))
    with blame("env.id"):
        # An id that was probed may be known only to users' code.
        games = [{"id": i} if i in probes else _read_id(i) for i in listed_ids(written["id"])]
        section = env_family(games[0]["id"].partition("/")[0])
        _check_ids([game["id"] for game in games])
    if len(games) > 1:
        preset = {**section.joint_preset, **preset}
    envs = []
    for game in sorted(games, key=lambda game: game["id"]):
        fields = game | written | {"id": game["id"]}
        if len(games) > 1 or len(probes) > 1:
            fields["probed"] = probes.get(game["id"], "")
        envs.append(_resolve_game(section, fields, preset))
    return _joined(envs) if len(envs) > 1 else envs[0]


def listed_ids(written: str | list[Any]) -> list[str]:
    """One for each game, from a list, a `label` or a single id. They are not checked."""
    if not written or not all(isinstance(each, str) for each in as_list(written)):
        raise ValueError("must be an id, or a list such as [procgen/maze, procgen/heist]")
    found = []
    for text in as_list(written):
        first, *others = (part.strip()[:100] for part in text.split("+"))
        family, slash, game = first.lower().partition("/")
        if game == _ALL and (section := family_of(family)) is not EnvSpec:
            if not section.has_all:
                raise ValueError(f"one policy cannot play all of {family}; list its games")
            found += [f"{family}/{each}" for each in section.games()]
        else:
            found.append(first)
        found += [each if "/" in each or not slash else f"{family}/{each}" for each in others]
    if len(found) > MAX_GAMES:
        raise ValueError(f"lists more than {MAX_GAMES} games")
    return found


def is_several_games(label: str) -> bool:
    return "+" in label or label.endswith(f"/{_ALL}")


def _by_id(probed: Any) -> dict[str | None, str]:
    return {probed_id(line): line for line in str(probed or "").split("\n")}


def _check_ids(ids: list[str]) -> None:
    for each in ids[1:]:
        if each.partition("/")[0] != ids[0].partition("/")[0]:
            raise ValueError(f"{ids[0]} and {each} are of different families; list games of one")
        if ids.count(each) > 1:
            raise ValueError(f"lists {each} twice")


def _joined(envs: Sequence[EnvSpec]) -> EnvSpec:
    first = envs[0]
    for env in envs[1:]:
        if reason := unlike_spaces(first, env) or EnvSpec.unlike(first, env):
            raise SpecError(f"env.id: one network cannot play {first.id} and {env.id}: {reason}")
        for name, value in env:
            if name not in ("id", "probed") and value != getattr(first, name):
                raise SpecError(
                    f"env.{name}: would be {getattr(first, name)} for {first.id} and {value} for "
                    f"{env.id}, but the games of a list share their options"
                )
    joined = first.model_copy(update={"probed": "\n".join(e.probed for e in envs if e.probed)})
    joined._ids = tuple(env.id for env in envs)
    return joined


def _resolve_game(
    section: type[EnvSpec], written: dict[str, Any], preset: Mapping[str, Any]
) -> EnvSpec:
    if written.get("wrappers"):
        section = _with_wrappers(section)
    elif written.get("wrappers") in ([], ()):
        del written["wrappers"]
    env = check(section, {**section.preset(written), **preset, **written}, "env")
    try:
        env = env.tried()
    except SpecError:
        raise
    except (ValueError, MissingLibrary) as error:
        field = getattr(error, "field", "wrappers" if env.wrappers else "id")
        raise SpecError(f"env.{field}: {error}") from error
    if env.action_masks and not env.spaces.mask:
        lack = "has continuous actions" if env.is_continuous else "gives no masks"
        raise SpecError(f"env.action_masks: {env.id} {lack}; leave it out")
    return env


@cache
def _with_wrappers(family: type[EnvSpec]) -> type[EnvSpec]:
    section: Any = type(family.__name__, (WithWrappers, family), {"__module__": __name__})
    section.family_spec = family
    return section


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
        return dict.fromkeys(family_of(value.get("id", "")).off_unless_stored, False) | value
    return {name: as_stored(inner) for name, inner in value.items()}


def vary_env(env: EnvSpec, changes: Any, path: str) -> EnvSpec:
    """The env with some fields changed, as long as one network fits both."""
    changes = {"id": changes} if isinstance(changes, str | list) else changes
    if not isinstance(changes, dict):
        raise SpecError(f"{path}: must be a mapping of env fields")
    try:
        varied = resolve_env(env.changed(changes))
    except SpecError as error:
        raise SpecError(re.sub(r"^env\b", path, str(error), flags=re.MULTILINE)) from None
    if env.wrappers is not None and not varied.wrappers:
        # The resolved spec must say so, or it would inherit them when it is read again.
        varied = varied.model_copy(update={"wrappers": ()})
    if varied.frame_stack != env.frame_stack:
        raise SpecError(f"{path}.frame_stack: must be {env.frame_stack}, as the network expects")
    if reason := unlike_spaces(env, varied):
        raise SpecError(f"{path}: one network cannot play {env.label} and {varied.label}: {reason}")
    return varied


def unlike_spaces(one: EnvSpec, other: EnvSpec) -> str | None:
    """Why the two differ in their frames or their actions, if they do."""
    if one.family != other.family:
        return "their observations differ"
    if bool(one.spaces.mask) != bool(other.spaces.mask):
        return "only one has action masks; env.action_masks: false switches them off"
    is_wrapped = one.wrappers or other.wrappers
    return one.unlike(other) or (EnvSpec.unlike(one, other) if is_wrapped else None)


def _read_id(text: str) -> dict[str, Any]:
    """Our own id for it, and the other fields that this spelling implies."""
    family, slash, _ = (lower := text.lower()).partition("/")
    names = registry.names("env_families", family)
    for section in map(family_of, names):
        if implied := section.read_foreign_id(lower):
            return implied
    if is_code_name(text) or (family not in names and re.search(r"-v\d+$", lower)):
        return {"id": f"gym/{env_family('gym').find_game(re.sub('(?i)^gym/', '', text))}"}
    if slash:
        section = env_family(choose(family, names, "family"))
        game = text.partition("/")[2] if family == "gym" else lower.partition("/")[2]
        return {"id": f"{section.family}/{section.find_game(game)}"}
    refuse_misspelt(text)
    *others, last = (f"{name}/" for name in names)
    ids = {
        re.sub(r"-v\d+$", "", game.lower()): f"{name}/{game}"
        for name in reversed(names)  # the first family wins, and its latest version
        for game in sorted(family_of(name).games() or ())
    }
    close = get_close_matches(lower, ids, n=1, cutoff=0.75)
    hint = f"did you mean {ids[close[0]]!r}?" if close else "name your own env as module:name"
    raise ValueError(f"{text!r} names no family ({', '.join(others)} or {last}); {hint}")
