"""What specs of every kind have in common."""

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatch
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from levelfleet.code.record import CodeRecord
from levelfleet.core.errors import BadInput, SpecError
from levelfleet.core.levels import LevelSet
from levelfleet.spec import registry
from levelfleet.spec.code import CodeSpec, unless_empty
from levelfleet.spec.references import Reference, references_in
from levelfleet.spec.stages import Stage
from levelfleet.spec.values import Section, Whole, as_list, check

MAX_NAME_LENGTH = 200
_MAX_TAGS, _MAX_TAG_LENGTH = 50, 60


def read_label(value: Any) -> str:
    if isinstance(value, list | dict):
        raise ValueError("must be text; put it in quotes")
    text = str(value)
    if not 0 < len(text) <= MAX_NAME_LENGTH:
        raise ValueError(f"must have 1 to {MAX_NAME_LENGTH} characters, not {len(text)}")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise ValueError("must be one line of text, without control characters")
    return text


def read_tags(value: Any) -> tuple[str, ...]:
    """Commas part tags here as they do in a filter."""
    parts = (part.strip() for each in as_list(value) for part in read_label(each).split(","))
    if len(tags := tuple(dict.fromkeys(parts))) > _MAX_TAGS:
        raise ValueError(f"a job can have at most {_MAX_TAGS}")
    for tag in tags:
        if len(tag.split()) != 1 or len(tag) > _MAX_TAG_LENGTH:
            raise ValueError(f"{tag[:60]!r} must be one word of up to {_MAX_TAG_LENGTH} characters")
    return tags


Label = Annotated[str, BeforeValidator(read_label)]
Seed = Annotated[Whole, Field(ge=0, lt=2**63)]


SpecOf = Callable[[str], "JobSpec"]
"""From a job's id, or the name of an upload, to its spec."""


