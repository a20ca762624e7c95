"""Puts a search's values into a spec. This may try users' code, so a worker or a client does it."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from levelfleet.core.errors import SpecError, TaskError
from levelfleet.core.records import Ending, Records, TaskFiles
from levelfleet.jobs.pipeline.matrices import dotted
from levelfleet.jobs.train.spec import TrainSpec
from levelfleet.spec.code import without_probes
from levelfleet.spec.job import stored_spec
from levelfleet.spec.reading import apply_overrides
from levelfleet.spec.stages import Order
from levelfleet.spec.training import TrainingSpec, TunedLevels

Fields = dict[str, Any]


def as_written(spec: TrainingSpec, tuned_on: Sequence[TunedLevels] = ()) -> Fields:
    """The train job that it stands for, less the defaults, which have to follow the new values.

    A section that has changed since it was written, as by `resume`, stays resolved.
    """
    spec = spec.model_copy(update={"tuned_on": tuple(dict.fromkeys((*spec.tuned_on, *tuned_on)))})
    own = TrainSpec.model_fields.keys() - {"written", "swept", "tuned_by"}
    resolved = without_probes(spec.model_dump(mode="json", include=own)) | {"kind": "train"}
    fields = {name: value for name, value in json.loads(spec.written).items() if name in own}
    fields |= {name: resolved[name] for name in ("kind", "code", "tuned_on") if name in resolved}
    with suppress(SpecError):
        for _ in own:
            again = without_probes(_resolve(fields).to_dict())
            changed = {n: resolved.get(n) for n in sorted(own) if again.get(n) != resolved.get(n)}
            if not changed:
                return fields
            fields |= changed
    return resolved


def with_values(fields: Fields, values: Mapping[str, Any]) -> Fields:
    apply_overrides(changed := deepcopy(fields), dotted(dict(values)))
    return changed


def resolve_with(fields: Fields, values: Mapping[str, Any]) -> TrainingSpec:
    (spec := _resolve(with_values(fields, values))).refuse_unused(None)
    return spec


def _resolve(fields: Fields) -> TrainingSpec:
    spec = TrainSpec.resolve({name: deepcopy(v) for name, v in fields.items() if v is not None})
    assert isinstance(spec, TrainingSpec)
    return spec


def take_values(order: Order, records: Records, check_stop: Callable[[], None]) -> Ending:
    """The first task of a job that is `tuned_by` another."""
    plan = json.loads(order.plan)
    spec, tuned_on = stored_spec(plan["spec"]), [TunedLevels(**each) for each in plan["tuned_on"]]
    assert isinstance(spec, TrainingSpec)
    try:
        tuned = resolve_with(as_written(spec, tuned_on), plan["values"])
    except SpecError as error:
        raise TaskError(f"tuned_by: the best values do not fit this job: {error}") from None
    records.save(0, TaskFiles(output=tuned.model_dump_json().encode()))
    return Ending("finished")
