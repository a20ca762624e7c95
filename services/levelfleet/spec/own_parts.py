"""Users' own losses and bonuses: how a spec names them, and what they can ask for."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import ConfigDict, WithJsonSchema

from levelfleet.code.names import is_code_name, split
from levelfleet.code.running import refuse_misspelt
from levelfleet.spec import registry
from levelfleet.spec.code import facts, probed, read_options, unless_empty
from levelfleet.spec.parts import PartSpec
from levelfleet.spec.schedules import Schedule
from levelfleet.spec.values import FieldProblem, blame, check, flag, suggest, switched

ROLES = ("losses", "bonuses")
SIZES = ("width", "observation_shape", "action_count")
"""All that `__init__` can ask for."""
FROM_ROLLOUTS = ("old_log_probs", "old_values", "envs")
ESTIMATES = ("advantages", "returns")
REQUESTS = (
    "observations", "next_observations", "features", "next_features", "actions", "rewards", "dones",
    "terminated", "levels", *FROM_ROLLOUTS, *ESTIMATES, "logits", "log_probs", "entropy", "values",
    "encode", "network", "parameters", "action_mask", "next_action_mask", "progress", "rng",
    "device", *SIZES,
)  # fmt: skip
_FORMS = '"idea:name", {"idea:name": 0.1} or {"idea:name": {weight: 0.1, option: 2}}'

OwnParts = Annotated[
    dict[str, Any], WithJsonSchema({"type": ["object", "array", "string", "boolean", "null"]})
]
"""An `OwnPartSpec` by each name. The schema takes the short forms too."""


class OwnPartSpec(PartSpec):
    """A loss or a bonus of your own. Its other keys are its options."""

    model_config = ConfigDict(extra="allow")

    weight: Schedule = Schedule(start=1, end=1)
    """Multiplies it. At 0 it is only logged."""
    probed: str = unless_empty("")
    """What trying the code has shown."""

    @classmethod
    def refuse_unknown_keys(cls, data: Any) -> None:
        """The probe does."""

    @property
    def options(self) -> dict[str, Any]:
        return self.model_extra or {}

    @property
    def is_part(self) -> bool:
        """Whether it is a subclass of `Part`, which asks for nothing."""
        return facts(self.probed)["is_part"]

    def asks(self, role: str) -> list[str] | None:
        """Its requests as a loss, or as a bonus. None if it is no such thing."""
        return facts(self.probed).get(role)


def resolve_own_parts(written: Any, role: str) -> dict[str, OwnPartSpec]:
    """By name, since their order decides the bits of training."""
    with blame(path := f"algorithm.{role}"):
        entries = _entries(written)
    return {name: _resolve(name, entries[name], role, f"{path}.{name}") for name in sorted(entries)}


def _entries(written: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for each in written if isinstance(written, list) else [written]:
        if each is None or flag(each) is False:
            continue
        for name, entry in (each if isinstance(each, dict) else {str(each): True}).items():
            if not is_code_name(name):
                refuse_misspelt(name)
                is_ours = name in registry.names("parts", name)
                advice = f"switch it on as algorithm.{name}" if is_ours else f"write {_FORMS}"
                raise ValueError(f"{name[:60]!r} is not in your own code; {advice}")
            if entry is None:  # as in a line `idea:name:`, which is hardly meant to switch it off
                raise ValueError(f"{name[:60]} has no value; give it a weight, or false for off")
            if (name := ":".join(split(name))) in found:
                raise ValueError(f"{name} is listed twice")
            found[name] = switched(entry)
    return {name: entry for name, entry in found.items() if entry is not None}


def _resolve(name: str, entry: Any, role: str, path: str) -> OwnPartSpec:
    entry = dict(entry) if isinstance(entry, dict) else {"weight": entry}
    ours = {key: entry.pop(key) for key in OwnPartSpec.model_fields if key in entry}

    def probe() -> Any:
        return registry.implementation("levelfleet.algorithms.own.probes:part")(name, role, entry)

    with blame(path):
        options = read_options(entry)
        ours["probed"] = probed(ours.get("probed"), [name, role, sorted(options)], probe)
    return check(OwnPartSpec, options | ours, path)


def available(role: str, lacks: Collection[str]) -> list[str]:
    """A bonus comes before the advantages, and sees rollouts whatever the agent learns from."""
    missing = lacks if role == "losses" else ESTIMATES
    return [name for name in REQUESTS if name not in missing]


def check_requests(path: str, own: OwnPartSpec, agent: str, lacks: Mapping[str, str]) -> None:
    """Refuses what it asks for and cannot have."""
    for role in ROLES:
        known = available(role, lacks)
        for request in (each for each in own.asks(role) or () if each not in known):
            if request not in REQUESTS:
                hint = suggest(request, known)
                problem = "which the spec does not give as an option"
                problem += f"; {hint}" if hint.endswith("?") else "."
            elif role == "losses":
                problem = f"which {agent} lacks, as {lacks[request]}."
            else:
                problem = "which come after the bonuses."
            listed = ", ".join(known)
            raise FieldProblem(path, f"it asks for {request!r}, {problem} It can ask for {listed}")