class JobSpec(Section):
    """A resolved spec. Make one with `load_spec`; its class depends on its `kind`."""

    implementation: ClassVar[str]
    """`module:Class` of its `JobKind`, which plans its tasks and records what they make."""
    sources: ClassVar[dict[str, tuple[str, ...]]] = {}
    """The fields that name other jobs, each with the kinds that it takes."""
    gathers: ClassVar[bool] = False
    """In a pipeline, one job takes all the jobs of a matrix, and is not repeated for each."""
    runs_code: ClassVar[bool] = True
    """Whether its tasks get a snapshot of the users' code that it names."""
    sections: ClassVar[dict[str, type[Section]]] = {}
    """Those that only this kind has, for `levelfleet list` and the reference."""
    progress_unit: ClassVar[str] = "tasks"
    """What its progress is counted in: steps, levels, tasks, trials or jobs."""
    status_keys: ClassVar[tuple[str, ...]] = ()
    """Those of a `JobStatus` that it fills in, beyond the ones that every job has."""

    name: Label
    """A label of up to 200 characters, by default made of the game and the agent."""
    tags: Annotated[tuple[str, ...], BeforeValidator(read_tags)] = unless_empty(())
    """Words by which `levelfleet jobs --tag` finds it. A pipeline's count for its jobs."""
    kind: str
    """What the job does. It is `train` unless given, or `pipeline` if there are `jobs`."""
    priority: Annotated[Whole, Field(ge=-(10**9), le=10**9)] = 0
    """Higher runs first. When the cluster is full, lower tasks yield at a checkpoint."""
    code: CodeSpec | None = unless_empty(None)
    """Your own files: a file, a folder or a list, relative to the spec. The job runs the snapshot
    that is taken of them when it is submitted."""

    @classmethod
    def in_pipeline(cls, written: dict[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
        """Its fields as written, with those that it takes from the specs of the jobs before it."""
        return written

    @classmethod
    def resolve(cls, written: dict[str, Any]) -> "JobSpec":
        """Checks the fields as a user wrote them, and fills in the defaults."""
        return check(cls, {"name": written["kind"]} | written)

    @property
    def stages(self) -> dict[str, Stage]:
        """Those that its tasks can be in."""
        return {}

    @property
    def children(self) -> Mapping[str, "JobSpec"]:
        """The jobs that it consists of, by key. Each comes after those that it needs."""
        return {}

    @property
    def code_records(self) -> list[CodeRecord]:
        """Its own and its children's, in the process that took them."""
        records = (job.code.record for job in (self, *self.children.values()) if job.code)
        return list(filter(None, dict.fromkeys(records)))

    @property
    def env_id(self) -> str:
        return ""

    @property
    def game_ids(self) -> tuple[str, ...]:
        """Those that `env_id` stands for."""
        if isinstance(ids := getattr(getattr(self, "env", None), "ids", None), tuple):
            return ids
        return (self.env_id,) if self.env_id else ()

    @property
    def budget(self) -> int:
        """The most steps that one of its tasks trains on."""
        return 0

    @property
    def caps(self) -> str:
        """The fields that end it and can be raised, in words."""
        return ""

    @property
    def has_scores(self) -> bool:
        """Whether it ends with scores that can be compared."""
        return False

    @property
    def fixed_fields(self) -> tuple[str, ...]:
        """What its stored results depend on, and so what `resume` cannot change."""
        free = ("name", "tags", "priority")
        return tuple(name for name in type(self).model_fields if name not in free)

    @property
    def free_in_a_fork(self) -> tuple[str, ...]:
        """Those of the `fixed_fields` that a fork may change."""
        return ()

    def warnings(self) -> list[str]:
        return []

    def refuse_unused(self, accepted: Any) -> None:
        """Refuses a value that would have no effect, unless the `accepted` spec has it too."""

    def references(self) -> list[Reference]:
        return references_in(self.to_dict(), self.sources)

    def waits_for(self, reference: Reference) -> bool:
        """Whether it needs that job to have ended, and cannot take what there is so far."""
        return not reference.steps

    def needs_trust_in(self, reference: Reference) -> bool:
        """Whether that job, if it was imported, must be trusted first: its code might be run."""
        return True

    def check_sources(self, spec_of: SpecOf) -> list[str]:
        """Refuses at once the jobs that it names and cannot use. Returns warnings."""
        for reference in self.references():
            kinds = next(k for field, k in self.sources.items() if fnmatch(reference.field, field))
            try:
                source: JobSpec | None = spec_of(reference.job)
                if not (source := source.maker if isinstance(source, StandIn) else source):
                    continue
                if source.kind not in kinds:
                    wanted = " or ".join(kinds)
                    raise BadInput(f"{reference} is of kind {source.kind}, and must be of {wanted}")
                self.check_source(reference, source)
            except BadInput as error:
                raise SpecError(f"{reference.field}: {error}") from None
        return []

    def check_source(self, reference: Reference, source: Any) -> None:
        """Raises `BadInput` if it cannot use a job of the right kind."""

    def trained_levels(self, spec_of: SpecOf) -> dict[str, LevelSet]:
        """By game, the levels that a policy has seen if it learns from this job's output."""
        return {}

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def require_equal(
        self, reference: Reference, source: "JobSpec", paths: Sequence[str], *ignored: str
    ) -> None:
        if change := self.first_difference(source, paths, ignored):
            path, ours, theirs = change
            raise BadInput(
                f"{reference} has {path}: {theirs}, and this one has {ours}; make them equal"
            )

    def first_difference(
        self, other: "JobSpec", paths: Sequence[str], ignored: Sequence[str] = ()
    ) -> tuple[str, Any, Any] | None:
        """A field at or under `paths`, with its value here and in the other spec."""
        ours, theirs = flat_fields(self.to_dict()), flat_fields(other.to_dict())
        prefixes = tuple(f"{path}." for path in paths)
        for path in ours | theirs:
            counts = path not in ignored and f"{path}.".startswith(prefixes)
            if counts and ours.get(path) != theirs.get(path):
                return path, ours.get(path), theirs.get(path)
        return None


class StandIn(JobSpec):
    """What is known of a source that is no job of this home: a policy file, or one left behind."""

    name: Label = "stand-in"
    kind: str = ""
    levels: dict[str, str]
    """By game, those that it has seen."""
    maker: Any = None
    """The spec of a job that could have made it, if one is known."""

    def trained_levels(self, spec_of: SpecOf) -> dict[str, LevelSet]:
        return {game: LevelSet.parse(levels) for game, levels in self.levels.items()}


def job_kind(name: str) -> type[JobSpec]:
    return registry.section("job_kinds", name, JobSpec)


def flat_fields(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """With the fields of each section under dotted names."""
    flat: dict[str, Any] = {}
    for name, value in section.items():
        path = prefix + name
        if name != "probed":  # it follows from the other fields, and from the code
            flat |= flat_fields(value, f"{path}.") if isinstance(value, dict) else {path: value}
    return flat
